// What the trainer's flags do, and that bad flags and files get one error that names them.
#include <cstring>

#include "dev/test/train/trainer.h"
#include "llmc/formats/eval_file.h"
#include "llmc/formats/model_file.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"
#include "llmc/train/memory_check.h"

namespace llmc::test {
namespace {

struct Flags : Trainer {
    Flags() { device::open(); }

    std::vector<double> losses(const std::string& flags) const { return train_losses(train("-x 4 " + flags).out); }

    void write_model(const std::string& name, const ModelConfig& config) const {
        Model model(config);
        initialize_weights(model);
        write_model_file(dir / name, weights_of(model), DType::FP32);
    }
    template <class Value>
    void patch(const std::string& from, const std::string& to, size_t index, Value value) const {
        std::string bytes = read_bytes(dir / from);
        std::memcpy(&bytes[index * sizeof value], &value, sizeof value);
        write_bytes(dir / to, bytes);
    }
};

TEST_F(Flags, MistakesAreRefusedByName) {
    for (const auto& [flags, message] : std::vector<std::pair<std::string, std::string>>{
             {"-wd 0.1", "unknown flag -wd"},
             {"-bs 4", "unknown flag -bs"},
             {"-l abc", "-l needs a number"},
             {"-b -1", "-b must be at least 1"},
             {"-k cosin", "-k needs one of"},
             {"-r 4", "-r must be at most 3"},
             {"-x", "-x needs a value"},
             {"-y true", "-y 1 needs -o"},
             {"-d 15", "-d counts tokens"},
             {"-d 0", "-d counts tokens"},
             {"-d 2000", "less than one step"},
             {"-t 17", "-t 17 is longer than the model's context of 16"},
             {"-b 2000000000", "-b 2000000000"},
             {"-b 50", "val.bin has 200 tokens"},
             {"-i nothing*.bin", "-i: no file matches nothing*.bin"},
             {"--data val.bin", "--data: val.bin is not a folder"},
             {"--fp8", "--fp8: a CPU has no FP8"},
             {"-j none.bin", "-j: no file matches none.bin; -v 0 trains without"},
             {"-j .", "-j: . is a folder"},
             {"-i train_0.bin train_1.bin", "quote a pattern"},
             {"-e d13", "-e d13: no such size"},
             {"-e val.bin", "--layers shapes a new model"},
             {"--heads 3", "num_heads (3) must divide channels (16)"},
             {"--heads 4 --kv-heads 3", "num_kv_heads (3) must divide"},
             {"--positions rope --heads 16", "RoPE needs an even one"},
             {"--vocab-size 40", "train_0.bin"},
             {"--hellaswag-file none.bin", "none.bin"},
             {"--tokenizer none.json", "none.json"},
             {"-s 1 --prompt hello", "--prompt needs a tokenizer"},
             {"-o val.bin", "val.bin is a file, where a folder"},
             {"--resume nowhere", "nowhere holds no checkpoint"},
             {"--max-time soon", "--max-time needs a number"},
             {"--layers 1000 --channels 60000", "GiB"},
         }) {
        EXPECT_HAS(refusal(flags), message);
    }
    shape = "";
    EXPECT_HAS(refusal(""), "gpt2_124M_bf16.bin, is not here");
}

TEST_F(Flags, PlainMeaningsAreFollowed) {
    EXPECT_EQ(losses("-x 1e1").size(), 10u);
    EXPECT_EQ(losses("-x -1 -d 100").size(), 13u);
    EXPECT_TRUE(val_losses(train("-x 2 -v 0 -j absent.bin").out).empty());
    EXPECT_EQ(val_losses(train("-x 7 -v 3").out).size(), 4u);
    EXPECT_EQ(val_losses(train("-x 0 -m -1").out), val_losses(train("-x 0 -m 20").out));
    EXPECT_EQ(losses("-a 1 -i absent.bin -l 0"), std::vector<double>(4, losses("-a 1").front()));
    EXPECT_HAS(train("-x 1 -h 1").err, "skipping HellaSwag");
    write_eval_file(dir / "hellaswag_val.bin", {{{1, 2}, {{3}, {9}, {20}, {30}}, 0}});
    EXPECT_HAS(train("-x 1 -h 1").out, "HellaSwag: ");
    const auto lines = [&](const char* flags) { return lines_starting(train(flags).out, "").size(); };
    EXPECT_EQ(lines("-x 4 -lg 2"), lines("-x 4") + 2);
}

TEST_F(Flags, SomeChangeNothingAndTheOthersDo) {
    const std::vector<double> usual = losses("");
    for (const char* flags : {"-r 0", "-r 2", "-r 3", "-w 0", "-f 0", "--threads 2", "-s 1 -v 1", "-sl 5 -sg 5",
                              "-ge 2 -z 1 -pn 1 -pr 0 -pg 8 -pi tcp -ps 127.0.0.1 -pf x"}) {
        EXPECT_EQ(losses(flags), usual) << flags;
    }
    for (const char* flags :
         {"--seed 1", "--beta1 0.5", "--beta2 0.5", "--adam-eps 0.01", "--grad-clip 0", "-c 1", "-u 3", "-q 0",
          "--norm rms", "--norm-eps 0.1", "--mlp swiglu", "--positions rope", "--positions alibi", "--bias 0",
          "--qkv-bias 0", "--tied-head 0", "--kv-heads 1", "--head-size 4", "--hidden 8"}) {
        EXPECT_NE(losses(flags), usual) << flags;
    }
}

TEST_F(Flags, MicroBatchesAddUpToTheWholeBatch) { expect_near(losses("-a 1 -b 1 -d 30"), losses("-a 1 -b 6"), 1e-5); }

TEST_F(Flags, MuonBringsItsOwnScheduleAndRate) {
    data = "-i train_*.bin -b 8 -t 8 -v 0 -s 0 -x 40 --threads 1";
    const std::string out = train("--optimizer muon").out;
    const std::vector<double> rates = numbers(out, "step ", "lr ");
    expect_near({rates.at(0), rates.at(1), rates.at(20), rates.at(30), rates.at(39)},
                {0.0015, 0.003, 0.003, 0.0015, 0.00015}, 1e-9);
    EXPECT_LT(train_losses(out).back(), train_losses(train("--optimizer muon --muon-lr 0").out).back() - 0.05);
    EXPECT_HAS(refusal("--muon-lr 0.1"), "--muon-lr needs --optimizer muon");
}

TEST_F(Flags, AnAutomaticMicroBatchDividesTheStepAndFitsTheData) {
    EXPECT_EQ(train_losses(train("-x 2 -b auto -d 60").out), train_losses(train("-x 2 -b 12").out));
    EXPECT_HAS(train("-x 1 -b auto -d 400").out, "micro batch size B    | 20 ");  // validation has 199 tokens
    EXPECT_HAS(refusal("-b auto"), "-b auto needs -d");
    EXPECT_HAS(refusal("-b auto -d 7"), "a multiple of -t");
}

TEST_F(Flags, AnAutomaticMicroBatchIsTheLargestThatFitsOnEachRank) {
    RunPlan options;
    options.config = config_from_descriptor("d12");
    options.step_tokens = 524288;
    const auto chosen = [&](size_t gibibytes) {
        return options.B = choose_micro_batch(options, INT64_MAX, gibibytes << 30);
    };
    for (const size_t free : {8, 24, 80}) {
        EXPECT_EQ(512 % chosen(free), 0);
        EXPECT_LT(memory_for_run(options), free << 30);
        options.B *= 2;
        EXPECT_GT(memory_for_run(options), 0.9 * static_cast<double>(free << 30));
    }
    options.ranks = {0, 64, true};
    EXPECT_EQ(chosen(80), 8);
    const size_t sharded = memory_for_run(options);
    options.ranks.sharded = false;
    EXPECT_NEAR(static_cast<double>(memory_for_run(options) - sharded), 8 * 124475904.0 * 63 / 64, 1024);
}

TEST_F(Flags, TheProfileCountsEachOpOfTheStepsThatWereApplied) {
    const auto column = [](const std::string& out, const std::string& row, int index) {
        std::istringstream values(lines_starting(out, row + "  ").at(0).substr(40));
        double value = 0;
        for (int i = 0; i <= index; i++) values >> value;
        return value;
    };
    const std::string out = train("--profile -x 5 -d 30 --layers 2 -v 2 -s 2 -n 2 -o run").out;
    EXPECT_EQ(train_losses(out), train_losses(train("-x 5 -d 30 --layers 2").out));
    EXPECT_HAS(out, "profile of 4 steps");
    EXPECT_EQ(column(out, "AdamW", 0), 1);
    EXPECT_EQ(column(out, "attention backward", 0), 6);  // 2 layers in 3 micro-batches
    EXPECT_EQ(column(out, "embedding", 0), 3);           // and none of validation's or a sample's
    const std::vector<std::string> rows = lines_starting(out.substr(out.find("profile of")), "");
    double shares = 0;
    for (size_t row = 1; row + 1 < rows.size(); row++) shares += std::stod(rows[row].substr(68));
    EXPECT_NEAR(shares, 100, 0.05 * static_cast<double>(rows.size()));
    const std::string muon = train("--profile -x 3 --optimizer muon").out;
    EXPECT_EQ(column(muon, "Muon", 0), 1);
    EXPECT_EQ(lines_starting(muon, "gradient norm").size(), 1u);  // Muon's own norms count as Muon
    EXPECT_HAS(train("--profile -x 1").out, "no profile");

    write_nan_trap();
    shape = "-e trap.safetensors -i trap.bin";
    EXPECT_HAS(train("--profile -x 20").out, "profile of 18 steps");
}

TEST_F(Flags, SpeedsFollowFromTheStepTimesAfterAResume) {
    train("-d 3000 -x 5 -n 5 -o run");
    const std::string out = train("-d 3000 -x 8 -o run -y 1").out;
    const std::vector<double> ms = numbers(out, "step ", "e-02 | "), speeds = numbers(out, "step ", "MFU | ");
    ASSERT_EQ(ms.size(), 3u);
    const double expected[] = {3e6 / ms[0], 3e6 / ms[1], (0.95 * 3e6 / ms[1] + 3e6 / ms[2]) / 1.95};
    const double rounding = 0.006 / *std::min_element(ms.begin(), ms.end());  // times have two decimals
    for (int i = 0; i < 3; i++) EXPECT_NEAR(speeds[i], expected[i], expected[i] * rounding + 1);
    expect_near(numbers(out, "total average", "time: "), {(ms[1] + ms[2]) / 2}, 0.006);
}

TEST_F(Flags, HelpGivesEveryLlmcFlagALongName) {
    const Outcome help = bare("--help");
    EXPECT_EQ(help.exit_code, 0);
    std::istringstream llmc("i j e o n nk nm y b t d x k l u q c sl sg v m s g h a f w ge r z lg pn pr pg pi ps pf");
    for (std::string flag; llmc >> flag;) {
        const std::vector<std::string> lines = lines_starting(help.out, "  -" + flag + ", ");
        ASSERT_EQ(lines.size(), 1u) << flag;
        EXPECT_HAS(lines[0], ", --");
    }
}

TEST_F(Flags, DamagedModelHeadersNameTheFileAndField) {
    write_model("good.bin", gpt2_config(16, 66, 2, 2, 16));
    shape = "-e bad.bin";
    struct Case {
        int slot, value;
        const char* message;
    };
    for (const Case& c : {Case{1, 4, "version"}, Case{2, -1, "max_seq_len is -1"}, Case{3, 0, "vocab_size is 0"},
                          Case{4, 1, "num_layers 1"}, Case{4, 3, "cut short"}, Case{5, 0, "num_heads is 0"},
                          Case{5, 3, "num_heads (3)"}, Case{6, 1 << 30, "channels is 1073741824"},
                          Case{7, 65, "padded_vocab_size is 65"}, Case{3, INT32_MAX, "vocab_size is"}}) {
        patch("good.bin", "bad.bin", c.slot, c.value);
        const std::string error = refusal("");
        EXPECT_HAS(error, "bad.bin");
        EXPECT_HAS(error, c.message);
    }
    EXPECT_HAS(refusal("-e val.bin"), "token shard");
}

TEST_F(Flags, PaddingRowsOfAModelFileDoNotReachTraining) {
    write_model("good.bin", gpt2_config(16, 66, 1, 2, 16));
    patch("good.bin", "padded.bin", 256 + 70 * 16, 1000.0f);
    shape = "-x 3 -n 3";
    train("-e good.bin -o good");
    train("-e padded.bin -o padded");
    EXPECT_TRUE(same("good/model_00000003.bin", "padded/model_00000003.bin"));
    const std::string padding = read_bytes(dir / "good/model_00000003.bin").substr(1024 + 66 * 64, 62 * 64);
    EXPECT_EQ(padding, std::string(62 * 64, '\0'));
}

TEST_F(Flags, SmallAndLargeVocabulariesTrainAndSample) {
    for (const int V : {66, 256, 259, 321, 393, 128256}) {
        SCOPED_TRACE(V);
        const int high = std::min(V - 1, 70000);
        std::vector<int> ids(200, high);
        for (size_t i = 0; i < ids.size(); i += 2) ids[i] = 3;
        write_shard(dir / "ids.bin", ids, V);
        const std::string flags = format("-i ids.bin -j ids.bin --vocab-size %d -s 100 -g 40 ", V);
        // -g is well past the context of 16.
        std::istringstream untrained(lines_starting(train(flags + "-x 0").out, "").end()[-2]);
        int count = 0;
        for (int id = 0; untrained >> id; count++) EXPECT_LT(id, V);
        EXPECT_EQ(count, 39);
        const std::string out = train(flags + "-x 60 -l 0.02 --tied-head 0 --temperature 0 -n 60 -o run").out;
        EXPECT_LT(val_losses(out).back(), 0.1);
        EXPECT_HAS(out, format(" 3 %d 3 %d 3 ", high, high));
        const Outcome exported = run(command("llmx", format("convert run hf%d --to hf", V)), "", dir.path());
        ASSERT_EQ(exported.exit_code, 0) << exported.err;
        EXPECT_EQ(val_losses(bare(format("%s -i ids.bin -j ids.bin -x 0 -e hf%d", data.c_str(), V)).out).at(0),
                  val_losses(out).back());
    }
}

TEST_F(Flags, ByteLevelShardsDoNotGoWithGpt2) {
    write_model("gpt2.bin", gpt2_config(16, kGpt2VocabSize, 1, 1, 4));
    shape = "-e gpt2.bin";
    EXPECT_HAS(refusal(""), "train_0.bin looks byte-level");
}

TEST_F(Flags, OutOfMemoryNamesAMicroBatchThatFits) {
    RunPlan options;
    options.config = config_from_descriptor("d12");
    resolve_batch(options);
    const size_t free = size_t{4} << 30;
    const std::string error = error_of([&] { check_memory(options, free); });
    EXPECT_HAS(error, format("needs %.2f GiB of memory, and 4.00 GiB is free", memory_for_run(options) / 0x1p30));
    options.B = largest_micro_batch(options, free);
    EXPECT_HAS(error, format("fit with -b %d -d 4096", options.B));
    EXPECT_LE(memory_for_run(options), free);
    EXPECT_HAS(error_of([&] { check_memory(options, 1 << 30); }), "Even -b 1 -r 3");

    options.pretrained = Weights{options.config, DType::FP32, nullptr};
    EXPECT_HAS(error_of([&] { check_memory(options, 1 << 30); }), "an adapter does: --lora 16 -b 1 -d 4096 -r 3");
    options.lora = {16, 32}, options.B = 1, options.recompute = 3;
    EXPECT_LE(memory_for_run(options), size_t{1} << 30);
}

TEST_F(Flags, LoraTakesLessMemoryOrNamesTheWeightsThatFit) {
    RunPlan options;
    options.config = config_from_descriptor("d48");
    options.lora = {16, 32}, options.T = 64, options.sample_every = 0;
    resolve_batch(options);
    for (const auto& [held_as, name] : {std::pair{WeightFormat::Int8, "int8"}, {WeightFormat::Int4, "int4"}}) {
        RunPlan least = options;
        least.lora.frozen_format = held_as, least.B = 1, least.recompute = 3;
        EXPECT_HAS(error_of([&] { check_memory(options, memory_for_run(least)); }),
                   format("quantised: --weights %s -b 1 -d 256 -r 3", name));
        RunPlan fitted = options;
        fitted.lora = least.lora;
        fit_micro_batch(fitted, memory_for_run(least) / 9 * 10 + 100);
        EXPECT_EQ(std::tuple(fitted.B, fitted.recompute, fitted.step_tokens), std::tuple(1, 3, 256));
    }
    EXPECT_HAS(refusal("--weights int4"), "needs --lora");
    const std::vector<double> losses = train_losses(train("--lora 4 --weights int4 -x 40 -s 20 -g 4").out);
    EXPECT_NEAR(losses.front(), std::log(66), 0.05);
    EXPECT_LT(losses.back(), losses.front() - 0.02);
}

TEST(Shapes, DescriptorsAreLlmcs) {
    EXPECT_EQ(parameter_count(tensor_table(config_from_descriptor("d12"))), 124475904);
    struct Case {
        const char* name;
        int L, C, HS;
    };
    for (const Case& c : {Case{"d6", 6, 384, 64},
                          {"gpt2:d24", 24, 1024, 64},
                          {"d36", 36, 1280, 64},
                          {"d48", 48, 1600, 64},
                          {"d60", 60, 1920, 64},
                          {"d72", 72, 2880, 96},
                          {"d84", 84, 3456, 96},
                          {"gpt3:c384", 6, 384, 64},
                          {"gpt3:c768", 12, 768, 64},
                          {"gpt3:c1024", 24, 1024, 64},
                          {"gpt3:c1536", 24, 1536, 96},
                          {"gpt3:c2048", 24, 2048, 128},
                          {"gpt3:c2560", 32, 2560, 80},
                          {"gpt3:c4096", 32, 4096, 128},
                          {"gpt3:c5140", 40, 5120, 128},
                          {"gpt3:c12288", 96, 12288, 128}}) {
        const ModelConfig config = config_from_descriptor(c.name);
        validate_config(config, c.name);
        EXPECT_EQ(std::tuple(config.num_layers, config.channels, config.head_size), std::tuple(c.L, c.C, c.HS));
        EXPECT_EQ(config.max_seq_len, contains(c.name, "gpt3") ? 2048 : 1024);
        EXPECT_EQ(beyond_model_file(config), "");
    }
}

}  // namespace
}  // namespace llmc::test
