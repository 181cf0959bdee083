// The llmx command: its frame, and training straight from text.
#include "dev/test/train/trainer.h"
#include "llmc/store/checkpoint.h"

namespace llmc::test {
namespace {

namespace fs = std::filesystem;

struct Llmx : testing::Test {
    const TempDir dir;
    const std::string sentence = "Le caf\xc3\xa9 est pr\xc3\xaat, and the \x1b[31m tea is not.";

    Llmx() {
        std::string text;
        for (int i = 0; i < 1500; i++) text += sentence + "\n\n";
        write_bytes(dir / "text.txt", text);
    }
    Outcome llmx(const std::string& arguments) const { return run(command("llmx", arguments), "", dir.path()); }
    Outcome train(const std::string& flags) const {
        Outcome outcome = llmx("train --device cpu --threads 1 " + flags);
        EXPECT_EQ(outcome.exit_code, 0) << flags << "\n" << outcome.err;
        return outcome;
    }
    std::string refusal(const std::string& arguments) const {
        const Outcome outcome = llmx(arguments);
        EXPECT_EQ(outcome.exit_code, 1) << arguments;
        EXPECT_EQ(outcome.out, "") << arguments;
        return outcome.err;
    }
};

TEST_F(Llmx, HelpAndVersion) {
    for (const std::string name : {"train", "generate", "eval", "convert", "prepare", "tokenize"}) {
        EXPECT_HAS(llmx("--help").out, "\n  " + name + " ");
        const Outcome help = llmx("help " + name);
        EXPECT_EQ(help.exit_code, 0);
        EXPECT_HAS(help.out, "llmx " + name);
        EXPECT_EQ(help.err, "");
    }
    const std::string version = llmx("--version").out;
    for (const char* line : {"llmx ", "cpu: ", "cuda: "})
        EXPECT_EQ(lines_starting(version, line).size(), 1u) << version;
    EXPECT_HAS(refusal(""), "usage: llmx");
    EXPECT_HAS(refusal("trian"), "unknown command 'trian'");
    EXPECT_HAS(refusal("train --device tpu"), "--device needs one of");
    EXPECT_HAS(refusal("train --device"), "--device needs a value");
}

TEST_F(Llmx, SeveralFoldersAreWeighedAndResumeExactly) {
    write_bytes(dir / "other.txt", std::string(4000, 'z'));
    ASSERT_EQ(llmx("prepare text.txt --vocab-size 257 --out a").exit_code, 0);
    ASSERT_EQ(llmx("prepare other.txt --tokenizer a --out b --shard-tokens 1000").exit_code, 0);
    ASSERT_EQ(llmx("prepare text.txt --vocab-size 260 --out foreign").exit_code, 0);
    const std::string tiny = " --layers 1 --channels 16 --heads 2 --context 8 -b 2 -d 64 -x 6 -n 3 -m 2 -s 0 ";
    const std::string whole = train("--data a --data b --data-weights 1,3 --out run" + tiny).out;
    EXPECT_HAS(whole, "b/train_*.bin: 75%");

    fs::copy(dir / "run", dir / "cut", fs::copy_options::recursive);
    fs::remove(dir / "cut/DONE_00000006");
    const std::vector<double> losses = train_losses(whole);
    EXPECT_EQ(train_losses(train("--resume cut").out), std::vector<double>(losses.begin() + 3, losses.end()));
    EXPECT_TRUE(read_bytes(dir / "cut/model_00000006.bin") == read_bytes(dir / "run/model_00000006.bin"));

    const std::string start = "train --device cpu --data a";
    EXPECT_HAS(refusal("train --device cpu --resume cut --data-weights 1,1"), "--data-weights was 1,3");
    EXPECT_HAS(refusal(start + " --data b --data-weights 1" + tiny), "a number for each --data");
    EXPECT_HAS(refusal(start + " --data foreign" + tiny), "different tokenizers");
    EXPECT_HAS(refusal(start + " -j foreign/val_*.bin" + tiny), "different tokenizers");
}

TEST_F(Llmx, WithoutAGpuItSaysSoOrRefuses) {
    const auto hidden = [&](const std::string& arguments) {
        std::vector<std::string> words = command("llmx", arguments);
        words.insert(words.begin(), {"env", "CUDA_VISIBLE_DEVICES="});
        return run(words, "", dir.path());
    };
    EXPECT_HAS(hidden("train --text text.txt --out run -x 1 -s 0").err, "device: cpu (");
    const Outcome refused = hidden("train --device=cuda");
    EXPECT_EQ(refused.exit_code, 1);
    EXPECT_HAS(refused.err, "error: --device cuda: ");

    fs::copy(project_path("llmx"), dir / "llmx");
    EXPECT_HAS(run({dir / "llmx", "train"}).err, "llmx-cpu, which belongs beside llmx");
}

// With 258 ids, the accented letters are two tokens each.
TEST_F(Llmx, LearnsATextAndPrintsItWholeAndSafe) {
    const std::string out =
        train("--text text.txt --out run --vocab-size 258 --layers 1 --channels 32 -t 64 -b 4 -x 300 --temperature 0")
            .out;
    EXPECT_LT(val_losses(out).back(), 0.3);
    EXPECT_HAS(out, "Le caf\xc3\xa9 est pr\xc3\xaat, and the \\x1b[31m tea is not.");
    EXPECT_FALSE(contains(out, "\x1b"));
    EXPECT_HAS(llmx("generate --device cpu --model run --prompt caf --temperature 0 --max-tokens 20").out,
               "\xc3\xa9 est");
    EXPECT_HAS(train("--resume run --prompt Le -g 8").out, "---\nLe caf\xc3\xa9");

    const std::string tuned = train("--text text.txt --out tuned --model run -x 2 -t 64 -b 4 -s 0").out;
    EXPECT_LT(val_losses(tuned).front(), 0.3);
    EXPECT_EQ(inspect_checkpoint(dir / "tuned", 2).record.settings.at("--optimizer"), "adamw");
}

TEST_F(Llmx, ATimedRunResumesAfterAMoveAndRepeatsWithItsLength) {
    const std::string flags = "--text text.txt --time-budget 1s -s 0 -nk 0 ";
    const size_t steps = train_losses(train(flags + "--out run").out).size();
    const std::string model = format("/model_%08zu.bin", steps), weights = read_bytes(dir / ("run" + model));
    train(flags + format("--out again -x %zu", steps));
    EXPECT_TRUE(read_bytes(dir / ("again" + model)) == weights);

    fs::rename(dir / "run", dir / "moved[1]");
    for (const std::string& resume : {std::string("--resume moved[1]"), flags + "--out moved[1] -y 1"}) {
        remove_checkpoint(dir / "moved[1]", static_cast<int>(steps));
        EXPECT_LT(train_losses(train(resume).out).size(), steps);
        EXPECT_TRUE(read_bytes(dir / ("moved[1]" + model)) == weights);
    }
}

TEST_F(Llmx, FlagsOverrideItsChoices) {
    train("--text text.txt --out run --arch llama --heads 6 --kv-heads 2 -t 24 -d 96 -x 3 -l 0.02 -k wsd -s 0");
    const Manifest saved = inspect_checkpoint(dir / "run", 3);
    EXPECT_EQ(saved.config.heads().group(), 3);
    EXPECT_EQ(saved.config.positions, Positions::Rope);
    for (const auto& [flag, value] : {std::pair{"--seq-len", "24"},
                                      {"--step-tokens", "96"},
                                      {"--schedule", "wsd"},
                                      {"--learning-rate", "0.02"},
                                      {"--optimizer", "muon"},
                                      {"--data-order", "mixed"}}) {
        EXPECT_EQ(saved.record.settings.at(flag), value);
    }
}

TEST_F(Llmx, AModelIsSavedOrSaidNotToBe) {
    ASSERT_EQ(llmx("prepare text.txt --out data --vocab-size 260").exit_code, 0);
    const std::string small = "--data data --layers 1 --channels 8 -b 1 -t 8 -x 2 -m 1 -s 0";
    train(small + " --out run");
    EXPECT_EQ(checkpoint_steps(dir / "run"), std::vector<int>{2});
    train(small + " --out log -n 0");
    EXPECT_TRUE(checkpoint_steps(dir / "log").empty());
    EXPECT_HAS(train(small).err, "the model will not be saved");
    EXPECT_HAS(refusal("train --device cpu --time-budget 1s " + small), "--time-budget plans a new --text run");
}

TEST_F(Llmx, TokenizersMustAgree) {
    ASSERT_EQ(llmx("prepare text.txt --out a --vocab-size 260").exit_code, 0);
    write_bytes(dir / "other.txt", "zz yy xx zzz " + std::string(20000, 'z') + read_bytes(dir / "text.txt"));
    ASSERT_EQ(llmx("prepare other.txt --out b --vocab-size 260").exit_code, 0);
    const std::string small = " -b 1 -t 8 -x 1 -n 1 -m 1 -s 0";
    train("--data a --layers 1 --channels 8 -o run" + small);
    EXPECT_EQ(inspect_checkpoint(dir / "run", 1).config.vocab_size, 260);
    for (const std::string flags : {"--data b -e run", "--data b -e run/model_00000001.bin", "--data b --resume run",
                                    "--data a -e d6 --tokenizer b", "--data a -e d6 -j b/val_*.bin"}) {
        EXPECT_HAS(refusal("train --device cpu " + flags + small), "are different tokenizers");
    }
    EXPECT_HAS(refusal("train --device cpu --data a --layers 1 --channels 8 -o b" + small), "would be overwritten");
    EXPECT_HAS(refusal("train --device cpu --data a --vocab-size 100" + small), "do not belong together");
}

TEST_F(Llmx, BadTextLeavesAnEarlierRunAlone) {
    train("--text text.txt --out run -x 2 -s 0");
    write_bytes(dir / "empty.txt", "");
    write_bytes(dir / "word.txt", "word");
    EXPECT_HAS(refusal("train --device cpu --text word.txt --out run"), "tokens to train on");
    EXPECT_HAS(refusal("train --device cpu --text none.txt --out run"), "none.txt does not exist");
    EXPECT_HAS(refusal("train --device cpu --text empty.txt --out run"), "empty.txt");
    EXPECT_HAS(refusal("train --device cpu --text text.txt"), "--text needs --out");
    EXPECT_HAS(refusal("train --device cpu --text text.txt --out run -i x"), "both name the data");
    EXPECT_HAS(refusal("train --device cpu --text text.txt --out fp8 --fp8"), "a CPU has no FP8");
    EXPECT_FALSE(fs::exists(dir / "fp8"));
    EXPECT_EQ(train_losses(train("--resume run -x 3").out).size(), 1u);
}

}  // namespace
}  // namespace llmc::test
