// The whole model on this back end: different ways to the same result must agree.
#include <map>

#include "dev/test/ops/harness.h"
#include "llmc/gpt2.h"
#include "llmc/model/adapter.h"
#include "llmc/model/fp8_scales.h"
#include "llmc/model/sampled_vocabulary.h"
#include "llmc/ops/fp8.h"

namespace llmc::test {
namespace {

// Masked has the features that Speedrun lacks. SmolLm3 has YaRN, and no RoPE in its second layer.
enum Family { Gpt2, Llama, Qwen2, Alibi, Modern, Speedrun, Masked, SmolLm3 };

struct Row {
    Kind kind;
    Family family;
    int B, T, NH, NKV, HS, V;

    std::string name() const {
        const char* const names[] = {"Gpt2", "Llama", "Qwen2", "Alibi", "Modern", "Speedrun", "Masked", "SmolLm3"};
        return format("%s_B%d_T%d_NH%d_NKV%d_HS%d_V%d", names[family], B, T, NH, NKV, HS, V);
    }
};

ModelConfig config_of(const Row& row) {
    ModelConfig config{};
    config.max_seq_len = row.T + 3;
    config.vocab_size = row.V;
    config.padded_vocab_size = static_cast<int>(round_up(row.V, 128));
    config.num_layers = 2;
    config.num_heads = row.NH;
    config.num_kv_heads = row.NKV;
    config.head_size = row.HS;
    config.channels = row.NH * row.HS;
    config.hidden = 4 * config.channels;
    if (row.family == Alibi) config.positions = Positions::Alibi;
    if (row.family != Gpt2 && row.family != Alibi) {
        config.hidden = 2 * config.channels + (row.T % 16 == 0 ? 16 : 8);
        config.norm.kind = NormKind::Rms;
        config.activation = Activation::SwiGlu;
        config.positions = Positions::Rope;
        config.attproj_bias = config.mlp_bias = false;
        config.qkv_bias = config.tied_head = row.family == Qwen2;
    }
    if (row.family == Speedrun) config.logit_cap = 3, config.key_shift = true, config.value_embeddings = 1;
    if (row.family == Modern || row.family == Speedrun) {
        config.activation = Activation::Relu2;
        config.qk_norm = QkNorm::Fixed;
        config.embedding_norm = true;
    }
    if (row.family == SmolLm3) config.rope_scaling = {8, 1, 32, row.T, RopeType::Yarn}, config.no_rope_every = 2;
    if (row.family == Masked) {
        config.qk_norm = QkNorm::Learned;
        config.logit_cap = 2;
        config.window = row.T / 3;
        config.full_attention_every = 2;
        config.document_masks = true;
        config.document_token = 1;
    }
    return config;
}

// Weights large enough that every part of the network shows in the logits, which are of order 1.
std::vector<float> random_weights(const ModelConfig& config) {
    std::vector<float> all;
    for (const TensorSpec& tensor : tensor_table(config)) {
        const bool gain = tensor.role == TensorRole::Gain;
        const float radius = tensor.decays() ? std::sqrt(3.0f / static_cast<float>(tensor.cols)) : 0.2f;
        std::vector<float> values = uniform<float>(tensor.size(), radius, gain ? 1 : 0);
        if (tensor.role == TensorRole::Vocabulary && tensor.layers > 0) {
            std::fill(values.begin() + config.vocab_size * tensor.cols, values.end(), 0.0f);
        }
        all.insert(all.end(), values.begin(), values.end());
    }
    return all;
}

struct Problem {
    explicit Problem(const Row& r)
        : row(r), model(config_of(r)), weights(random_weights(model.config)), tokens(random_ids(r.B * r.T + 1, r.V)) {
        if (r.family == Masked) tokens[r.T / 4] = tokens[r.B * r.T - 6] = model.config.document_token;
        reset();
    }

    void reset() { model.params.write(0, weights.data(), model.params.size()); }
    BatchPlan plan(int recompute, int micro_batches) const {
        return {row.B / micro_batches, row.T, true, recompute, true, micro_batches};
    }
    void accumulate(Runner& runner) const {
        for (int micro = 0; micro < runner.plan().micro_batches; micro++) {
            const int* inputs = &tokens[micro * runner.plan().B * row.T];
            runner.accumulate(inputs, inputs + 1, micro);
        }
    }

    const Row row;
    Model model;
    const std::vector<float> weights;
    std::vector<int> tokens;
};

// The largest difference, as a share of the largest magnitude in `want`. NaN if there is any.
double relative_gap(const float* got, const float* want, int64_t count) {
    double gap = 0, size = 1e-30;
    for (int64_t i = 0; i < count; i++) {
        if (std::isnan(got[i] - want[i])) return NAN;
        gap = std::max<double>(gap, std::abs(got[i] - want[i]));
        size = std::max<double>(size, std::abs(want[i]));
    }
    return gap / size;
}

// Between two right ways to compute a tensor that round at different places.
constexpr double kAgreement = kHalf ? 0.03 * (kRound / 0x1p-8) : 2e-5;

void check_recompute(const Row& row) {
    Problem problem(row);
    const int steps = row.kind == Large ? 4 : 2;  // a GPU replays its later steps from a graph
    std::vector<float> first;
    for (int level = 0; level <= 3; level++) {
        problem.reset();
        Runner runner(problem.model, problem.plan(level, 1));
        std::vector<float> losses;
        for (int step = 1; step <= steps; step++) {
            problem.accumulate(runner);
            UpdateRule rule;
            rule.step = step;
            losses.push_back(runner.update(rule).loss);
        }
        expect(losses.back() < losses.front(), format("the loss falls at level %d", level));
        std::vector<float> results = problem.model.params.read();
        for (const auto& more : {losses, runner.optimizer().m.read()}) {
            results.insert(results.end(), more.begin(), more.end());
        }
        if (level == 0) first = results;
        expect(results == first, format("level %d gives the losses, weights and moments of level 0", level));
    }
}

void check_micro_batches(const Row& row) {
    Problem problem(row);
    Runner whole(problem.model, problem.plan(0, 1)), parts(problem.model, problem.plan(0, 2));
    problem.accumulate(whole);
    problem.accumulate(parts);
    const StepTotals want = whole.totals(), got = parts.totals();
    const float evaluated = whole.mean_loss(&problem.tokens[0], &problem.tokens[1]);
    expect(relative_gap(&got.loss, &want.loss, 1) < kAgreement / 10, format("loss %f is %f", got.loss, want.loss));
    expect(relative_gap(&evaluated, &want.loss, 1) < 1e-6, format("mean_loss %f is %f", evaluated, want.loss));
    expect(relative_gap(&got.grad_norm, &want.grad_norm, 1) < kAgreement / 5, "the gradient norms agree");
    const std::vector<float> all = whole.gradients().read(), summed = parts.gradients().read();
    for (const TensorSpec& tensor : problem.model.tensors) {
        const double gap = relative_gap(summed.data() + tensor.offset, all.data() + tensor.offset, tensor.size());
        expect(gap < kAgreement, format("the gradients of %s agree, not differ by %g", tensor.name, gap));
    }
}

// FP8 rounds each factor by up to an eighth, so its gradients are near those of floatX, and not the same.
constexpr double kFp8Agreement = 0.25;

// The length of the difference of one tensor's gradients, as a share of that of `want`.
double distance(const std::vector<float>& got, const std::vector<float>& want, const TensorSpec& tensor) {
    double gap = 0, size = 1e-60;
    for (int64_t i = tensor.offset; i < tensor.offset + tensor.size(); i++) {
        gap += std::pow(got[i] - want[i], 2), size += std::pow(want[i], 2);
    }
    return std::sqrt(gap / size);
}

void expect_near_in_fp8(const std::vector<float>& got, const std::vector<float>& want, const TensorTable& tensors) {
    for (const TensorSpec& tensor : tensors) {
        const double gap = distance(got, want, tensor);
        expect(gap <= kFp8Agreement, format("%s's gradient is near, not %g away", tensor.name, gap));
    }
    expect(got != want, "FP8 was used");
}

void check_fp8(const Row& row) {
    Problem problem(row);
    const auto gradients = [&](bool fp8, int recompute) {
        BatchPlan plan = problem.plan(recompute, 2);
        plan.fp8 = fp8;
        plan.fp8_scope = row.family == Qwen2 ? Fp8Scope::Wide : Fp8Scope::All;
        plan.dropout = row.family == Qwen2 ? 0.1f : 0;
        Runner runner(problem.model, plan);
        problem.accumulate(runner);
        return runner.gradients().read();
    };
    if (!why_no_fp8().empty()) {
        try {
            gradients(true, 0);
        } catch (const Error& error) {
            return expect(error.what() == "--fp8: " + why_no_fp8(), "the refusal gives the reason");
        }
        return expect(false, "FP8 is refused");
    }
    const std::vector<float> want = gradients(false, 0), got = gradients(true, 0);
    expect_near_in_fp8(got, want, problem.model.tensors);
    for (const int level : {2, 3}) expect(gradients(true, level) == got, format("level %d gives the same bits", level));
}

// Block 0's activations are made a thousand times larger. Where the MLP has a bias, one unit of block 1 also answers to
// the first token alone, with a massive activation.
void give_outliers(Problem& problem) {
    Model& model = problem.model;
    const auto multiply = [&](TensorId id, float factor) {
        const TensorSpec& tensor = model.tensors[id];
        std::vector<float> values(tensor.layer_size());
        model.params.read(tensor.offset, values.data(), tensor.layer_size());
        for (float& value : values) value *= factor;
        model.params.write(tensor.offset, values.data(), tensor.layer_size());
    };
    multiply(FCW, is_gated(model.config.activation) ? 32 : 1024);
    multiply(FCPROJW, 1.0f / 1024);
    if (!model.config.mlp_bias) return;

    constexpr float kMassive = 3000;
    const int C = model.config.channels;
    std::vector<floatX> first(C);
    Runner(model, {1, problem.row.T})
        .visit_matrix_inputs(problem.tokens.data(), nullptr, [&](int l, TensorId id, const void* input) {
            if (l == 1 && id == FCW) device::download(first.data(), input, C * sizeof(floatX));
        });
    float square = 0;
    for (const floatX value : first) square += widen(value) * widen(value);
    std::vector<float> unit(C);
    for (int c = 0; c < C; c++) unit[c] = 4 * kMassive * widen(first[c]) / square;
    const float bias = -3 * kMassive, weight = 1 / kMassive;
    const auto in_block_1 = [&](TensorId id) { return model.tensors[id].offset + model.tensors[id].layer_size(); };
    model.params.write(in_block_1(FCW), unit.data(), C);
    model.params.write(in_block_1(FCB), &bias, 1);
    for (int64_t c = 0; c < C; c++) model.params.write(in_block_1(FCPROJW) + c * model.config.hidden, &weight, 1);
}

void check_fp8_scales(const Row& row) {
    Problem problem(row);
    give_outliers(problem);
    std::vector<Fp8Scales> scales;
    const auto gradients = [&](bool fp8, bool scaled, int recompute) {
        BatchPlan plan = problem.plan(recompute, 1);
        plan.fp8 = fp8;
        Runner runner(problem.model, plan);
        if (scaled)
            runner.set_fp8_scales(scales = measure_fp8_scales(runner, problem.model.config, problem.tokens.data()));
        problem.accumulate(runner);
        return runner.gradients().read();
    };
    const std::vector<float> want = gradients(false, false, 0), got = gradients(true, true, 0);
    expect(scales[0].mlp > 0 && scales[0].mlp < 1.0f / 256, format("block 0 is scaled down, not by %g", scales[0].mlp));
    const std::string left_out = left_out_of_fp8(scales, Fp8Scope::Wide);
    expect(left_out == (problem.model.config.mlp_bias ? "the MLP of layer 1" : ""), "it leaves out " + left_out);
    // The massive unit's own gradients are the small difference of large terms, so block 0's are compared.
    TensorTable compared = problem.model.tensors;
    for (TensorSpec& tensor : compared) tensor.layers = tensor.id == FCW || tensor.id == FCPROJW;
    expect_near_in_fp8(got, want, compared);
    expect(distance(gradients(true, false, 0), want, compared[FCPROJW]) > kFp8Agreement, "unscaled, they are far");
    expect(gradients(true, true, 2) == got, "the activation is scaled alike when it is computed again");
}

// The problem's model with a random adapter.
struct Adapted : Model {
    explicit Adapted(const Problem& problem) : Model(problem.model.config, {8, 12}) {
        params.write(0, problem.weights.data(), params.size());
        adapter.write(0, uniform<float>(adapter.size(), 0.08f).data(), adapter.size());
    }
};

// Block 0 has a scale, and block 1 keeps its QKV and attention's projection in floatX.
void check_fp8_lora(const Row& row) {
    Problem problem(row);
    Adapted adapted(problem);
    std::vector<float> evaluated;
    const auto gradients = [&](bool fp8, int recompute) {
        BatchPlan plan = problem.plan(recompute, 2);
        plan.lora = adapted.lora, plan.fp8 = fp8, plan.fp8_scope = Fp8Scope::All;
        Runner runner(adapted, plan);
        runner.set_fp8_scales({{true, true, 4}, {false, false, 1}});
        for (int step = 0; step < (row.kind == Large ? 2 : 1); step++) problem.accumulate(runner);
        if (recompute == 0) evaluated.push_back(runner.mean_loss(&problem.tokens[0], &problem.tokens[1]));
        return runner.gradients().read();
    };
    const std::vector<float> want = gradients(false, 0), got = gradients(true, 0);
    expect_near_in_fp8(got, want, adapted.trained_tensors);
    expect(evaluated[0] == evaluated[1], "evaluation is not in FP8");
    expect(gradients(true, 3) == got, "merging and rounding again in the backward pass gives the same bits");
}

// A sampled softmax is the full softmax of a model that has only the sampled tokens.
void check_sampled_softmax(const Row& row) {
    constexpr uint32_t kSeed = 7;
    constexpr float kShare = 0.3f;
    Problem problem(row);
    for (int& token : problem.tokens) token = token % 50 * (row.V / 50);
    problem.tokens[0] = problem.tokens[1];  // so that every input is a target too
    const int* tokens = problem.tokens.data();
    const int64_t N = int64_t{row.B} * row.T;
    SampledVocabulary sample;
    sample.draw(tokens + 1, N, row.V, kShare, kSeed);
    const auto count = static_cast<int>(sample.ids.size());
    expect(count >= kShare * static_cast<float>(row.V) && count < row.V / 2,
           format("%d tokens are about the share", count));

    ModelConfig config = problem.model.config;
    config.vocab_size = config.padded_vocab_size = count;
    Model small(config);
    // Calls visit(index in the whole model, index in the small one) for each parameter of the small one.
    const auto pair_up = [&](auto visit) {
        for (const TensorSpec& own : small.tensors) {
            for (int64_t i = 0; i < own.size(); i++) {
                const int64_t from =
                    own.role == TensorRole::Vocabulary ? sample.ids[i / own.cols] * own.cols + i % own.cols : i;
                visit(problem.model.tensors[own.id].offset + from, own.offset + i);
            }
        }
    };
    std::vector<float> weights(small.params.size()), want(problem.weights.size());
    pair_up([&](int64_t whole, int64_t own) { weights[own] = problem.weights[whole]; });
    small.params.write(0, weights.data(), small.params.size());
    sample.targets.insert(sample.targets.begin(), sample.targets[0]);

    BatchPlan plan{row.B, row.T, true, 0, true, 2};
    Runner full(small, plan);
    plan.sampled_softmax = true;
    Runner sampled(problem.model, plan);
    sampled.accumulate(tokens, tokens + 1, 0);  // leaves a gradient in every row, which the next step must clear
    for (int micro = 0; micro < 2; micro++) {
        sampled.accumulate(tokens, tokens + 1, micro, kSeed, {kShare});
        full.accumulate(sample.targets.data(), sample.targets.data() + 1, micro);
    }
    const std::vector<float> got = sampled.gradients().read(), of_small = full.gradients().read();
    pair_up([&](int64_t whole, int64_t own) { want[whole] = of_small[own]; });
    expect(std::abs(sampled.totals().loss - full.totals().loss) < 1e-5, "the losses agree");
    for (const TensorSpec& tensor : problem.model.tensors) {
        const double gap = relative_gap(got.data() + tensor.offset, want.data() + tensor.offset, tensor.size());
        expect(gap < 1e-4, format("the gradients of %s agree, not differ by %g", tensor.name, gap));
    }
}

// For one step, a short window makes the model one that has that window in three layers of four.
void check_short_window(const Row& row) {
    Problem problem(row);
    ModelConfig config = problem.model.config;
    config.window = 3, config.full_attention_every = 4;
    Model windowed(config);
    windowed.params.write(0, problem.weights.data(), windowed.params.size());
    Runner approximate(problem.model, problem.plan(0, 1)), exact(windowed, problem.plan(0, 1));
    problem.accumulate(exact);
    approximate.accumulate(&problem.tokens[0], &problem.tokens[1], 0, 0, {1, config.window});
    expect(approximate.gradients().read() == exact.gradients().read(), "the gradients are the same bits");
    problem.accumulate(approximate);
    expect(approximate.totals().loss != exact.totals().loss, "the next step has no window");
}

// With W + scale * B A as the weights of an ordinary model, dA = scale * B^T dW and dB = scale * dW A^T.
void check_lora(const Row& row) {
    Problem problem(row);
    Adapted adapted(problem);
    const std::vector<float> frozen = adapted.params.read();
    const auto gradients = [&](int recompute) {
        BatchPlan plan = problem.plan(recompute, 2);
        plan.lora = adapted.lora;
        Runner runner(adapted, plan);
        for (int step = 0; step < (row.kind == Large ? 2 : 1); step++) problem.accumulate(runner);
        runner.with_adapter_merged([&] { load_weights(problem.model, weights_of(adapted)); });
        return runner.gradients().read();
    };
    const std::vector<float> got = gradients(0);
    expect(gradients(3) == got, "merging again in the backward pass gives the same bits");
    expect(adapted.params.read() == frozen, "the frozen weights are back");

    Runner whole(problem.model, problem.plan(0, 2));
    problem.accumulate(whole);
    const std::vector<float> dweights = whole.gradients().read();
    Adapter gradient = adapter_of(adapted);
    const std::vector<LowRankUpdate> updates = updates_of(gradient);
    gradient.values = got;
    const std::vector<LowRankUpdate> ours = updates_of(gradient);
    for (size_t i = 0; i < updates.size(); i++) {
        const LowRankUpdate& u = updates[i];
        const TensorSpec& tensor = adapted.tensors[u.id];
        const float* dw = &dweights[tensor.offset + u.layer * tensor.layer_size() + u.first_row * tensor.cols];
        std::vector<float> da(u.a.size()), db(u.b.size());
        for (int64_t at = 0; at < u.rows * tensor.cols; at++) {
            for (int64_t k = 0; k < u.rank; k++) {
                const int64_t in_a = k * tensor.cols + at % tensor.cols, in_b = at / tensor.cols * u.rank + k;
                da[in_a] += u.scale * dw[at] * u.b[in_b], db[in_b] += u.scale * dw[at] * u.a[in_a];
            }
        }
        for (const auto& [own, want] : {std::pair{&ours[i].a, &da}, std::pair{&ours[i].b, &db}}) {
            const double gap = relative_gap(own->data(), want->data(), static_cast<int64_t>(want->size()));
            expect(gap < kAgreement, format("an adapter of %s has its gradient, not one %g away", tensor.name, gap));
        }
    }
}

// It is ordinary LoRA on the values that the packed matrices stand for. The MLP's way down has no adapter.
void check_quantised_lora(const Row& row) {
    Problem problem(row);
    for (const WeightFormat held_as : {WeightFormat::Int8, WeightFormat::Int4}) {
        LoraConfig lora{8, 12, parse_lora_targets("", "attention,up")};
        Model plain(problem.model.config, lora);
        lora.frozen_format = held_as;
        Model quantised(problem.model.config, lora);
        load_weights(quantised, weights_of(problem.model));
        load_weights(plain, weights_of(problem.model));
        for (const TensorSpec& tensor : plain.tensors) {
            for (int l = 0; tensor.is_block_matrix() && l < tensor.layers; l++) {
                floatX* const matrix = slice<floatX>(plain.params, tensor, l);
                unpack_matrix(matrix, *pack_matrix(matrix, static_cast<int>(tensor.rows), static_cast<int>(tensor.cols),
                                                   held_as));
            }
        }
        const double gap =
            relative_gap(plain.params.read().data(), problem.model.params.read().data(), plain.params.size());
        expect(gap > 0 && gap < (held_as == WeightFormat::Int8 ? 0.01 : 0.1),
               format("the weights are near, not %g away", gap));

        const std::vector<float> adapter = uniform<float>(plain.adapter.size(), 0.08f);
        const auto results = [&](Model& model) {
            model.adapter.write(0, adapter.data(), model.adapter.size());
            BatchPlan plan = problem.plan(1, 2);
            plan.lora = model.lora;
            Runner runner(model, plan);
            for (int step = 0; step < (row.kind == Large ? 2 : 1); step++) problem.accumulate(runner);
            std::vector<float> logits;
            runner.with_adapter_merged([&] {
                Decoder decoder(model, {1, row.T});
                std::vector<Sequence> sequences = {decoder.prefill(0, {&problem.tokens[0], &problem.tokens[3]}, {0})};
                for (int t = 2; t < 5; t++) {  // a GPU replays its later steps from a graph
                    sequences[0].token = problem.tokens[t];
                    decoder.extend(sequences, 1);
                }
                logits = decoder.logits(0);
            });
            return std::pair{runner.gradients().read(), logits};
        };
        const auto [want, want_logits] = results(plain);
        const auto [got, logits] = results(quantised);
        expect(got == want, "the gradients are the same bits");
        expect(relative_gap(logits.data(), want_logits.data(), row.V) < kAgreement, "decoding has the adapter");
    }
}

// Each sequence is cut into two examples, whose first targets do not count. Packed, they must give what they give when
// each has a sequence of its own. As preference pairs, with the model as its own reference, each has the loss log 2,
// and its replies the weights beta / 2 and -beta / 2.
void check_packing(const Row& row) {
    constexpr float kBeta = 0.5f;
    Problem problem(row);
    const int64_t T = row.T, N = row.B * T;
    std::vector<int> inputs(problem.tokens), targets(N), positions(N);
    if (row.family == Masked) std::replace(inputs.begin(), inputs.end(), problem.model.config.document_token, 0);
    std::vector<int> alone_inputs(2 * N), alone_targets(2 * N, -1), places(N);  // all first examples, then the second
    for (int64_t n = 0; n < N; n++) {
        const int64_t t = n % T, cut = T / 2 + n / T % 2;
        positions[n] = static_cast<int>(t < cut ? t : t - cut);
        targets[n] = positions[n] < T / 4 ? -1 : inputs[n + 1];
        places[n] = static_cast<int>((t < cut ? 0 : N) + n - t + positions[n]);
        alone_inputs[places[n]] = inputs[n], alone_targets[places[n]] = targets[n];
    }
    BatchPlan plan = problem.plan(0, 1);
    Runner alone(problem.model, plan);
    std::vector<float> alone_losses, alone_gradients[2];
    for (const int64_t half : {0, 1}) {
        for (const float loss : alone.token_losses(&alone_inputs[half * N], &alone_targets[half * N]))
            alone_losses.push_back(loss);
        alone.accumulate(&alone_inputs[half * N], &alone_targets[half * N], 0);
        alone_gradients[half] = alone.gradients().read();
    }
    plan.packed = true;
    for (const bool dpo : {false, true}) {
        plan.dpo_beta = dpo ? kBeta : 0;
        Runner packed(problem.model, plan);
        for (int step = 0; step < (row.kind == Large ? 2 : 1); step++)
            packed.accumulate(inputs.data(), targets.data(), 0, 0, {}, positions.data());
        const std::vector<float> got = packed.gradients().read();
        std::vector<float> want(got.size());
        for (size_t i = 0; i < want.size(); i++) {
            const float first = alone_gradients[0][i], second = alone_gradients[1][i];
            want[i] = dpo ? kBeta / 2 * (first - second) : first + second;
        }
        for (const TensorSpec& tensor : problem.model.tensors) {
            const double gap = relative_gap(got.data() + tensor.offset, want.data() + tensor.offset, tensor.size());
            expect(gap < kAgreement, format("the gradients of %s agree, not differ by %g", tensor.name, gap));
        }
        if (dpo) return expect(std::abs(packed.totals().loss * row.T - std::log(2)) < 1e-5, "a pair's loss is log 2");
        std::vector<float> own(N);
        for (int64_t n = 0; n < N; n++) own[n] = alone_losses[places[n]];
        const double gap =
            relative_gap(packed.token_losses(inputs.data(), targets.data(), positions.data()).data(), own.data(), N);
        expect(gap < kAgreement / 5, format("each token has its own loss, not one %g away", gap));
    }
}

// Decodes to the end of the window from prompts of unequal length, then runs what was drawn through the full model.
void check_decoding(const Row& row) {
    constexpr int kSteps = 4;
    Problem problem(row);
    const int64_t B = row.B, T = row.T, V = row.V;
    Decoder decoder(problem.model, {row.B, row.T});
    std::vector<int> text = problem.tokens;
    const auto prompt_length = [&](int64_t b) { return b == 1 ? 1 : std::max<int64_t>(1, T - kSteps - b); };
    const auto prefill = [&] {
        std::vector<Sequence> sequences;
        for (int b = 0; b < B; b++) {
            const std::vector<int> prompt(&text[b * T], &text[b * T + prompt_length(b)]);
            sequences.push_back(decoder.prefill(row.B - 1 - b, prompt, {1, 0, 1, 1337u + b}));
        }
        return sequences;
    };
    std::vector<Sequence> sequences = prefill();
    std::vector<int> drawn(B * kSteps);
    std::vector<std::vector<float>> cached(B * kSteps);
    for (int step = 0; step < kSteps; step++) {
        const std::vector<int> next = decoder.extend(sequences, 1);
        for (int b = 0; b < B; b++) {
            text[b * T + prompt_length(b) + step] = drawn[b * kSteps + step] = next[b];
            cached[b * kSteps + step] = decoder.logits(b);
        }
    }
    sequences = prefill();
    expect(decoder.extend(sequences, kSteps) == drawn, "several steps at once draw what single steps do");

    const std::vector<float> full = Runner(problem.model, {row.B, row.T}).logits(text.data());
    for (int64_t i = 0; i < B * kSteps; i++) {
        const int b = i / kSteps, position = prompt_length(b) - 1 + i % kSteps;
        const double gap = relative_gap(cached[i].data(), &full[(b * T + position) * V], V);
        expect(gap < kAgreement, format("sequence %d's logits at %d agree, not differ by %g", b, position, gap));
    }
}

// As a server does it: prompts go into scattered pages a few tokens at a time, beside the sequences that are decoding.
void check_paged_decoding(const Row& row) {
    constexpr int kSteps = 2;
    Problem problem(row);
    const int B = row.B, T = row.T, V = row.V, prompt_end = T / 2;
    DecoderPlan plan{B + 1, T, 0, B + T / 3, true};
    plan.pages = B * plan.pages_per_slot();
    Decoder decoder(problem.model, plan);
    std::vector<int> text = problem.tokens;
    std::vector<Sequence> sequences;
    std::map<int, std::vector<float>> logits;  // by index into `text`
    for (int b = 0; b < B; b++) {
        std::vector<int> pages(plan.pages_per_slot());
        for (int i = 0; i < plan.pages_per_slot(); i++) pages[i] = plan.pages - 1 - b - i * B;
        decoder.set_pages(b, pages);
        for (int begin = 0, end = 0; begin < prompt_end; begin = end) {
            end = std::min(begin + decoder.prompt_room(B), prompt_end);
            if (end == prompt_end) sequences.push_back({b, end, text[b * T + end], {1, 0, 1, 1337u + b}});
            decoder.launch(sequences, kSteps, {{b, &text[b * T], begin, end}});
            const std::vector<int> drawn = decoder.collect(sequences);
            for (int i = 0; i < static_cast<int>(sequences.size()); i++) {
                const int newest = sequences[i].slot * T + sequences[i].position;
                std::copy_n(&drawn[i * kSteps], kSteps, &text[newest + 1 - kSteps]);
                logits[newest - 1] = decoder.logits(i);
            }
        }
    }
    const std::vector<float> full = Runner(problem.model, {B, T}).logits(text.data());
    expect(logits.size() > static_cast<size_t>(B), "a sequence was extended beside another's prompt");
    for (const auto& [at, got] : logits) {
        const double gap = relative_gap(got.data(), &full[int64_t{at} * V], V);
        expect(gap < kAgreement, format("sequence %d's logits at %d agree, not differ by %g", at / T, at % T, gap));
    }
}

// clang-format off
const std::initializer_list<Row> kModels = {
    {Small, Gpt2, 2, 9, 2, 2, 32, 66},
    {Small, Llama, 2, 9, 3, 1, 32, 259},
    {Small, Qwen2, 2, 7, 4, 2, 6, 66},
    {Small, Alibi, 2, 7, 3, 3, 11, 66},
    {Small, Speedrun, 2, 9, 2, 1, 32, 66},
    {Large, Speedrun, 8, 400, 4, 2, 64, 4225},
    {Small, Masked, 2, 13, 2, 1, 16, 5},
    {Small, SmolLm3, 2, 7, 2, 1, 16, 66},
    {Large, Modern, 16, 512, 4, 4, 128, 4225},
    {Large, Masked, 4, 400, 4, 2, 64, 40},
    {Large, Gpt2, 4, 256, 4, 4, 64, 4225},
    {Large, Llama, 4, 200, 3, 1, 128, 1000},
};
const bool recompute = add_rows("ModelRecompute", check_recompute, kModels);
const bool micro_batches = add_rows("ModelMicroBatches", check_micro_batches, kModels);
const bool decoding = add_rows("ModelDecoding", check_decoding, kModels);
const std::initializer_list<Row> kTunedModels = {
    {Small, Gpt2, 2, 9, 2, 2, 8, 66},
    {Small, Speedrun, 2, 12, 2, 1, 8, 66},
    {Small, Masked, 2, 9, 2, 1, 8, 20},
    {Large, Gpt2, 4, 256, 4, 4, 64, 4225},
    {Large, Llama, 8, 512, 4, 1, 128, 1000},
    {Large, Masked, 4, 400, 4, 2, 64, 40},
};
const bool lora = add_rows("ModelLora", check_lora, kTunedModels);
const bool quantised_lora = add_rows("ModelQuantisedLora", check_quantised_lora, Quantised, {
    {Small, Llama, 2, 16, 2, 1, 16, 66},
    {Large, Gpt2, 4, 256, 4, 4, 64, 4225},
    {Large, Llama, 8, 512, 4, 1, 128, 1000},
});
const bool packing = add_rows("ModelPacking", check_packing, kTunedModels);
const bool fp8 = add_rows("ModelFp8", check_fp8, {
    {Small, Gpt2, 2, 16, 2, 2, 32, 66},
    {Small, Qwen2, 2, 16, 2, 1, 32, 66},
    {Small, Speedrun, 2, 16, 1, 1, 64, 300},
    {Large, Speedrun, 64, 512, 4, 4, 128, 4225},
    {Large, Modern, 64, 512, 4, 4, 128, 4225},
    {Large, Gpt2, 64, 512, 4, 4, 64, 4225},
    {Large, Llama, 8, 256, 9, 3, 64, 1000},
});
const bool fp8_scales = add_rows("ModelFp8Scales", check_fp8_scales, Fp8, {
    {Small, Gpt2, 1, 16, 1, 1, 32, 66},
    {Small, Llama, 1, 16, 1, 1, 32, 66},
    {Large, Llama, 8, 256, 9, 3, 64, 1000},
});
const bool fp8_lora = add_rows("ModelFp8Lora", check_fp8_lora, Fp8, {
    {Small, Llama, 2, 16, 2, 1, 16, 66},
    {Large, Gpt2, 8, 512, 4, 4, 64, 4225},
    {Large, Llama, 8, 256, 9, 3, 64, 1000},
});
const bool sampled = add_rows("ModelSampledSoftmax", check_sampled_softmax, {
    {Small, Modern, 2, 9, 1, 1, 16, 700},
    {Small, Gpt2, 2, 9, 1, 1, 16, 700},
    {Large, Modern, 16, 256, 2, 2, 64, 50257},
});
const bool short_window = add_rows("ModelShortWindow", check_short_window, {{Small, Modern, 1, 9, 1, 1, 16, 66}});
// One sequence, and more than a fused decoder is likely to take.
const bool decoding_batches = add_rows("ModelDecoding", check_decoding, {
    {Small, Gpt2, 1, 20, 2, 2, 64, 321},
    {Small, Qwen2, 1, 20, 2, 1, 64, 321},
    {Small, Alibi, 1, 20, 4, 2, 32, 66},
    {Small, Speedrun, 9, 6, 2, 1, 12, 66},
    {Large, Speedrun, 40, 64, 4, 2, 128, 1000},
    {Small, Masked, 9, 9, 2, 1, 8, 4},
    {Large, Masked, 40, 64, 4, 2, 64, 20},
    {Large, Modern, 1, 700, 6, 6, 128, 4225},
    {Large, Gpt2, 1, 300, 12, 12, 64, 4225},
    {Large, Llama, 40, 64, 9, 3, 64, 1000},
});
const bool paged_decoding = add_rows("ModelPagedDecoding", check_paged_decoding, {
    {Small, Speedrun, 3, 56, 2, 1, 16, 66},
    {Small, Masked, 2, 60, 2, 1, 8, 9},
    {Large, Alibi, 3, 200, 4, 2, 32, 66},
    {Large, Gpt2, 10, 400, 4, 4, 64, 4225},
    {Large, Llama, 20, 600, 8, 2, 64, 1000},
    {Large, Speedrun, 10, 400, 4, 2, 128, 1000},
    {Large, Masked, 10, 400, 4, 2, 64, 40},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
