// llm.c's binary files, JSON and progress lines.
#include <filesystem>
#include <fstream>

#include "dev/test/text/samples.h"
#include "llmc/data/hellaswag.h"
#include "llmc/formats/eval_file.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/formats/shard.h"
#include "llmc/io/json.h"
#include "llmc/io/progress.h"

namespace llmc::test {
namespace {

using namespace std::string_literals;

std::string bytes_of(const Header& header) { return {reinterpret_cast<const char*>(header.data()), kHeaderBytes}; }

std::vector<int> all_of(const ShardReader& shard, int vocab_size = INT32_MAX) {
    std::vector<int> ids(shard.size());
    shard.read(0, shard.size(), ids.data(), vocab_size);
    return ids;
}

void write_shard(const std::string& path, const std::vector<int>& ids, int vocab_size) {
    ShardWriter writer(path, vocab_size);
    writer.write(ids.data(), static_cast<int64_t>(ids.size()));
    writer.commit();
}

const std::vector<EvalExample> kExamples = {{{1, 2, 3}, {{4}, {5, 6}, {7}, {8}}, 2}, {{9}, {{1}, {2}, {3}, {300}}, 0}};

TEST(Header, SaysWhatAWrongFileReallyIs) {
    const TempDir dir;
    const std::string shard = bytes_of(make_header(FileKind::kShard16, 1, {2}));
    const std::pair<std::string, const char*> cases[] = {
        {"", "is empty"},
        {"To be, or not to be", "is text, not a token shard"},
        {"<!DOCTYPE html>", "a web page"},
        {"version https://git-lfs", "Git LFS pointer"},
        {"\x93NUMPY", "NumPy"},
        {bytes_of(make_header(FileKind::kModel, 3)), "is a model, not a token shard"},
        {bytes_of(make_header(FileKind::kShard16, 2)), "version 2; only version 1"},
        {bytes_of(make_header(FileKind::kShard16, 1, {-5})), "-5 tokens"},
        {shard.substr(0, 100), "cut short"},
        {shard + "ab", "cut short"},
        {shard + "abcde", "too long"},
    };
    for (const auto& bad : cases) {
        write_bytes(dir / "x.bin", bad.first);
        EXPECT_REFUSED(ShardReader{dir / "x.bin"}, bad.second);
    }
}

TEST(Shard, ChoosesItsWidthAndChecksIds) {
    const TempDir dir;
    for (const int vocab_size : {65536, 65537}) {
        const std::vector<int> ids = {0, 7, vocab_size - 1};
        write_shard(dir / "s.bin", ids, vocab_size);
        const ShardReader shard(dir / "s.bin");
        EXPECT_EQ(shard.bytes_per_token(), vocab_size == 65536 ? 2 : 4);
        EXPECT_EQ(all_of(shard, vocab_size), ids);
        EXPECT_REFUSED(all_of(shard, vocab_size - 1), "at position 2");
        int id;
        EXPECT_REFUSED(shard.read(3, 1, &id), "has 3 tokens");
    }
    EXPECT_REFUSED(write_shard(dir / "bad.bin", {300}, 300), "outside the vocabulary");
    EXPECT_FALSE(path_exists(dir / "bad.bin"));
}

TEST(Shard, ReadsBeyondFourGigabytes) {
    const TempDir dir;
    constexpr int kTokens = 1'500'000'000;
    write_bytes(dir / "sparse.bin", bytes_of(make_header(FileKind::kShard32, 7, {kTokens})));
    std::filesystem::resize_file(dir / "sparse.bin", kHeaderBytes + 4 * (kTokens - int64_t{1}));
    std::ofstream(dir / "sparse.bin", std::ios::app) << "\x39\x30\0\0"s;
    int id = 0;
    ShardReader(dir / "sparse.bin").read(kTokens - 1, 1, &id);
    EXPECT_EQ(id, 12345);
}

TEST(LlmcFixtures, AreReadAndWrittenAgainByteForByte) {
    SKIP_WITHOUT_TEST_DATA();
    const TempDir dir;
    const auto fixture = [](const std::string& name) { return test_data("compat/fixtures/" + name); };
    const std::vector<int> wide = all_of(ShardReader(fixture("tokens_u32.bin")));
    EXPECT_EQ(std::vector<int>(wide.begin(), wide.begin() + 6), (std::vector<int>{128000, 0, 1, 65535, 65536, 70000}));
    write_shard(dir / "tokens_u32.bin", wide, 128256);
    write_shard(dir / "tiny_val.bin", all_of(ShardReader(fixture("tiny_val.bin"))), 321);
    Tokenizer::load(test_data("data/gpt2")).save_bin(dir / "gpt2_tokenizer.bin");

    // The fixture holds some of these rows; make each again from its JSON.
    const auto rows = read_hellaswag(test_data("data/hellaswag/hellaswag_val_first1000.jsonl"),
                                     Tokenizer::load(fixture("tiny_tokenizer.bin")));
    std::vector<EvalExample> remade;
    for (const EvalExample& example : read_eval_file(fixture("tiny_eval.bin"), 321)) {
        for (const EvalExample& row : rows) {
            if (row.context == example.context && row.endings[0] == example.endings[0]) remade.push_back(row);
        }
    }
    write_eval_file(dir / "tiny_eval.bin", remade);
    for (const char* name : {"tokens_u32.bin", "tiny_val.bin", "gpt2_tokenizer.bin", "tiny_eval.bin"}) {
        EXPECT_TRUE(read_bytes(dir / name) == read_bytes(fixture(name))) << name;
    }
    EXPECT_TRUE(Tokenizer::load(fixture("gpt2_tokenizer.bin")).vocabulary().merges ==
                Tokenizer::load(test_data("data/gpt2")).vocabulary().merges);
}

TEST(EvalFile, RoundTripsAndRefusesWhatDoesNotFit) {
    const TempDir dir;
    const std::string path = dir / "eval.bin";
    write_eval_file(path, kExamples);
    const std::vector<EvalExample> read = read_eval_file(path);
    ASSERT_EQ(read.size(), 2u);
    EXPECT_EQ(read[0].label, 2);
    EXPECT_EQ(read[0].context, kExamples[0].context);
    EXPECT_EQ(read[1].endings, kExamples[1].endings);
    EXPECT_REFUSED(read_eval_file(path, 300), "example 1 has token id 300");
    EXPECT_REFUSED(write_eval_file(path, {{{70000}, {{1}, {1}, {1}, {1}}, 0}}), "16-bit ids");
    EXPECT_REFUSED(write_eval_file(path, {{std::vector<int>(40000), {{1}, {1}, {1}, {1}}, 0}}), "65,534 bytes");
    write_bytes(path, read_bytes(path) + "xx");
    EXPECT_REFUSED(read_eval_file(path), "too long");
}

TEST(Json, ErrorsNameTheFileAndKey) {
    const Json root = Json::parse(R"({"a": {"b": [1, "x", 3.0, 2.5]}, "none": null})", "f.json");
    const std::vector<Json>& list = root.at("a").at("b").elements();
    EXPECT_EQ(list[2].integer(), 3);
    EXPECT_EQ(root.integer_or("none", 7), 7);
    EXPECT_REFUSED(list[1].number(), "f.json: a.b[1] is \"x\"; expected a number");
    EXPECT_REFUSED(list[3].integer(), "a.b[3] is 2.5; expected a whole number");
    EXPECT_REFUSED(list[0].integer(2, 9), "expected 2 to 9");
    EXPECT_REFUSED(root.at("text"), "f.json has no \"text\" (it has: a, none)");
    EXPECT_REFUSED(root.at("a\nb"), "has no \"a\\nb\"");
}

TEST(Json, RefusesWhatIsAmbiguousOrTooDeep) {
    const std::pair<std::string, const char*> cases[] = {
        {R"({"k": {"a": 1, "b": 2, "a": 3}})", "f: k.a is given twice"},
        {"{}\0{}"s, "zero bytes"},
        {"{} {}", "not valid JSON at column 4"},
        {"{\n \"a\": NaN}", "line 2, column 7, near \"{\\n \\\"a\\\": NaN}\""},
        {std::string(100000, '['), "deeper than the limit of 64"},
    };
    for (const auto& bad : cases) EXPECT_REFUSED(Json::parse(bad.first, "f"), bad.second);
    EXPECT_TRUE(Json::parse(std::string(64, '[') + std::string(64, ']'), "f").is_array());
}

TEST(Json, WritesTextAsText) {
    Json value = Json::object();
    value.set("s", "\"\\\n\x1b é\xFF").set("eps", 1e-5f).set("theta", 10000.0).set("n", 1).set("n", INT64_MIN);
    EXPECT_EQ(value.dump(), R"({"s":"\"\\\n\u001b é�","eps":1e-05,"theta":10000.0,"n":-9223372036854775808})");
    EXPECT_EQ(Json::parse(value.dump(2), "f").dump(), value.dump());
}

TEST(Progress, EstimatesFromWhatThisRunDid) {
    EXPECT_EQ(Progress("train", 2000, Progress::Unit::kCount, 1000).line(1250, 100, "loss 3"),
              "train: 1,250 of 2,000 (62%), ETA 5m00s, loss 3");
    EXPECT_EQ(Progress("read", 0, Progress::Unit::kBytes).line(999'999, 1, ""), "read: 1.0 MB");
    EXPECT_EQ(format_duration(7859), "2h10m");
    EXPECT_EQ(format_count(-100000), "-100,000");
}

}  // namespace
}  // namespace llmc::test
