// The FP16 build's trainer, on the emulator as a T4: loss scaling, exact resuming, and trading files with other builds.
#include <utility>

#include "dev/test/train/child.h"
#include "llmc/formats/model_file.h"
#include "llmc/store/checkpoint.h"

namespace llmc::test {
namespace {

namespace fs = std::filesystem;
using Scales = std::vector<double>;

struct Fp16 : Ranked {
    const std::string fp16_program = beside_tests("train_gpt2-emulator-FP16");

    Fp16() {
        program = fp16_program;
        data += " -v 0";
        ::setenv("LLMX_CARD", "t4", 1);
    }
    ~Fp16() override { ::unsetenv("LLMX_CARD"); }

    static Scales overflows(const Outcome& outcome) { return numbers(outcome.out, "skipping", "loss scale of "); }

    LossScale saved_scale(const std::string& folder, int step) const {
        const Manifest saved = inspect_checkpoint(dir / folder, step);
        const TensorTable tensors = trained_table(saved.config, saved.lora);
        return inspect_state_file(dir / (folder + "/" + state_name(step, 0)), tensors).loss_scale;
    }

    // "cut" becomes "whole" without its last checkpoint.
    void cut(int last_step) const {
        fs::remove_all(dir / "cut");
        fs::copy(dir / "whole", dir / "cut");
        remove_checkpoint(dir / "cut", last_step);
    }

    void expect_same_end(int step) const {
        const std::vector<std::string> names = checkpoint_files(dir / "whole", step);
        EXPECT_GE(names.size(), 4u);
        for (const std::string& name : names) EXPECT_TRUE(same("whole/" + name, "cut/" + name)) << name;
    }
};

TEST_F(Fp16, FollowsFp32WithAttentionOnTensorCores) {
    shape = "--layers 1 --channels 32 --heads 1 --context 16 --vocab-size 66 -x 8 -d 20 ";
    for (const std::string flags : {"", "--arch llama --optimizer muon"}) {
        program = fp16_program;
        const Outcome half = train(flags + " --profile -s 8 -g 4");
        EXPECT_HAS(half.out + half.err, "mma.sync");
        EXPECT_HAS(half.out, "generating:");
        EXPECT_EQ(overflows(half), Scales{});
        program = "train_gpt2";
        const Outcome full = train(flags);
        expect_near(train_losses(half.out), train_losses(full.out), 0.005);
        expect_near(numbers(half.out, "step ", "norm "), numbers(full.out, "step ", "norm "), 0.02);
    }
}

TEST_F(Fp16, SkipsMoreOverflowsInARowThanWouldEndARun) {
    // With -sg the host decides whether to update, and the scale must come down there too.
    for (const std::string flags : {"", "-sg 5"}) {
        const Outcome outcome = train(flags + " -a 1 -x 28 --initial-loss-scale 268435456");
        const Scales scales = overflows(outcome);
        const std::vector<double> losses = train_losses(outcome.out);
        ASSERT_GE(scales.size(), 13u);  // from 2^16 on, a logit's gradient is too large
        ASSERT_LT(scales.size(), 20u);
        for (size_t i = 0; i < 13; i++) {
            EXPECT_NEAR(scales[i] / std::exp2(28 - i), 1, 1e-5);
            EXPECT_EQ(losses[i + 1], losses[0]) << "a skipped step changed the weights";
        }
        EXPECT_LT(losses.back(), losses[0] - 0.5);
    }
}

TEST_F(Fp16, TheScaleGrowsAndIsSaved) {
    train("-x 7 -n 7 -o run --initial-loss-scale 4 --loss-scale-window 3");
    EXPECT_EQ(saved_scale("run", 7).value, 16);
    EXPECT_EQ(saved_scale("run", 7).steps_held, 1);
}

TEST_F(Fp16, ResumesExactlyBetweenOverflows) {
    program = "train_gpt2";
    train("-x 1 -n 1 -o base");
    program = fp16_program;
    for (const std::string flags : {"", "-w 0", "-d 20 --arch llama --optimizer muon", "-e base --lora 2"}) {
        SCOPED_TRACE(flags);
        if (contains(flags, "lora")) shape = "";
        fs::remove_all(dir / "whole");
        const Outcome whole = train(flags + " -x 12 -n 6 -o whole --initial-loss-scale 131072 --loss-scale-window 4");
        EXPECT_GE(overflows(whole).size(), 2u);
        EXPECT_LE(overflows(whole).size(), 8u);
        cut(12);
        EXPECT_EQ(bare("--resume cut --threads 1").exit_code, 0);
        expect_same_end(12);
    }
}

TEST_F(Fp16, RanksOverflowTogetherAndResumeExactly) {
    const std::string flags = "-d 40 -x 12 -n 6 --data-order global --initial-loss-scale 131072 --loss-scale-window 4 ";
    const Scales alone = overflows(train(flags));
    EXPECT_GE(alone.size(), 2u);
    for (const std::string zero : {"-z 0 ", "-z 1 "}) {
        fs::remove_all(dir / "whole");
        EXPECT_EQ(overflows(train_on(2, flags + zero + "-o whole")), alone);
        cut(12);
        train_on(2, flags + zero + "-o cut -y 1");
        expect_same_end(12);
    }
}

TEST_F(Fp16, TradesCheckpointsWithTheOtherBuilds) {
    const std::string others[] = {"train_gpt2", emulator_trainer()};
    for (const std::string architecture : {"", "--arch llama "}) {  // llm.c's file, and safetensors
        const std::string flags = architecture + "-x 4 -n 2 ";
        for (const std::string& other : others) {
            for (const auto& [first, second] : {std::pair{fp16_program, other}, std::pair{other, fp16_program}}) {
                SCOPED_TRACE(architecture + first + " to " + second);
                fs::remove_all(dir / "whole");
                program = first;
                const std::vector<double> losses = train_losses(train(flags + "-o whole").out);
                cut(4);
                program = second;
                expect_near(train_losses(train(flags + "-o cut -y 1").out), {losses.begin() + 2, losses.end()}, 0.01);
                EXPECT_EQ(saved_scale("cut", 4).value, second == fp16_program ? 256 : 0);
            }
        }
    }
}

TEST_F(Fp16, NamesWhatDoesNotFit) {
    write_nan_trap();
    shape = "";
    EXPECT_HAS(refusal("-e trap.safetensors"), "fp16 cannot hold the value 3e+38 of wte; this model needs a build in");

    // Each of these weights fits, and their sum does not. No loss scale can mend that.
    Model model(gpt2_config(16, 66, 1, 2, 16));
    initialize_weights(model);
    const std::vector<float> large(16, 4e4f);
    for (const TensorId id : {ATTPROJB, FCPROJB}) model.params.write(model.tensors[id].offset, large.data(), 16);
    write_model_file(dir / "loud.bin", weights_of(model), DType::FP32);
    const Outcome outcome = attempt("-e loud.bin -x 20");
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_EQ(train_losses(outcome.out).size(), 10u);
    EXPECT_HAS(outcome.err, "another PRECISION");
}

}  // namespace
}  // namespace llmc::test
