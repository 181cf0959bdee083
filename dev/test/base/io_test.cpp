// Errors, files, flags and device vectors.
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <filesystem>

#include "dev/test/support/files.h"
#include "dev/test/support/process.h"
#include "llmc/base/error.h"
#include "llmc/io/command_line.h"
#include "llmc/io/file.h"
#include "llmc/ops/memory.h"

namespace llmc::test {
namespace {

size_t entries_in(const std::string& folder) {
    return std::distance(std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator());
}

TEST(Error, BecomesOneLineAndExitCodeOne) {
    const std::string long_name(5000, 'x');
    testing::internal::CaptureStderr();
    EXPECT_EQ(report_errors([&]() -> int { fail("%s has %d", long_name.c_str(), 3); }), 1);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "error: " + long_name + " has 3\n");
    EXPECT_EQ(report_errors([] { return 7; }), 7);
}

TEST(File, AppearsOnlyAtCommit) {
    const TempDir dir;
    write_file(dir / "a", "old");
    OutputFile(dir / "a").write("abandoned");
    EXPECT_EQ(read_file(dir / "a", 10), "old");
    EXPECT_EQ(entries_in(dir.path()), 1u);

    OutputFile file(dir / "a");
    file.write("new text");
    file.write_at(0, "N", 1);
    file.write("!");
    EXPECT_EQ(read_file(dir / "a", 10), "old");
    file.commit();
    EXPECT_EQ(read_file(dir / "a", 10), "New text!");
    EXPECT_EQ(entries_in(dir.path()), 1u);
}

TEST(File, FailuresNameThePathAndTheCause) {
    const TempDir dir;
    write_file(dir / "five", "12345");
    ASSERT_EQ(::mkfifo((dir / "pipe").c_str(), 0600), 0);
    char bytes[8];
    EXPECT_PRED2(contains, error_of([&] { read_file(dir / "none", 9); }), dir / "none: No such file");
    EXPECT_PRED2(contains, error_of([&] { read_file(dir.path(), 9); }), "is a folder");
    EXPECT_PRED2(contains, error_of([&] { read_file(dir / "pipe", 9); }), "pipe is not a regular file");
    EXPECT_PRED2(contains, error_of([&] { read_file(dir / "five", 4); }), "five has 5 bytes");
    EXPECT_PRED2(contains, error_of([&] { InputFile(dir / "five").read_at(2, bytes, 4); }), "five is cut short");
    EXPECT_PRED2(contains, error_of([&] { write_file(dir / "none/a", ""); }), "cannot write " + dir / "none/a");
    EXPECT_PRED2(contains, error_of([&] { make_directories(dir / "five"); }), "cannot make the folder");
}

TEST(File, Paths) {
    EXPECT_EQ(join_path("a", "b"), "a/b");
    EXPECT_EQ(join_path("a/", "b"), "a/b");
    EXPECT_EQ(join_path("", "b"), "b");
    EXPECT_EQ(parent_directory("b"), ".");
    EXPECT_EQ(parent_directory("/a/b"), "/a");
}

struct Flags : testing::Test {
    int count = 4;
    float rate = 0.5f;
    bool on = false, quiet = false;
    char kind = 'a';
    std::string name;
    std::vector<std::string> files;
    CommandLine line{"usage: test"};

    Flags() {
        line.integer("-b --batch", "rows", count, 1);
        line.real("-l --rate", "a rate", rate, 0, 10);
        line.boolean("-y", "resume", on);
        line.toggle("--quiet", "say less", quiet);
        line.choice<char>("--kind", "which", kind, {{"first", 'a'}, {"second", 'b'}});
        line.text("--name", "TEXT", "a name", name);
        line.positionals(files, 2);
    }
    std::string refusal(const std::vector<std::string>& words) {
        return error_of([&] { line.parse(words); });
    }
};

TEST_F(Flags, ReadWhatWasPlainlyMeant) {
    ASSERT_TRUE(line.parse(
        {"-b", "2", "--batch=1e4", "-y", "True", "--quiet", "-", "--kind", "second", "--name", "-b", "--", "--rate"}));
    EXPECT_EQ(count, 10000);
    EXPECT_TRUE(on && quiet);
    EXPECT_EQ(kind, 'b');
    EXPECT_EQ(name, "-b");
    EXPECT_EQ(files, (std::vector<std::string>{"-", "--rate"}));
    EXPECT_TRUE(line.given("-b"));
    EXPECT_FALSE(line.given("--rate"));
}

TEST_F(Flags, RefuseTheRestByName) {
    for (const char* value : {"0", "-1", "1.5", "4x", "", "0x10", "2147483648", "1e30", "nan"}) {
        EXPECT_PRED2(contains, refusal({"-b", value}), "-b ") << value;
    }
    for (const char* value : {"abc", "inf", "nan", "-1", "11", "1,5", "1e999"}) {
        EXPECT_PRED2(contains, refusal({"--rate", value}), "--rate ") << value;
    }
    EXPECT_PRED2(contains, refusal({"-y", "2"}), "-y needs 0 or 1");
    EXPECT_PRED2(contains, refusal({"--kind", "third"}), "first, second");
    EXPECT_PRED2(contains, refusal({"-bs", "4"}), "unknown flag -bs");
    EXPECT_PRED2(contains, refusal({"--bach", "4"}), "did you mean --batch?");
    EXPECT_PRED2(contains, refusal({"-b"}), "-b needs a value");
    EXPECT_PRED2(contains, refusal({"a", "b", "c"}), "unexpected argument 'c'");
}

TEST_F(Flags, HelpShowsDefaults) {
    testing::internal::CaptureStdout();
    EXPECT_FALSE(line.parse({"-b", "9", "--help"}));
    const std::string help = testing::internal::GetCapturedStdout();
    for (const char* part : {"usage: test", "-b, --batch N", "rows [4]", "first|second", "which [first]"}) {
        EXPECT_PRED2(contains, help, part);
    }
}

TEST(DeviceVector, RoundsToItsTypeAcrossStagingPieces) {
    device::open();
    const int64_t count = (1 << 22) + 5;
    std::vector<float> values(count, 257.0f);
    values.back() = 3.0f;
    DeviceVector vector(DType::BF16, count + 2);
    vector.write(1, values.data(), count);
    std::vector<float> expected(count + 2, 256.0f);
    expected.front() = expected.back() = 0;
    expected[count] = 3.0f;
    EXPECT_TRUE(vector.read() == expected);
}

}  // namespace
}  // namespace llmc::test
