// A program as it was written against the headers of 0.1. Its includes, names and initialisers must never be updated.
#include <gtest/gtest.h>

#include "dev/test/support/files.h"
#include "llmc/decode_ops.h"
#include "llmc/device.h"
#include "llmc/fp8_ops.h"
#include "llmc/gpt2.h"
#include "llmc/infer/generator.h"
#include "llmc/infer/model_source.h"
#include "llmc/ops.h"

namespace llmc::test {
namespace {

TEST(ReleasedHeaders, TrainAModelAndDecodeWhatItLearned) {
    device::open();
    const ModelSource source = open_model(project_path("dev/reference/fixtures/gpt2_bf16.bin"));
    Model model(source.weights.config);
    load_weights(model, source.weights);

    const std::vector<int> tokens = {7, 3, 9, 4, 8, 2, 6, 1, 5};
    Runner runner(model, {1, 8, true, 0, true, 1, Optimizer::AdamW});
    UpdateRule rule;
    rule.learning_rate = 0.01f;
    for (rule.step = 1; rule.step <= 40; rule.step++) {
        runner.accumulate(tokens.data(), tokens.data() + 1, 0);
        runner.update(rule);
    }
    EXPECT_LT(runner.mean_loss(tokens.data(), tokens.data() + 1), 0.1f);

    SamplingRule greedy;
    greedy.temperature = 0;
    Decoder decoder(model, {1, 16});
    std::vector<Sequence> sequences = {decoder.prefill(0, {7, 3}, greedy)};
    EXPECT_EQ(decoder.extend(sequences, 4), (std::vector<int>{9, 4, 8, 2}));

    const Request request{{7, 3}, 4, greedy, {8}, {"stop"}, false, true};
    check_request(request, model.config, 16);
    EXPECT_TRUE(request.keep_logits && !request.slide);
    static_assert(std::is_constructible_v<Generator, const Model&, Tokenizer, DecoderPlan, int>);
}

TEST(ReleasedHeaders, TheNormOpsKeepTheirNames) {
    device::open();
    const float inp[] = {1, 3}, weight[] = {2, 2}, bias[] = {10, 10};
    float out[2], mean = 0, rstd = 0;
    norm_forward(out, {&mean, &rstd}, inp, {{NormKind::Layer, 0}, weight, bias}, 1, 2);
    EXPECT_FLOAT_EQ(out[0], 8);
    EXPECT_FLOAT_EQ(out[1], 12);
}

}  // namespace
}  // namespace llmc::test
