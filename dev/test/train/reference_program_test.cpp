// test_gpt2 as a user runs it: which files it reads, and that it fails when it should.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "dev/test/support/files.h"
#include "dev/test/support/process.h"

namespace llmc::test {
namespace {

std::string fixture(const std::string& name) { return read_bytes(project_path("dev/reference/fixtures/" + name)); }

// The GPT-2 fixture, under the names that llm.c uses.
struct WorkingFolder {
    WorkingFolder() {
        write_bytes(folder / "gpt2_124M.bin", fixture("gpt2_bf16.bin"));
        write_bytes(folder / "gpt2_124M_debug_state.json", fixture("gpt2_debug_state.json"));
    }
    Outcome test(const std::string& state) const {
        write_bytes(folder / "gpt2_124M_debug_state.bin", state);
        return run({project_path("test_gpt2"), "-w", "0", "-r", "2", "-ge", "2"}, "", folder.path());
    }
    TempDir folder;
};

template <class T>
std::string with_value(std::string bytes, size_t offset, T value) {
    std::memcpy(&bytes[offset], &value, sizeof value);
    return bytes;
}

constexpr size_t kInputsAt = 1024, kLogitsAt = kInputsAt + 2 * 2 * 19 * 4, kLossAt = kLogitsAt + 2 * 19 * 99 * 4;

TEST(ReferenceProgram, FallsBackToTheFixturesFromAnyFolderAndSaysSo) {
    const TempDir empty;
    const Outcome outcome = run({project_path("test_gpt2")}, "", empty.path());
    EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
    for (const char* text : {"fixtures are used", "dwpe", "dheadw", "step 10", "every weight", "overall okay: 1\n"}) {
        EXPECT_TRUE(contains(outcome.out, text)) << text;
    }
}

TEST(ReferenceProgram, TakesLlmcFileNamesAndFlags) {
    const Outcome outcome = WorkingFolder().test(fixture("gpt2_debug_state.bin"));
    EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
    EXPECT_FALSE(contains(outcome.out, "fixtures are used"));
}

TEST(ReferenceProgram, FailsOnOneWrongLogitLossOrGradient) {
    const std::string state = fixture("gpt2_debug_state.bin");
    for (const size_t offset : {kLogitsAt, kLossAt - 4, kLossAt, kLossAt + 4, state.size() - 4}) {
        float right = 0;
        std::memcpy(&right, &state[offset], sizeof right);
        for (const float wrong : {right + 0.001f, NAN}) {
            const Outcome outcome = WorkingFolder().test(with_value(state, offset, wrong));
            EXPECT_EQ(outcome.exit_code, 1) << offset << ": " << wrong;
            EXPECT_TRUE(contains(outcome.out, "overall okay: 0\n")) << outcome.err;
        }
    }
}

TEST(ReferenceProgram, FailsWhenTheStepsDiffer) {
    const WorkingFolder working;
    std::string steps = fixture("gpt2_debug_state.json");
    steps.replace(steps.find("0.5"), 3, "0.0");  // the weight decay
    write_bytes(working.folder / "gpt2_124M_debug_state.json", steps);
    EXPECT_TRUE(contains(working.test(fixture("gpt2_debug_state.bin")).out, "overall okay: 0\n"));
}

TEST(ReferenceProgram, RefusesAStateThatIsNotTheModels) {
    const std::string state = fixture("gpt2_debug_state.bin");
    const std::pair<std::string, const char*> cases[] = {{fixture("llama_debug_state.bin"), "another model's"},
                                                         {state.substr(0, 5000), "cut short"},
                                                         {with_value(state, 8, -2), "batch of -2"},
                                                         {with_value(state, 12, 1 << 30), "context is 32"},
                                                         {with_value(state, kInputsAt, 99), "id 99"}};
    for (const auto& [bytes, cause] : cases) {
        const Outcome outcome = WorkingFolder().test(bytes);
        EXPECT_EQ(outcome.exit_code, 1);
        EXPECT_TRUE(contains(outcome.err, "gpt2_124M_debug_state.bin") && contains(outcome.err, cause)) << outcome.err;
    }
}

TEST(ReferenceProgram, PassesOnFilesThatLlmcWrote) {
    SKIP_WITHOUT_TEST_DATA();
    const Outcome outcome = run({project_path("test_gpt2"), "--model", test_data("compat/fixtures/tiny.bin"), "--state",
                                 test_data("compat/fixtures/tiny_debug_state.bin"), "--resume-steps", "0"});
    EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
    EXPECT_TRUE(contains(outcome.out, "no losses to compare with"));
}

}  // namespace
}  // namespace llmc::test
