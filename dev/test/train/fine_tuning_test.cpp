// Examples in rows, the best model, and exact resuming with both of those and dropout.
#include <map>

#include "dev/test/train/trainer.h"
#include "llmc/data/loader.h"
#include "llmc/store/best_model.h"
#include "llmc/store/checkpoint.h"
#include "llmc/store/model_source.h"

namespace llmc::test {
namespace {

constexpr int kSeparator = 0;

// Each token's id is its place in the shard, so a batch shows where it came from.
struct Examples {
    std::vector<int> marked, start_of;  // the second: where each place's example has its separator

    Examples(std::mt19937& rng, int count, int longest_part) {
        for (int example = 0; example < count; example++) {
            const auto start = static_cast<int>(marked.size());
            const int prompt = static_cast<int>(rng() % longest_part) + (example == 0);
            const int end = start + 1 + prompt + static_cast<int>(rng() % longest_part);
            for (int at = start; at < end; at++) {
                marked.push_back(at == start ? kSeparator : at <= start + prompt ? as_prompt(at) : at);
                start_of.push_back(start);
            }
        }
    }
    void write(const std::string& path, int vocab_size) const {
        ShardWriter shard(path, vocab_size, kSeparator);
        shard.write(marked.data(), static_cast<int64_t>(marked.size()));
        shard.commit();
    }
};

TEST(ExampleRows, AnEpochLearnsEachCompletionOnceAfterItsPrompt) {
    const TempDir dir;
    std::mt19937 rng(1);
    for (int trial = 0; trial < 60; trial++) {
        const auto up_to = [&](int most) { return 1 + static_cast<int>(rng() % most); };
        const int count = up_to(20), B = up_to(3), T = up_to(24), processes = up_to(2);
        const Examples examples(rng, count, up_to(16));
        examples.write(dir / "shard.bin", 1000);
        std::map<int, int> learned, wanted = {{kSeparator, count}};
        for (const int id : examples.marked) {
            if (id > 0) wanted[id] = 1;
        }
        double targets = 0, expected_targets = 0;
        for (int rank = 0; rank < processes; rank++) {
            testing::internal::CaptureStderr();
            Loader loader({{dir / "shard.bin"}, B, T, 1000, true, 42, rank, processes});
            const bool spread = contains(testing::internal::GetCapturedStderr(), "learned in pieces");
            expected_targets = double{loader.target_share()} * static_cast<double>(loader.total_tokens());
            for (int64_t batch = 0; batch < loader.total_tokens() / processes / B / T; batch++) {
                loader.next();
                targets += loader.batch_share() * B * T;
                for (int i = 0; i < B * T; i++) {
                    const int target = loader.targets()[i];
                    if (target >= 0) learned[target]++;
                    if (target <= 0) continue;
                    const int before = target - examples.start_of[target] - 1;
                    for (int back = 0; back < (spread ? std::min(before, T / 2) : before); back++) {
                        ASSERT_GE(i % T, back) << "trial " << trial;
                        ASSERT_EQ(loader.inputs()[i - back], target - 1 - back) << "trial " << trial;
                    }
                }
            }
        }
        EXPECT_EQ(learned, wanted) << "trial " << trial;
        EXPECT_NEAR(targets, expected_targets, 1e-3);
    }
}

struct FineTuning : Trainer {
    FineTuning() {
        std::mt19937 rng(2);
        Examples(rng, 9, 4).write(dir / "pairs.bin", 66);
    }
    std::string without_times(const std::string& name) const {
        std::string kept;
        for (const std::string& line : lines_starting(read_bytes(dir / name), "{")) {
            if (contains(line, "\"start\"")) continue;
            const size_t seconds = line.find("\"seconds\""), rest = line.find(',', seconds);
            kept += line.substr(0, seconds) + line.substr(rest, line.find("\"tokens_per_second\"") - rest) + "\n";
        }
        return kept;
    }
};

// The validation text runs the other way, so its loss falls while the model learns which ids occur, and then rises.
TEST_F(FineTuning, TheRunsModelIsItsBestEvenAcrossAResume) {
    std::vector<int> backwards = walk(200, 3);
    std::reverse(backwards.begin(), backwards.end());
    write_shard(dir / "val.bin", backwards, 200);
    const std::string flags = "--vocab-size 200 --keep-best 1 -k constant -v 5 -m 8 -n 5 -o run ";
    std::vector<double> losses = val_losses(train(flags + "-x 100").out);
    const Outcome resumed = train(flags + "-x 120 -y 1");
    const auto least = std::min_element(losses.begin(), losses.end());
    const int step = 5 * static_cast<int>(least - losses.begin());
    ASSERT_TRUE(step > 0 && step < 100 && val_losses(resumed.out).back() > *least);
    EXPECT_HAS(resumed.err, format("%.4f at step %d, is kept", *least, step));
    shape = "";
    EXPECT_EQ(val_losses(train("-e run -m 8 -x 1").out).front(), *least);
    EXPECT_HAS(train("--resume run -x 121 -m 3").err, "the validation has changed");
    EXPECT_GE(read_best_score(dir / "run")->step, 120);

    write_bytes(dir / "run/best.safetensors", "cut short");
    EXPECT_HAS(train("-e run -x 1").err, "skipping the best model");
    train("-e run -x 1 -o run");
    EXPECT_FALSE(exists("run/best.safetensors"));
    for (const char* name : {"best.safetensors", "metrics.jsonl"})
        EXPECT_TRUE(exists(format("run/previous_1/%s", name)));
}

TEST_F(FineTuning, ItSaysWhenNoStepImprovedOnTheStart) {
    EXPECT_HAS(train("--keep-best 1 -l 10 -x 2 -o run").err, "so try a lower -l");
    EXPECT_HAS(train("--keep-best 1 -x 2").err, "--keep-best needs -o");
}

TEST_F(FineTuning, DropoutOnExamplesResumesExactly) {
    const std::string flags = "-i pairs.bin -j pairs.bin -t 8 -d 32 -x 8 -n 1 -v 2 -s 4 -g 4 --keep-best 1 ";
    const std::string whole = train(flags + "--dropout 0.2 -o whole").out, plain = train(flags).out;
    EXPECT_EQ(val_losses(whole).front(), val_losses(plain).front());
    EXPECT_NE(train_losses(whole).front(), train_losses(plain).front());
    for (const int cut : {1, 4, 7}) {
        std::filesystem::remove_all(dir / "cut");
        std::filesystem::copy(dir / "whole", dir / "cut");
        for (int step = cut + 1; step <= 8; step++) remove_checkpoint(dir / "cut", step);
        EXPECT_EQ(train_losses(bare("--resume cut -r 3").out).size(), 8u - cut);
        for (const std::string name : {"model_00000008.bin", "state_00000008_00000.bin", "main.log", kBestModelName}) {
            EXPECT_TRUE(same("whole/" + name, "cut/" + name)) << name << " after a cut at " << cut;
        }
        EXPECT_EQ(without_times("cut/metrics.jsonl"), without_times("whole/metrics.jsonl"));
    }
    EXPECT_HAS(refusal("--dropout 1"), "--dropout");
}

}  // namespace
}  // namespace llmc::test
