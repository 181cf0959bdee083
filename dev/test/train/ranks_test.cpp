// Several ranks compute what one does, and their checkpoints resume on any number of them.
#include <utility>

#include "dev/test/train/child.h"
#include "llmc/formats/eval_file.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/model/config.h"
#include "llmc/store/checkpoint.h"
#include "llmc/store/model_source.h"

namespace llmc::test {
namespace {

namespace fs = std::filesystem;

constexpr double kTolerance = 1e-5;
constexpr double kBf16Tolerance = 1e-3;  // of the losses, with gradients in bf16
// No tensor of this model divides by 3, and its head is not tied.
const std::string kLlama =
    "--arch llama --layers 2 --channels 20 --heads 2 --kv-heads 1 --hidden 22 --tied-head 0 --qkv-bias 1 ";

struct SeveralRanks : Ranked {
    // The key bias has a gradient of pure rounding noise, which the usual epsilon would blow up into its weights.
    SeveralRanks() { data += " --data-order global -d 60 -x 8 -n 4 -c 0.1 --adam-eps 1e-4 --layers 2"; }

    std::vector<double> weights(const std::string& folder, int step = 8) const {
        std::vector<double> all;
        for_each_layer(open_model(verified_model_path(dir / folder, step)).weights,
                       [&](TensorId, int, const auto& values) { all.insert(all.end(), values.begin(), values.end()); });
        return all;
    }

    // m, v and the master weights, whole.
    std::vector<double> state(const std::string& folder, int step = 8) const {
        const Manifest saved = inspect_checkpoint(dir / folder, step);
        const TensorTable tensors = tensor_table(saved.config);
        const int64_t P = parameter_count(tensors);
        std::vector<double> all(3 * P, NAN);
        for (int index = 0; index < 3 * saved.ranks; index++) {
            read_state_vector(dir / (folder + "/" + state_name(step, index / 3)), tensors, index % 3, {0, P},
                              [&](int64_t first, const auto& values) {
                                  std::copy(values.begin(), values.end(), &all[index % 3 * P + first]);
                              });
        }
        return all;
    }

    static double largest_gap(const std::vector<double>& a, const std::vector<double>& b) {
        double gap = a.size() == b.size() && !a.empty() ? 0 : NAN;
        for (size_t i = 0; i < a.size() && !std::isnan(gap); i++)
            gap = std::abs(a[i] - b[i]) <= gap ? gap : std::abs(a[i] - b[i]);
        return gap;
    }

    void expect_match(const std::string& out, const std::string& alone, const std::string& folder) const {
        const double losses = largest_gap(train_losses(out), train_losses(alone));
        const double ends = largest_gap(weights(folder), weights("one")),
                     states = largest_gap(state(folder), state("one"));
        EXPECT_LE(losses, kTolerance);
        EXPECT_LE(ends, kTolerance);
        EXPECT_LE(states, kTolerance);
        expect_near(numbers(out, "step ", "norm "), numbers(alone, "step ", "norm "), 1.01e-4);  // four decimals
        if (std::getenv("LLMX_SHOW_GAPS")) std::printf("losses %.1e, weights %.1e, state %.1e\n", losses, ends, states);
    }

    void cut(const std::string& from, const std::string& to) const {
        fs::remove_all(dir / to);
        fs::copy(dir / from, dir / to);
        remove_checkpoint(dir / to, 8);
    }

    void expect_same_files(const std::string& a, const std::string& b, size_t ranks) const {
        const std::vector<std::string> names = checkpoint_files(dir / a, 8);
        EXPECT_EQ(names.size(), 3 + ranks);
        for (const std::string& name : names) EXPECT_TRUE(same(a + "/" + name, b + "/" + name)) << name;
        EXPECT_TRUE(same(a + "/main.log", b + "/main.log"));
    }

    Outcome under_mpirun(int count, const std::string& flags) const {
        std::vector<std::string> words = command("/usr/bin/env", format("%s -np %d", kMpirun, count));
        for (const std::string& word : command(program, data + " " + shape + " " + flags)) words.push_back(word);
        return Child(words, dir.path()).wait();
    }
};

TEST_F(SeveralRanks, TwoAndThreeMatchOne) {
    for (const std::string& model : {std::string(), kLlama}) {
        for (const char* optimizer : {"adamw", "muon"}) {
            const std::string flags = model + "--optimizer " + optimizer;
            const std::string alone = train(flags + " -m 6 -o one").out;
            for (const int count : {2, 3}) {
                for (const int stage : {0, 1}) {
                    SCOPED_TRACE(format("%s on %d with -z %d", flags.c_str(), count, stage));
                    const std::string out =
                        train_on(count, flags + format(" -z %d -m %d -o many", stage, 6 / count)).out;
                    expect_match(out, alone, "many");
                    expect_near(val_losses(out), val_losses(alone), kTolerance);
                }
            }
        }
    }
}

TEST_F(SeveralRanks, TwoAndThreeMatchOneOverMpi) {
    SKIP_WITHOUT_MPI();
    const std::string alone = train("-o one").out;
    for (const char* flags : {"2 -z 0", "3 -z 0", "3 -z 1", "2 -z 1"}) {
        SCOPED_TRACE(flags);
        const Outcome outcome = under_mpirun(flags[0] - '0', format("%s -o many", flags + 1));
        ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
        EXPECT_HAS(outcome.out, "over MPI, met by mpi");
        expect_match(outcome.out, alone, "many");
    }
    cut("many", "cut");
    ASSERT_EQ(under_mpirun(3, "-z 1 -o cut -y 1").exit_code, 0);
    EXPECT_LE(largest_gap(weights("cut"), weights("one")), kTolerance);
    for (const int stage : {0, 1}) {
        const Outcome rounded = under_mpirun(3, format("-z %d --bf16-gradients -o rounded", stage));
        ASSERT_EQ(rounded.exit_code, 0) << rounded.err;
        EXPECT_LE(largest_gap(train_losses(rounded.out), train_losses(alone)), kBf16Tolerance);
        EXPECT_GT(largest_gap(state("rounded"), state("one")), kTolerance);
    }

    const Outcome failed = under_mpirun(2, "-x 1 -j absent.bin");
    EXPECT_NE(failed.exit_code, 0);
    EXPECT_HAS(failed.err, ": -j: no file matches absent.bin");
    Job unconnected;  // as under an srun that does not speak PMI
    start_rank(unconnected, 0, 2, "-pi mpi", "OMPI_MCA_ess_singleton_isolated=1 OMPI_MCA_btl=self");
    expect_failure(unconnected[0], "MPI sees 1 of the job's 2 ranks");
}

// The sums have 8 bits, so the run must differ from fp32's, and not by much.
TEST_F(SeveralRanks, Bf16GradientsStayCloseAndAResumedRunKeepsThem) {
    const std::vector<double> exact = train_losses(train("-o one").out);
    for (const char* flags : {"-z 0", "-z 1"}) {
        SCOPED_TRACE(flags);
        const std::string out = train_on(3, format("%s --bf16-gradients -o many", flags)).out;
        EXPECT_HAS(out, "sent in bf16");
        EXPECT_LE(largest_gap(train_losses(out), exact), kBf16Tolerance);
        EXPECT_GT(largest_gap(state("many"), state("one")), kTolerance);
        cut("many", "cut");
        train_on(3, format("%s -o cut -y 1", flags));
        expect_same_files("many", "cut", 3);
    }
    cut("many", "cut");
    data = "", shape = "--threads 1";
    train_on(3, "--resume cut");
    expect_same_files("many", "cut", 3);
}

// Muon gives out whole matrices, and this model has four.
TEST_F(SeveralRanks, SomeMayOwnNoMatrix) {
    shape = "--layers 1 --channels 16 --heads 1 --hidden 1024 --context 8 --vocab-size 66 --optimizer muon -v 0";
    const std::string alone = train("-o one").out;
    expect_match(train_on(6, "-z 1 -o many").out, alone, "many");
    cut("many", "cut");
    train_on(6, "-z 1 -o cut -y 1");
    expect_same_files("many", "cut", 6);
}

TEST_F(SeveralRanks, ACheckpointOfTwoResumesOnOneAndOnThreeWithNoOtherFlag) {
    for (const std::string& flags :
         {std::string("-b 6 -z 0"), std::string("-b 3 -z 1"), kLlama + "-b 6 -z 1 --optimizer muon"}) {
        SCOPED_TRACE(flags);
        const std::vector<double> losses = train_losses(train(flags + " -o one").out);
        train_on(2, flags + " -o two");
        const std::string all_flags = std::exchange(data, ""), shape_flags = std::exchange(shape, "--threads 1");
        for (const int count : {1, 2, 3}) {
            cut("two", "cut");
            const Outcome resumed = train_on(count, "--resume cut");
            EXPECT_LE(largest_gap(train_losses(resumed.out), {losses.begin() + 4, losses.end()}), kTolerance);
            EXPECT_LE(largest_gap(state("cut"), state("one")), kTolerance);
            EXPECT_EQ(contains(resumed.err, format("the ranks were 2 and are now %d", count)), count != 2);
            if (count == 2) expect_same_files("two", "cut", 2);
        }
        cut("two", "cut");
        expect_all_fail(5, "--resume cut", "-d counts tokens and must be a multiple of -b x -t x 5 ranks");
        data = all_flags, shape = shape_flags;
    }
}

TEST_F(SeveralRanks, LlmcsOrderResumesExactlyOnTheSameRanksAndSaysSoOnOthers) {
    data += " --data-order llmc -z 1";
    train_on(2, "-o two");
    cut("two", "cut");
    EXPECT_FALSE(contains(train_on(2, "-o cut -y 1").err, "some text will repeat"));
    expect_same_files("two", "cut", 2);
    cut("two", "cut");
    fs::remove(dir / "cut/manifest_00000004.json");  // which leaves what llm.c writes
    train_on(2, "-o cut -y 1");
    EXPECT_TRUE(same("two/" + state_name(8, 1), "cut/" + state_name(8, 1)));

    // With no rate the weights stand still, so a loss tells which batches the step took.
    train_on(2, "-l 0 -o still");
    const std::vector<double> losses = train_losses(train_on(3, "-l 0").out);
    cut("still", "cut");
    const Outcome resumed = train_on(3, "-l 0 -o cut -y 1");
    EXPECT_HAS(resumed.err, "some text will repeat");
    EXPECT_EQ(train_losses(resumed.out), std::vector<double>(losses.begin() + 4, losses.end()));
}

// llm.c gives rank r the r-th part of every layer of every tensor. Without ZeRO-1 each has everything.
TEST_F(SeveralRanks, StateFilesHaveLlmcsLayout) {
    train_on(2, "-z 1 --grad-clip 0 -o parts");
    train_on(2, "-z 0 --grad-clip 0 -o whole");
    const auto body = [&](const char* folder, int rank) {
        return read_bytes(dir / (folder + state_name(8, rank))).substr(kHeaderBytes);
    };
    const std::string whole = body("whole/", 0);
    EXPECT_TRUE(body("whole/", 1) == whole);
    const TensorTable tensors = tensor_table(inspect_checkpoint(dir / "whole", 8).config);
    for (const int rank : {0, 1}) {
        std::string expected;
        for (size_t at = 0; at < whole.size();) {
            for (const TensorSpec& tensor : tensors) {
                const size_t half = tensor.layer_size() * sizeof(float) / 2;
                for (int l = 0; l < tensor.layers; l++, at += 2 * half)
                    expected += whole.substr(at + rank * half, half);
            }
        }
        EXPECT_TRUE(body("parts/", rank) == expected) << rank;
    }
}

TEST_F(SeveralRanks, Bf16SharesItsMasterWeightsAndTradesThemWithFp32) {
    const std::string fp32_program = std::exchange(program, emulator_trainer());
    shape = "--layers 1 --channels 16 --heads 2 --context 16 --vocab-size 66 -v 0 -d 20 --grad-clip 0";
    train_on(2, "-z 0 -o whole");
    train_on(2, "-z 1 -o parts");
    EXPECT_TRUE(weights("parts") == weights("whole"));
    EXPECT_TRUE(state("parts") == state("whole"));
    cut("parts", "cut");
    train_on(2, "-z 1 -o cut -y 1");
    expect_same_files("parts", "cut", 2);
    train_on(2,
             "-z 0 -w 0 -x 4");  // a run fails if its replicas end up apart, as rounding of their own would leave them

    program = fp32_program;
    const std::vector<double> losses = train_losses(train("-o fp32").out);
    cut("fp32", "cut");
    program = emulator_trainer();
    expect_near(train_losses(train_on(2, "-z 1 -o cut -y 1").out), {losses.begin() + 4, losses.end()}, 0.01);
    cut("fp32", "whole");  // the weights that the masters are rounded to do not depend on the shards
    train_on(2, "-z 0 -o whole -y 1");
    EXPECT_TRUE(weights("cut") == weights("whole"));
}

TEST_F(SeveralRanks, DropoutExamplesHellaSwagAndSamplesMatchOne) {
    std::vector<int> marked = walk(400, 4);
    for (size_t i = 0; i < marked.size(); i++) {
        marked[i] = i % 5 == 0 ? 60 : i % 5 <= 1 + i / 5 % 3 ? as_prompt(marked[i]) : marked[i];
    }
    ShardWriter pairs(dir / "pairs.bin", 66, 60);
    pairs.write(marked.data(), static_cast<int64_t>(marked.size()));
    pairs.commit();
    std::vector<EvalExample> examples;
    for (int i = 0; i < 23; i++) examples.push_back({{i, i + 1}, {{i + 2}, {i + 9}, {i + 3}, {i + 20}}, i % 3});
    write_eval_file(dir / "choices.bin", examples);

    const std::string flags = "-i pairs.bin --dropout 0.2 --hellaswag-file choices.bin -s 8 -g 9 --keep-best 1 -z 1 ";
    const std::string alone = train(flags + "-o one").out, out = train_on(3, flags + "-o many").out;
    expect_match(out, alone, "many");
    const auto ending = [](const std::string& text) {
        return text.substr(0, text.find("total average")).substr(text.find("HellaSwag:"));
    };
    EXPECT_EQ(ending(out), ending(alone));
    EXPECT_TRUE(exists("many/best.safetensors"));
}

TEST_F(SeveralRanks, ANanOnOneRankIsSkippedByAll) {
    write_nan_trap();
    shape = "-e trap.safetensors -i trap.bin -d 20 -x 10 -n 10 -z 1";
    data.erase(data.find(" --layers"));
    const std::string alone = train("-o one").out, out = train_on(2, "-o two").out;
    ASSERT_EQ(lines_starting(alone, "skipping update").size(), 1u);
    EXPECT_EQ(lines_starting(out, "skipping update").size(), 1u);
    EXPECT_LE(largest_gap(state("two", 10), state("one", 10)), kTolerance);
}

// Never remake this folder: it pins the global data order, and the files of ZeRO-1.
TEST_F(SeveralRanks, FormatVersion1StillResumes) {
    fs::copy(project_path("dev/test/train/checkpoint_v1_ranks"), dir / "old");
    for (const char* name : {"train_0.bin", "train_1.bin", "val.bin"}) {
        fs::copy(project_path("dev/test/train/checkpoint_v1/") + name, dir / "old");
    }
    data = "", shape = "--threads 1";
    expect_near(train_losses(train_on(3, "--resume old").out), train_losses(read_bytes(dir / "old/rest_of_stdout.txt")),
                1e-4);
}

TEST_F(SeveralRanks, ASignalToOneSavesAndEndsAll) {
    Job job = start_ranks(3, "-x 2000000000 -n 0 -z 1 -o cut");
    ASSERT_TRUE(job[0].prints("step    3/"));
    job[2].signal(SIGUSR1);
    for (Child& rank : job) EXPECT_EQ(rank.wait().exit_code, 128 + SIGUSR1);
    const int step = static_cast<int>(train_losses(job[0].wait().out).size());
    EXPECT_EQ(checkpoint_steps(dir / "cut"), std::vector<int>{step});
    train_on(3, format("-x %d -n 1e9 -z 1 -o whole", step));
    EXPECT_TRUE(state("cut", step) == state("whole", step));
}

TEST_F(SeveralRanks, DamageToAnyRanksFileIsPassedOverByAll) {
    train_on(3, "-z 1 -o whole");
    for (const int rank : {0, 1, 2}) {
        fs::remove_all(dir / "cut");
        fs::copy(dir / "whole", dir / "cut");
        const std::string name = state_name(8, rank);
        std::string bytes = read_bytes(dir / ("cut/" + name));
        bytes[2000] ^= 1;
        write_bytes(dir / ("cut/" + name), bytes);
        EXPECT_HAS(train_on(3, "-z 1 -o cut -y 1").err, "step 8: cut/" + name + " does not match its checksum");
        expect_same_files("whole", "cut", 3);
    }
}

}  // namespace
}  // namespace llmc::test
