// Known answers from llm.c and PyTorch: runs, data order, schedules, initial weights, scores, samples and checkpoints.
#include <regex.h>

#include "dev/test/train/trainer.h"
#include "llmc/data/loader.h"
#include "llmc/formats/model_file.h"
#include "llmc/infer/multiple_choice.h"
#include "llmc/io/json.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"
#include "llmc/train/schedule.h"

namespace llmc::test {
namespace {

std::vector<double> reals(const std::vector<Json>& values) {
    std::vector<double> result;
    for (const Json& value : values) result.push_back(value.number());
    return result;
}

bool matches(const std::string& text, const char* pattern) {
    regex_t regex;
    if (::regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB) != 0) return false;
    const bool found = ::regexec(&regex, text.c_str(), 0, nullptr, 0) == 0;
    ::regfree(&regex);
    return found;
}

struct Llmc : testing::Test {
    Json expected;
    const TempDir dir;

    void SetUp() override {
        SKIP_WITHOUT_TEST_DATA();
        expected = Json::load(fixture("expected.json"));
        device::open();
    }
    static std::string fixture(const std::string& name) { return test_data("compat/fixtures/" + name); }
    static std::string train(const std::string& flags) {
        const Outcome outcome = run(command("train_gpt2", flags), "", fixture(""));
        EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
        return outcome.out;
    }
};

TEST_F(Llmc, RunsMatchPyTorch) {
    ASSERT_EQ(expected.at("runs").members().size(), 3u);
    for (const Json& known : expected.at("runs").members()) {
        SCOPED_TRACE(known.key());
        const std::string out = train(known.at("flags").string());
        expect_near(train_losses(out), reals(known.at("train_loss").elements()), 1e-4);
        expect_near(numbers(out, "step ", "norm "), reals(known.at("grad_norm").elements()), 1e-4);
        expect_near(numbers(out, "step ", "lr "), reals(known.at("lr").elements()), 5.01e-7);  // three digits
        expect_near(val_losses(out), reals(known.at("val_loss").members()), 1e-4);
    }
}

TEST_F(Llmc, DataOrder) {
    for (const auto& [rank, processes] : {std::pair{0, 1}, {0, 2}, {1, 2}}) {
        Loader loader({{glob_literal(fixture("")) + "tiny_train_*.bin"}, 4, 64, 321, true, 42, rank, processes});
        for (const Json& place : expected.at("loader_order").at(format("rank %d of %d", rank, processes)).elements()) {
            const ShardReader shard(fixture(format("tiny_train_%03d.bin", int(place.elements()[0].integer()))));
            std::vector<int> ids(257);
            shard.read((place.elements()[1].integer() * processes + rank) * 256, 257, ids.data());
            loader.next();
            ASSERT_TRUE(std::equal(ids.begin(), ids.end() - 1, loader.inputs())) << place.where();
            ASSERT_TRUE(std::equal(ids.begin() + 1, ids.end(), loader.targets())) << place.where();
        }
    }
}

TEST_F(Llmc, Schedules) {
    for (const auto& [name, decay] : {std::pair{"cosine", Decay::Cosine},
                                      {"linear", Decay::Linear},
                                      {"constant", Decay::Constant},
                                      {"wsd", Decay::Wsd}}) {
        SCOPED_TRACE(name);
        std::vector<double> rates;
        for (int step = 0; step < 20; step++) rates.push_back(Schedule{decay, 0.001f, 3, 0.1f}.rate(step, 20));
        expect_near(rates, reals(expected.at("lr_schedules").at(name).elements()), 2e-10);  // two units of fp32
    }
}

TEST_F(Llmc, InitialWeights) {
    for (const std::string name : {"tiny shape", "d6", "d12"}) {
        Model model(name[0] == 'd' ? config_from_descriptor(name) : gpt2_config(128, 321, 2, 2, 128));
        initialize_weights(model);
        const auto at = [&](int64_t index) {
            float value = 0;
            model.params.read(index, &value, 1);
            return double{value};
        };
        size_t checked = 0;
        for (const TensorSpec& tensor : model.tensors) {
            for (int l = 0; l < tensor.layers; l++) {
                const int64_t first = tensor.offset + l * tensor.layer_size(), end = first + tensor.layer_size();
                if (!tensor.decays()) {
                    EXPECT_EQ(at(end - 1), tensor.role == TensorRole::Gain) << tensor.name;
                }
                const std::string key = tensor.layers == 1 ? tensor.name : format("%s[%d]", tensor.name, l);
                const Json* known = expected.at("init").at(name).find(key);
                if (!known) continue;
                SCOPED_TRACE(known->where());
                const int64_t last = key == "wte" ? model.config.vocab_size * tensor.cols - 1 : end - 1;
                expect_near({at(first), at(first + 1), at(first + 2), at(first + 8), at(last)},
                            reals(known->elements()), 1e-7);
                checked++;
            }
        }
        EXPECT_EQ(checked, expected.at("init").at(name).members().size());
        EXPECT_EQ(at(int64_t{model.config.vocab_size} * model.config.channels), 0) << "the first padding row";
    }
}

TEST_F(Llmc, HellaSwagIsTheSameAtAnyBatchSize) {
    const auto model = load_model_file(fixture("tiny.bin"));
    const std::vector<EvalExample> examples = read_eval_file(fixture("tiny_eval.bin"));
    const Json& known = expected.at("eval");
    for (const int B : {1, 3, 8}) {
        Runner runner(*model, {B, 128});
        const ChoiceScore score = score_choices(runner, examples);
        EXPECT_EQ(score.correct, known.at("correct").integer());
        EXPECT_EQ(score.truncated, 0);
        ASSERT_EQ(score.total(), known.at("total").integer());
        for (int i = 0; i < score.total(); i++) {
            expect_near({score.ending_losses[i].begin(), score.ending_losses[i].end()},
                        reals(known.at("mean_loss_per_ending").elements()[i].elements()), 1e-4);
        }
    }
}

TEST_F(Llmc, SampleAndHellaSwagLines) {
    const std::string flags = "-e tiny.bin -i tiny_val.bin -j tiny_val.bin -b 2 -t 128 -m 1 -x 0 -g 32 ";
    const std::string out = train(flags + "--hellaswag-file tiny_eval.bin -o " + dir / "run");
    EXPECT_HAS(out, "\nHellaSwag: 7/25 = 0.280000\ngenerating:\n---\n" + expected.at("sample").at("text").string() +
                        "\n---\n");
    EXPECT_HAS(read_bytes(dir / "run/main.log"), "\ns:0 eval:0.2800\n");

    // gpt2_tokenizer.bin is in the working directory, but is not this model's.
    std::string ids;
    for (const Json& id : expected.at("sample").at("ids").elements()) ids += std::to_string(id.integer()) + " ";
    std::filesystem::copy(fixture("tiny.bin"), dir / "alone.bin");
    EXPECT_HAS(train(flags + "-e " + dir / "alone.bin"), "---\n" + ids + "\n---\n");
}

TEST_F(Llmc, ResumesItsCheckpointAndPrintsItsLines) {
    const std::string flags =
        "-i tiny_train_000.bin -j tiny_val.bin -b 4 -t 64 -x 16 -l 0.001 -u 2 -q 0.1 -c 0.1 -v 8 -m 4 -s 0 -f 0 -n 8";
    for (const char* name : {"DONE_00000008", "main.log", "model_00000008.bin", "state_00000008_00000.bin"}) {
        write_bytes(dir / name, read_bytes(fixture("llmc_run/") + name));
    }
    const std::string out = train(flags + " -y 1 -o " + dir.path()),
                      theirs = read_bytes(fixture("llmc_run/stdout.txt"));
    const std::string their_rest = theirs.substr(theirs.find("val loss 7.62"));
    expect_near(train_losses(out), train_losses(their_rest), 1e-4);
    expect_near(val_losses(out), val_losses(their_rest), 1e-4);

    const char* step_line =
        R"(^step [ 0-9]{4}/16 \| loss [0-9]\.[0-9]{6} \(\+nanz\)\| norm [0-9]\.[0-9]{4} \(\+nanz\)\| )"
        R"(lr [0-9]\.[0-9]{2}e-0[0-9] \| [0-9]+\.[0-9]{2} ms \| [0-9]+\.[0-9]% bf16 MFU \| [0-9]+ tok/s$)";
    for (const std::string& line : lines_starting(out + theirs, "step ")) EXPECT_PRED2(matches, line, step_line);
    EXPECT_PRED2(matches, out.substr(out.find("val loss")),
                 "^val loss [0-9.]{8}\n(step [^\n]*\n){8}val loss [0-9.]{8}\nWriting checkpoint at step 16\n"
                 "total average iteration time: [0-9]+\\.[0-9]{6} ms\n$");

    const std::string log = read_bytes(dir / "main.log"), their_log = read_bytes(fixture("llmc_run/main.log"));
    EXPECT_EQ(log.size(), their_log.size());
    EXPECT_EQ(numbers(log, "s:", "s:"), numbers(their_log, "s:", "s:"));
    expect_near(numbers(log, "s:", "l:"), numbers(their_log, "s:", "l:"), 1.01e-4);  // four decimals

    // What llm.c would need to resume ours: the same header but for the step, generators and place, and the same size.
    const std::string state = read_bytes(dir / "state_00000016_00000.bin");
    const std::string their_state = read_bytes(dir / "state_00000008_00000.bin");
    EXPECT_EQ(state.size(), their_state.size());
    EXPECT_EQ(state.substr(0, 40), their_state.substr(0, 40));
    EXPECT_EQ(state.substr(state.size() - 8), their_state.substr(state.size() - 8));
}

TEST_F(Llmc, WritesItsModelFilesByteForByte) {
    const auto model = load_model_file(fixture("tiny.bin"));
    write_model_file(dir / "fp32.bin", weights_of(*model), DType::FP32);
    write_model_file(dir / "bf16.bin", weights_of(*model), DType::BF16);
    EXPECT_TRUE(read_bytes(dir / "fp32.bin") == read_bytes(fixture("tiny.bin")));
    EXPECT_TRUE(read_bytes(dir / "bf16.bin") == read_bytes(fixture("tiny_bf16.bin")));
}

}  // namespace
}  // namespace llmc::test
