// The paged cache and chunked prefill, against each request run alone with a cache of its own and its prompt whole.
#include <gtest/gtest.h>

#include <map>

#include "dev/test/infer/random_model.h"
#include "dev/test/support/process.h"
#include "llmc/base/error.h"
#include "llmc/infer/generator.h"
#include "llmc/model/config.h"

namespace llmc::test {
namespace {

constexpr int kContext = 200, kVocabulary = 50, kPagesPerSlot = 7;

struct Shape {
    const char* name;
    ModelConfig config;
};

std::vector<Shape> shapes() {
    const ModelConfig llama = llama_config(kContext, kVocabulary, 2, 2, 1, 32);
    ModelConfig alibi = gpt2_config(kContext, kVocabulary, 2, 2, 22), masked = llama, shifted = llama;
    alibi.positions = Positions::Alibi;
    masked.window = 40, masked.full_attention_every = 2, masked.document_masks = true, masked.document_token = 3;
    masked.value_embeddings = 1, masked.logit_cap = 2;
    shifted.key_shift = true, shifted.qk_norm = QkNorm::Fixed;
    return {{"gpt2", gpt2_config(kContext, kVocabulary, 2, 2, 16)},
            {"llama", llama},
            {"alibi", alibi},
            {"masked", masked},
            {"shifted", shifted}};
}

void append(Update& whole, const Update& update) {
    EXPECT_EQ(whole.finish, Finish::NotYet);
    whole.tokens.insert(whole.tokens.end(), update.tokens.begin(), update.tokens.end());
    whole.logits.insert(whole.logits.end(), update.logits.begin(), update.logits.end());
    for (const Logprobs& position : update.prompt_logprobs) whole.prompt_logprobs.push_back(position);
    whole.cached_tokens += update.cached_tokens;
    whole.finish = update.finish;
}

std::vector<float> scores_of(const Update& whole) {
    std::vector<float> scores(whole.prompt_logprobs.size());
    for (size_t i = 0; i < scores.size(); i++) scores[i] = whole.prompt_logprobs[i].token.logprob;
    return scores;
}

class Paging : public testing::TestWithParam<Shape> {
  protected:
    void SetUp() override {
        device::open({0, 1});
        model = std::make_unique<Model>(GetParam().config);
        load_weights(*model, random_weights(model->config, DType::FP32, 7));
        model->pack(WeightFormat::Native);  // as the commands do; oneDNN's sums would depend on the rows
    }

    int below(int bound) { return static_cast<int>(random() % bound); }
    std::vector<int> extended(std::vector<int> tokens, int more) {
        for (int i = 0; i < more; i++) tokens.push_back(below(kVocabulary));
        return tokens;
    }
    Request request_for(std::vector<int> prompt, int max_tokens) {
        return {std::move(prompt), max_tokens, {1.5f, 0, 1, rng_from_seed(random())}, {}, {}};
    }
    Generator generator_for(const DecoderPlan& plan, int steps = 1) const { return {*model, tokenizer, plan, steps}; }

    void turn(Generator& generator) {
        generator.launch();
        for (const Update& update : generator.collect()) append(wholes[update.request], update);
    }
    const Update& run(Generator& generator, const Request& request) {
        const int64_t id = generator.submit(request);
        while (!generator.idle()) turn(generator);
        return wholes.at(id);
    }
    Update alone(const Request& request) const {
        Generator generator = generator_for({1, kContext});
        generator.submit(request);
        Update whole{};
        while (!generator.idle()) {
            for (const Update& update : generator.step()) append(whole, update);
        }
        return whole;
    }
    int if_shared(int tokens) const { return model->config.key_shift ? 0 : tokens; }

    std::mt19937 random{11};
    const Tokenizer tokenizer = byte_tokenizer();
    std::unique_ptr<Model> model;
    std::map<int64_t, Update> wholes;
};

TEST_P(Paging, NoBitDependsOnArrivalsCancelsChunksOrTheCache) {
    const std::vector<int> stems[] = {extended({}, 150), extended({}, 150)};
    std::vector<Request> requests;
    std::vector<Update> expected;
    for (int i = 0; i < 20; i++) {
        const std::vector<int>& stem = stems[below(2)];
        const int common = i % 4 == 0 ? kPagePositions * below(4) : below(150);
        Request request =
            request_for(extended({stem.begin(), stem.begin() + common}, 1 + below(2) * below(40)), below(70));
        request.keep_logits = i % 5 == 0, request.score_prompt = i % 6 == 1, request.slide = i % 2 == 0;
        if (i == 7) request.max_tokens = 0;
        if (i == 8) request.prompt = extended(stem, 45), request.max_tokens = 20;  // it slides
        if (i == 9) request.processors.repetition_penalty = 1.3f;
        requests.push_back(request);
        expected.push_back(alone(request));
    }
    GenerationCounts total;
    for (int trial = 0; trial < 8; trial++) {
        const int pages = trial == 0 ? 0 : kPagesPerSlot + below(trial % 2 ? 4 : 30);
        Generator generator =
            generator_for({2 + below(9), kContext, pages, 5 + below(300), trial % 3 == 1}, 1 + below(6));
        if (trial % 2) generator.warm_up();
        wholes.clear();
        std::vector<bool> cancelled(requests.size());
        for (size_t next = 0; next < requests.size() || !generator.idle();) {
            generator.launch();
            while (next < requests.size() && below(3) == 0) generator.submit(requests[next++]);
            if (const int id = below(600); id < static_cast<int>(next)) generator.cancel(id), cancelled[id] = true;
            for (const Update& update : generator.collect()) {
                EXPECT_FALSE(cancelled[update.request]);
                append(wholes[update.request], update);
            }
        }
        for (size_t id = 0; id < requests.size(); id++) {
            if (cancelled[id]) continue;
            SCOPED_TRACE(format("trial %d, request %zu", trial, id));
            const Update& whole = wholes[static_cast<int64_t>(id)];
            EXPECT_EQ(whole.tokens, expected[id].tokens);
            EXPECT_EQ(whole.finish, expected[id].finish);
            EXPECT_TRUE(whole.logits == expected[id].logits);
            EXPECT_TRUE(scores_of(whole) == scores_of(expected[id]));
            EXPECT_LT(whole.cached_tokens, requests[id].prompt.size());
        }
        EXPECT_EQ(generator.pages().in_use(), 0);
        total.preemptions += generator.counts().preemptions;
        total.cached_tokens += generator.counts().cached_tokens;
    }
    EXPECT_GT(total.preemptions, 0);
    EXPECT_EQ(total.cached_tokens > 0, !model->config.key_shift);
}

TEST_P(Paging, ScoresInChunksAreThoseOfTheTrainingPass) {
    Request request = request_for(extended({}, kContext), 0);
    request.score_prompt = true;
    const std::vector<float> logits = Runner(*model, {1, kContext}).logits(request.prompt.data());
    Generator generator = generator_for({1, kContext, kPagesPerSlot, 37});
    const std::vector<float> scores = scores_of(run(generator, request));
    ASSERT_EQ(scores.size(), kContext - 1);
    for (size_t t = 0; t < scores.size(); t++) {
        const Logprobs expected = logprobs_of(request.prompt[t + 1], &logits[t * kVocabulary], kVocabulary, 0);
        EXPECT_NEAR(scores[t], expected.token.logprob, 1e-5) << t;
    }
}

TEST_P(Paging, RequestsThatArriveTogetherComputeTheirPrefixOnce) {
    for (const int budget : {50, 1000}) {
        Generator generator = generator_for({6, kContext, 6 * kPagesPerSlot, budget});
        const std::vector<int> prefix = extended({}, 128);
        for (int i = 0; i < 6; i++) generator.submit(request_for(extended(prefix, 10), 2));
        wholes.clear();
        while (!generator.idle()) turn(generator);
        EXPECT_EQ(generator.counts().cached_tokens, if_shared(5 * 128));
        EXPECT_EQ(generator.counts().prefill_tokens, 6 * 137 - if_shared(5 * 128));
    }
}

TEST_P(Paging, ATurnSharesTheLastReplyIfItMayRoundOtherwise) {
    Generator generator = generator_for({2, kContext, 2 * kPagesPerSlot}, 5);
    const std::vector<int> opening = extended({}, 40);
    for (const bool reuses : {true, false}) {
        Request request = request_for(opening, 60);
        request.reuse_cache = reuses;
        const Update& reply = run(generator, request);
        EXPECT_EQ(reply.cached_tokens, 0);
        request.prompt.insert(request.prompt.end(), reply.tokens.begin(), reply.tokens.end());
        request.prompt = extended(request.prompt, 9);
        const Update& second = run(generator, request);
        EXPECT_EQ(second.cached_tokens, if_shared(reuses ? 96 : 32));
        EXPECT_EQ(second.tokens, alone(request).tokens);
    }
}

TEST_P(Paging, APreemptedRequestMayReadItsReplyAsAPrompt) {
    Generator generator = generator_for({3, kContext, kPagesPerSlot + 1, 64}, 3);
    std::vector<Request> requests;
    for (int i = 0; i < 3; i++) {
        requests.push_back(request_for(extended({}, 10), 120));
        requests.back().reuse_cache = true;
        generator.submit(requests.back());
    }
    while (!generator.idle()) turn(generator);
    EXPECT_GT(generator.counts().preemptions, 0);
    for (int i = 0; i < 3; i++) EXPECT_EQ(wholes.at(i).tokens, alone(requests[i]).tokens);
}

TEST_P(Paging, ALongPromptHoldsUpNeitherAStreamNorAShortPrompt) {
    constexpr int kBudget = 24;
    Generator generator = generator_for({3, kContext, 3 * kPagesPerSlot, kBudget});
    const int64_t stream = generator.submit(request_for({1}, 100));
    const int64_t slow = generator.submit(request_for(extended({}, 190), 1));
    const int64_t quick = generator.submit(request_for(extended({}, 9), 1));
    for (size_t turns = 1; wholes.count(slow) == 0; turns++) {
        const int64_t before = generator.counts().prefill_tokens;
        turn(generator);
        EXPECT_LT(generator.counts().prefill_tokens - before, kBudget);
        ASSERT_EQ(wholes[stream].tokens.size(), turns);
        ASSERT_EQ(wholes[quick].finish, Finish::MaxTokens);
    }
}

INSTANTIATE_TEST_SUITE_P(Shapes, Paging, testing::ValuesIn(shapes()),
                         [](const auto& shape) { return shape.param.name; });

TEST(PagePool, EvictsTheEndOfTheLeastRecentlyUsedPrefixFirst) {
    constexpr int kTwoPages = 2 * kPagePositions;
    PagePool pool(5);
    const auto use = [&](int token) {
        const std::vector<int> tokens(kTwoPages, token);
        HeldPages held;
        const int found = pool.match(held, tokens, kTwoPages);
        EXPECT_TRUE(pool.grow(held, kTwoPages));
        pool.publish(held, tokens, kTwoPages);
        pool.release(held);
        return found / kPagePositions;
    };
    std::vector<int> found;
    for (const int token : {1, 2, 1, 3, 1, 2}) found.push_back(use(token));
    EXPECT_EQ(found, (std::vector{0, 0, 2, 0, 2, 1}));
    HeldPages all;
    EXPECT_FALSE(pool.grow(all, 5 * kPagePositions + 1));
    EXPECT_EQ(std::pair(pool.cached(), pool.in_use()), std::pair(5, 0));
}

TEST(Decoder, RefusesPagesAndPromptsThatItCannotHold) {
    device::open();
    const Model model(gpt2_config(kContext, kVocabulary, 1, 1, 8));
    EXPECT_TRUE(contains(error_of([&] { Decoder(model, {1, kContext, 6}); }), "6 pages are too few"));
    Decoder decoder(model, {1, kContext, kPagesPerSlot, 16});
    const std::vector<int> prompt(40);
    EXPECT_TRUE(contains(error_of([&] { decoder.set_pages(0, {7}); }), "page 7 is outside"));
    decoder.set_pages(0, {6});
    EXPECT_TRUE(contains(error_of([&] { decoder.prefill(0, prompt, {}); }), "too few pages"));
    EXPECT_TRUE(contains(error_of([&] { decoder.launch({}, 0, {{0, prompt.data(), 0, 17}}); }), "room for 16"));
}

TEST(Decoder, ALongerContextAddsToTheCacheAndNotToTheActivations) {
    const ModelConfig config = llama_config(1 << 17, kVocabulary, 2, 8, 1, 512);
    const size_t added =
        memory_needed(config, DecoderPlan{1, 1 << 17}) - memory_needed(config, DecoderPlan{1, 1 << 16});
    EXPECT_EQ(added, (size_t{1} << 16) * (sizeof(float) * 2 * 2 * 64 + sizeof(int)));  // keys, values and the token
}

}  // namespace
}  // namespace llmc::test
