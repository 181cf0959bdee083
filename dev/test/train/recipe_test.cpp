// --arch modern and speedrun: what they choose, and that their runs repeat and resume to the bit.
#include "dev/test/train/child.h"
#include "llmc/store/checkpoint.h"
#include "llmc/train/modern_recipe.h"

namespace llmc::test {
namespace {

namespace fs = std::filesystem;

struct ModernRuns : Ranked {
    ModernRuns() {
        data = "-i train_*.bin -j val.bin -b 2 -t 16 -m 2 -s 0 --threads 1";
        shape = "--layers 2 --channels 32 --context 16 --vocab-size 1000";
    }
    std::string setting(const std::string& folder, int step, const std::string& flag) const {
        return inspect_checkpoint(dir / folder, step).record.settings.at(flag);
    }
};

// The three checkpoints fall in different stages of the approximations.
TEST_F(ModernRuns, ResumesToTheBitInEveryStage) {
    for (const std::string arch : {"modern", "speedrun"}) {
        const std::string flags = "--arch " + arch + " --sampled-softmax 0.1 --short-window 3 --dropout 0.1 -x 12 -n 3";
        const std::vector<double> losses = train_losses(train(flags + " -o " + arch).out);
        for (const int step : {3, 6, 9}) {
            fs::remove_all(dir / "cut");
            fs::copy(dir / arch, dir / "cut");
            for (int later = step + 3; later <= 12; later += 3) remove_checkpoint(dir / "cut", later);
            EXPECT_EQ(train_losses(bare("--resume cut").out), std::vector<double>(losses.begin() + step, losses.end()));
            EXPECT_TRUE(same("cut/model_00000012.safetensors", arch + "/model_00000012.safetensors")) << arch << step;
        }
    }
}

TEST_F(ModernRuns, SampledSoftmaxLeavesValidationAndTheLastStepsFull) {
    const std::string flags = "--arch modern -x 25 -l 0 --muon-lr 0 --embedding-lr 0 --head-lr 0 --sampled-softmax ";
    const std::string sampled = train(flags + "0.1").out, full = train(flags + "1").out;
    EXPECT_EQ(val_losses(sampled), val_losses(full));
    // An untrained head gives every id about the same logit, so the loss is the logarithm of their number.
    EXPECT_NEAR(train_losses(sampled).front(), std::log(128), 0.01);
    EXPECT_NEAR(train_losses(full).front(), std::log(1000), 0.01);
    EXPECT_EQ(train_losses(sampled).back(), train_losses(full).back());
}

TEST_F(ModernRuns, TwoRanksMatchOne) {
    const std::string flags = "--arch speedrun -d 64 -x 6 --adam-eps 1e-4 --document-masks 1 --document-token 7";
    const std::vector<double> alone = train_losses(train(flags).out);
    EXPECT_LT(alone.back(), alone.front() - 0.1);
    for (const char* stage : {" -z 0", " -z 1"}) expect_near(train_losses(train_on(2, flags + stage).out), alone, 1e-5);
}

TEST_F(ModernRuns, EpochsGiveTheLength) {
    EXPECT_EQ(train_losses(train("--arch modern --epochs 0.5").out).size(), 1302u / 2 / 32);
    EXPECT_EQ(train_losses(train("--epochs 2").out).size(), 1302u * 2 / 32);
    EXPECT_HAS(refusal("--epochs 2 -x 5"), "-x and --epochs");
}

TEST_F(ModernRuns, AGivenFlagWinsAndGpt2KeepsItsDefaults) {
    train("--arch modern -x 2 -n 2 -o modern --muon-lr 0.25");
    EXPECT_EQ(setting("modern", 2, "--optimizer"), "muon");
    EXPECT_EQ(setting("modern", 2, "--muon-lr"), "0.25");
    train("-x 2 -n 2 -o gpt2");
    EXPECT_EQ(setting("gpt2", 2, "--optimizer"), "adamw");
    EXPECT_TRUE(exists("gpt2/model_00000002.bin"));
}

TEST_F(ModernRuns, ATextWithoutAnArchitectureGetsOneHint) {
    std::string text;
    for (int i = 0; i < 2000; i++) text += format("Line %d of the text.\n\n", i);
    write_bytes(dir / "text.txt", text);
    const auto notices = [&](const std::string& flags) {
        const Outcome outcome =
            run(command("llmx", "train --device cpu --text text.txt -x 1 -s 0 " + flags), "", dir.path());
        EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
        return outcome.err;
    };
    EXPECT_HAS(notices("--out plain"), "--arch modern");
    EXPECT_FALSE(contains(notices("--out modern --arch modern"), "--arch modern"));
    EXPECT_GE(inspect_checkpoint(dir / "modern", 1).config.max_seq_len, 256);
}

RunPlan scheduled(const char* descriptor, int64_t data_tokens, float epochs) {
    RunPlan plan;
    plan.config = config_from_descriptor(descriptor);
    plan.epochs = epochs;
    device::open();
    choose_modern_methods(plan);
    choose_modern_batch(plan, data_tokens);
    plan.B = 1;
    plan.steps = static_cast<int>(epochs * static_cast<double>(data_tokens) / static_cast<double>(plan.step_tokens));
    choose_modern_schedule(plan, data_tokens);
    return plan;
}

TEST(ModernSchedule, TheBatchGrowsWithTheDataAndLeavesEnoughSteps) {
    int64_t last = 0;
    for (int64_t tokens = 1'000'000; tokens <= 1'000'000'000'000; tokens *= 10) {
        const RunPlan plan = scheduled("modern:d12", tokens, 1);
        EXPECT_GT(plan.step_tokens, last);
        EXPECT_GE(plan.steps, 400);
        EXPECT_TRUE(plan.muon.peak > 0.005f && plan.muon.peak < 0.05f) << plan.muon.peak;
        EXPECT_EQ(plan.dropout, 0);
        last = plan.step_tokens;
    }
}

TEST(ModernSchedule, RegularisesOnlyAsFarAsTheTextCouldBeLearnedByHeart) {
    const RunPlan once = scheduled("modern:d6", 2'000'000, 1), often = scheduled("modern:d6", 2'000'000, 8),
                  large_text = scheduled("modern:d6", 2'000'000'000, 8);
    EXPECT_FLOAT_EQ(once.update.weight_decay, 0.02f);
    EXPECT_NEAR(often.update.weight_decay * often.muon.peak * often.steps / 8, 1.3, 0.05);  // in each pass
    EXPECT_NEAR(often.dropout, 0.1, 0.001);
    EXPECT_FLOAT_EQ(large_text.update.weight_decay, 0.02f);
    EXPECT_EQ(large_text.dropout, 0);
}

}  // namespace
}  // namespace llmc::test
