// The generation engine and the scorers, on small random models with one token for each byte.
#include "llmc/infer/generator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "dev/test/infer/random_model.h"
#include "dev/test/support/process.h"
#include "llmc/infer/evaluate.h"
#include "llmc/infer/speed_report.h"
#include "llmc/model/config.h"

namespace llmc::test {
namespace {

constexpr int kContext = 40, kVocabulary = 260;  // four spare rows

class Inference : public testing::TestWithParam<ModelConfig> {
  protected:
    void SetUp() override {
        device::open();
        model = std::make_unique<Model>(GetParam());
        load_weights(*model, random_weights(GetParam(), DType::FP32, 7));
    }

    std::vector<int> random_tokens(size_t count) {
        std::vector<int> tokens(count);
        for (int& token : tokens) token = static_cast<int>(random() % 256);
        return tokens;
    }

    Request greedy(std::vector<int> prompt, int max_tokens) {
        Request request;
        request.prompt = std::move(prompt);
        request.max_tokens = max_tokens;
        request.rule.temperature = 0;
        return request;
    }

    static std::map<int64_t, Update> drain(Generator& generator) {
        std::map<int64_t, Update> wholes;
        while (!generator.idle()) {
            for (const Update& update : generator.step()) {
                Update& whole = wholes[update.request];
                EXPECT_EQ(whole.finish, Finish::NotYet);
                EXPECT_EQ(to_valid_utf8(update.text), update.text);
                whole.tokens.insert(whole.tokens.end(), update.tokens.begin(), update.tokens.end());
                whole.logits.insert(whole.logits.end(), update.logits.begin(), update.logits.end());
                whole.text += update.text;
                whole.finish = update.finish;
            }
        }
        return wholes;
    }

    Update alone(const Request& request) {
        Generator generator(*model, tokenizer, {1, kContext}, 1);
        generator.submit(request);
        return drain(generator).at(0);
    }

    // The logits after `tokens`, by a whole forward pass with no cache.
    std::vector<float> last_logits(const std::vector<int>& tokens) {
        BatchPlan plan;
        plan.B = 1;
        plan.T = static_cast<int>(tokens.size());
        const std::vector<float> logits = Runner(*model, plan).logits(tokens.data());
        return {logits.end() - kVocabulary, logits.end()};
    }

    double loss_after(const std::vector<int>& tokens, int target) {
        const std::vector<float> logits = last_logits(tokens);
        double sum = 0;
        for (const float logit : logits) sum += std::exp(double{logit} - logits[target]);
        return std::log(sum);
    }

    std::mt19937 random{5};
    const Tokenizer tokenizer = byte_tokenizer();
    std::unique_ptr<Model> model;
};

TEST_P(Inference, EachRequestGetsWhatItWouldAlone) {
    std::vector<Request> requests;
    for (int i = 0; i < 24; i++) {
        Request request = greedy(random_tokens(1 + random() % kContext), static_cast<int>(random() % 50));
        if (i % 3 != 0) request.rule = {1.5f, i % 2 * 40, i % 4 ? 1.0f : 0.9f, rng_from_seed(i)};
        request.stop_tokens = random_tokens(3);
        request.stop_strings = {"e", "a",
                                "\xef\xbf\xbd"
                                "b"};
        request.slide = i % 4 == 1;
        if (i % 5 == 1) request.processors = {{{i, 2.0f}}, 1.3f, 0.5f, 0.2f, 0.05f};
        requests.push_back(request);
    }
    std::vector<Update> expected;
    std::map<Finish, int> finishes;
    for (const Request& request : requests) finishes[expected.emplace_back(alone(request)).finish]++;
    EXPECT_EQ(finishes.size(), 4u);

    for (const auto& [slots, steps] : {std::pair{3, 1}, {5, 7}, {24, 32}, {1, 32}}) {
        Generator generator(*model, tokenizer, {slots, kContext}, steps);
        generator.warm_up();
        for (const Request& request : requests) generator.submit(request);
        const std::map<int64_t, Update> wholes = drain(generator);
        ASSERT_EQ(wholes.size(), requests.size());
        for (const auto& [id, whole] : wholes) {
            EXPECT_EQ(whole.tokens, expected[id].tokens) << "request " << id << " in " << slots << " slots";
            EXPECT_EQ(whole.text, expected[id].text);
            EXPECT_EQ(whole.finish, expected[id].finish);
        }
    }
}

TEST_P(Inference, TheHostDrawsWhatTheBackEndWould) {
    for (int i = 0; i < 24; i++) {
        Request request = greedy(random_tokens(5), 50);
        request.rule = {0.5f * (i % 4), i % 3 * 20, i % 2 ? 1.0f : 0.8f, rng_from_seed(i)};
        request.slide = true;
        const std::vector<int> expected = alone(request).tokens;
        request.processors.logit_bias[0] = 0;
        ASSERT_FALSE(request.processors.are_neutral());
        EXPECT_EQ(alone(request).tokens, expected) << i;
    }
}

TEST(DrawOnHost, GivesATokenWhateverTheLogits) {
    for (const float odd : {NAN, INFINITY, -INFINITY, 3e38f, 0.0f}) {
        for (const std::vector<float>& logits : {std::vector{odd, 1.0f, 1.0f}, {1.0f, odd, 2.0f}, {odd, odd, odd}}) {
            for (SamplingRule rule : {SamplingRule{0}, {1e-38f, 2}, {1e6f, 2, 1e-9f}, {1, 0, 0.999999f}}) {
                const int id = draw_on_host(logits, {{{1, 100.0f}}, 0.01f, 2, 2, 1}, rule, {0, 1}, {{1, 3}});
                EXPECT_TRUE(id >= 0 && id < 3) << id;
            }
        }
    }
}

TEST_P(Inference, ARequestGoesOnFromTheCacheThatTheLastOneLeft) {
    for (const int steps : {1, 7}) {
        Generator generator(*model, tokenizer, {1, kContext}, steps);
        const auto run = [&](std::vector<int> prompt, int64_t from_cache, bool reuses = true) {
            Request request = greedy(std::move(prompt), 4);
            request.reuse_cache = reuses;
            request.stop_tokens = {alone(request).tokens[2]};  // so that a call of many steps runs past the end
            const int64_t before = generator.counts().cached_tokens, id = generator.submit(request);
            const std::vector<int> tokens = drain(generator).at(id).tokens;
            EXPECT_EQ(tokens, alone(request).tokens);
            EXPECT_EQ(generator.counts().cached_tokens - before, from_cache);
            request.prompt.insert(request.prompt.end(), tokens.begin(), tokens.end());
            return request.prompt;
        };
        std::vector<int> chat = run(random_tokens(26), 0);
        const auto held = static_cast<int64_t>(chat.size()) - 1;
        chat.push_back(7), chat.push_back(8);
        chat = run(chat, held);
        chat.resize(27), chat[24] ^= 1;  // it goes back, and takes another way
        chat = run(chat, 24);
        chat[3] ^= 1;
        chat = run(chat, 3);
        run(random_tokens(9), 0, false);
        run(chat, 0);  // the slot has been overwritten
    }
}

TEST_P(Inference, LogitsAreTheSameBitsInAnyBatch) {
    Request request = greedy(random_tokens(9), 6);
    request.keep_logits = true;
    const std::vector<float> expected = alone(request).logits;
    ASSERT_EQ(expected.size(), 6u * kVocabulary);
    for (const int slots : {2, 7, 64}) {
        Generator generator(*model, tokenizer, {slots, kContext});
        for (int other = 1; other < slots; other++) generator.submit(greedy(random_tokens(1 + other % 30), 8));
        const int64_t id = generator.submit(request);
        EXPECT_TRUE(drain(generator).at(id).logits == expected) << slots << " slots";
    }
}

TEST_P(Inference, SlidingForgetsTheOlderHalf) {
    Request request = greedy(random_tokens(kContext + 5), 30);
    request.slide = true;
    const std::vector<int> tokens = alone(request).tokens;
    ASSERT_EQ(tokens.size(), 30u);
    std::vector<int> seen(request.prompt.begin() + 5, request.prompt.end());
    for (const int token : tokens) {
        if (seen.size() > kContext) seen.erase(seen.begin(), seen.end() - kContext / 2);
        const std::vector<float> logits = last_logits(seen);
        ASSERT_EQ(token, std::max_element(logits.begin(), logits.end()) - logits.begin());
        seen.push_back(token);
    }
}

TEST_P(Inference, PromptsAtTheEdges) {
    const Update full = alone(greedy(random_tokens(kContext), 9));
    EXPECT_EQ(full.tokens.size(), 1u);
    EXPECT_EQ(full.finish, Finish::ContextFull);
    EXPECT_EQ(alone(greedy({1}, kContext)).finish, Finish::MaxTokens);
    EXPECT_TRUE(alone(greedy({1}, 0)).tokens.empty());
    EXPECT_TRUE(contains(error_of([&] { alone(greedy(random_tokens(kContext + 1), 1)); }), "41 tokens"));
    EXPECT_TRUE(contains(error_of([&] { alone(greedy({}, 1)); }), "at least one"));
    EXPECT_TRUE(contains(error_of([&] { alone(greedy({kVocabulary}, 1)); }), "id 260"));
}

TEST_P(Inference, TextIsTheTokensBytesInWholeCharacters) {
    Request request = greedy({1}, 2000);
    request.rule.temperature = 100;
    request.slide = true;
    const Update whole = alone(request);
    std::string bytes;
    for (const int token : whole.tokens) bytes += token < 256 ? tokenizer.token_bytes(token) : "";
    EXPECT_LT(bytes.size(), whole.tokens.size());  // some spare rows were drawn
    EXPECT_EQ(whole.text, to_valid_utf8(bytes));
    EXPECT_NE(whole.text.find('\xc3'), std::string::npos);  // a character made of two tokens
}

TEST_P(Inference, CancellingFreesTheSlot) {
    Generator generator(*model, tokenizer, {1, kContext}, 1);
    const Request last = greedy(random_tokens(4), 5);
    const int64_t running = generator.submit(greedy(random_tokens(20), 10)),
                  waiting = generator.submit(greedy({1}, 10));
    const int64_t kept = generator.submit(last);
    EXPECT_EQ(generator.step().at(0).request, running);
    generator.cancel(running);
    generator.cancel(waiting);
    const std::map<int64_t, Update> wholes = drain(generator);
    EXPECT_EQ(wholes.size(), 1u);
    EXPECT_EQ(wholes.at(kept).tokens, alone(last).tokens);
    const GenerationCounts& counts = generator.counts();
    EXPECT_EQ(std::tuple(counts.prefill_tokens, counts.new_tokens, counts.positions_read),
              std::tuple(19 + 3, 1 + 5, 20 + 4 + 5 + 6 + 7 + 8));
}

TEST_P(Inference, TextLossScoresEachTokenOnceAtAnyBatchSize) {
    const std::vector<int> tokens = random_tokens(46);
    for (const Windows windows : {Windows{16, 16}, {16, 5}, {9, 9}, {15, 1}}) {
        double expected = 0;
        for (int target = 1, start = 0; target < 46; target++) {
            if (target > start + windows.T) start += windows.stride;
            expected += loss_after({&tokens[start], &tokens[target]}, tokens[target]);
        }
        for (const int batch : {1, 2, 64}) {
            EXPECT_NEAR(text_loss(
                            *model, {{tokens}}, windows, batch, [](int64_t) {}, nullptr) /
                            45,
                        expected / 45, 1e-5);
        }
    }
}

TEST_P(Inference, ChoicesAreThoseOfPaddedRowsAtAnyBatchSize) {
    std::vector<EvalExample> examples;
    for (int i = 0; i < 20; i++) {
        EvalExample& example = examples.emplace_back(EvalExample{random_tokens(1 + random() % 36), {}, i % 4});
        for (int ending = 0; ending < 4; ending++) example.endings.push_back(random_tokens(1 + random() % 12));
    }
    BatchPlan padded;
    padded.T = kContext;
    Runner runner(*model, padded);
    const ChoiceScore expected = score_choices(runner, examples);
    EXPECT_GT(expected.truncated, 0);
    for (const int batch : {1, 3, 8}) {
        const ChoiceScore score = choice_score(*model, examples, batch, [](int64_t) {});
        EXPECT_EQ(score.predictions, expected.predictions);
        EXPECT_EQ(std::pair(score.correct, score.truncated), std::pair(expected.correct, expected.truncated));
    }
}

INSTANTIATE_TEST_SUITE_P(Shapes, Inference,
                         testing::Values(gpt2_config(kContext, kVocabulary, 2, 2, 32),
                                         llama_config(kContext, kVocabulary, 2, 3, 1, 48)),
                         [](const auto& shape) { return shape.index == 0 ? "gpt2" : "llama"; });

TEST(StopFilter, CutsAtTheSamePlaceHoweverTheTextIsDivided) {
    std::mt19937 random(1);
    const auto word = [&](size_t length) {
        std::string text;
        while (text.size() < length) text += "abc"[random() % 3];
        return text;
    };
    for (int trial = 0; trial < 2000; trial++) {
        const std::vector<std::string> stops = {word(2 + random() % 4), word(3 + random() % 3)};
        const std::string text = word(random() % 30);
        size_t cut = std::string::npos;
        for (size_t end = 1; end <= text.size() && cut == std::string::npos; end++) {
            for (const std::string& stop : stops) cut = std::min(cut, text.substr(0, end).find(stop));
        }
        StopFilter filter(stops);
        std::string shown;
        for (size_t at = 0, length = 0; at < text.size(); at += length) {
            length = random() % 7;
            shown += filter.push(text.substr(at, length));
        }
        ASSERT_EQ(shown + filter.finish(), text.substr(0, cut));
        ASSERT_EQ(filter.stopped(), cut != std::string::npos);
    }
}

TEST(StopFilter, HoldsBackOnlyWhatMayBeginAStop) {
    StopFilter filter({"\nUser:"});
    EXPECT_EQ(filter.push("Hi\nUs"), "Hi");
    EXPECT_EQ(filter.push("ually\n"), "\nUsually");
}

TEST(SpeedReport, CountsMatricesOnceAStepAndTheCache) {
    const GenerationCounts counts{0, 2000, 1000, 160'000, 0, 0.2};
    const device::Info card{"cuda", "", "", DType::BF16, 1, 0, 2.5e12};
    // 123,568,128 weights of 2 bytes a step, and 36,864 bytes a position.
    EXPECT_EQ(speed_report(counts, gpt2_config(1024, 50257, 12, 12, 768), WeightFormat::Native, card),
              "decode 2,000 tokens in 0.200 s (10000.0 tok/s), reading 1265.2 GB/s, 51% of the memory's limit");
}

TEST(LoadPacked, HoldsNoFullMatrixAndGivesTheBitsOfPackingAfterwards) {
    device::open();
    std::mt19937 random(3);
    const auto first_logits = [](const Model& model) {
        Decoder decoder(model, {1, 1});
        std::vector<Sequence> sequences{decoder.prefill(0, {1}, {})};
        decoder.extend(sequences, 1);
        return decoder.logits(0);
    };
    for (uint32_t seed = 0; seed < 20; seed++) {
        const Weights weights = random_weights(random_config(random), DType::FP32, seed);
        for (const WeightFormat format :
             {WeightFormat::Native, WeightFormat::BF16, WeightFormat::Int8, WeightFormat::Int4}) {
            Model whole(weights.config);
            load_weights(whole, weights);
            whole.pack(format);
            const std::unique_ptr<Model> packed = load_packed(weights, format);
            EXPECT_EQ(first_logits(*packed), first_logits(whole));
            int64_t matrices = 0;
            for (const TensorId id : {QKVW, ATTPROJW, FCW, FCPROJW, HEADW}) matrices += whole.tensors[id].size();
            EXPECT_EQ(packed->params.size(), whole.params.size() - matrices);
        }
    }
}

// GPT-2 124M has 84,934,656 weights in its blocks' matrices, and 50,304 * 768 in its tied head.
TEST(LoadPacked, TheMemoryCheckCountsThePackedSize) {
    device::open();
    const ModelConfig config = gpt2_config(1024, 50257, 12, 12, 768);
    const int64_t blocks = 84934656, head = int64_t{50304} * 768;
    EXPECT_EQ(bytes_added_by_packing(config, WeightFormat::Native), 4 * head);
    EXPECT_EQ(bytes_added_by_packing(config, WeightFormat::Int4), blocks / 32 * 18 + head - 4 * blocks);
}

}  // namespace
}  // namespace llmc::test
