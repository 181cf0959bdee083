// The model and its training loop, top to bottom: tensors, activations, forward, backward, update, decoding, loop.
// It calls the ops of llmc/ops.h, and the linker picks the back end, so this one file serves the CPU and the GPU.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/gpt2.h"
#include "llmc/infer/multiple_choice.h"
#include "llmc/model/fp8_network.h"
#include "llmc/model/gradient_exchange.h"
#include "llmc/model/position_tables.h"
#include "llmc/model/update_plan.h"
#include "llmc/ops/decode.h"
#include "llmc/ops/dropout.h"
#include "llmc/ops/memory.h"
#include "llmc/ops/muon.h"
#include "llmc/ops/profile.h"
#include "llmc/store/checkpoint_writer.h"
#include "llmc/train/ranks.h"
#include "llmc/train/report.h"
#include "llmc/train/stop_request.h"

namespace llmc {

// ---------------------------------------------------------------------------------------------------------------------
// The tensors

TensorTable tensor_table(const ModelConfig& config) {
    using Role = TensorRole;
    const int64_t L = config.num_layers, C = config.channels, H = config.hidden, Vp = config.padded_vocab_size;
    const int64_t maxT = config.max_seq_len, QKV = config.heads().qkv_width(), ATT = config.heads().out_width();
    const int64_t FC = config.activation == Activation::SwiGlu ? 2 * H : H;
    const bool wpe = config.positions == Positions::Learned, norm_bias = config.norm.kind == NormKind::Layer;
    // clang-format off
    TensorTable table = {{
        {"wte",      Role::Vocabulary,     1,                       Vp,   C,   "wte.weight",              "model.embed_tokens.weight"},
        {"wpe",      Role::Positions,      wpe,                     maxT, C,   "wpe.weight",              ""},
        {"ln1w",     Role::Gain,           L,                       C,    1,   "h.{}.ln_1.weight",        "model.layers.{}.input_layernorm.weight"},
        {"ln1b",     Role::Bias,           L * norm_bias,           C,    1,   "h.{}.ln_1.bias",          ""},
        {"qkvw",     Role::Matrix,         L,                       QKV,  C,   "h.{}.attn.c_attn.weight", "model.layers.{}.self_attn.q_proj.weight+"
                                                                                                          "model.layers.{}.self_attn.k_proj.weight+"
                                                                                                          "model.layers.{}.self_attn.v_proj.weight"},
        {"qkvb",     Role::Bias,           L * config.qkv_bias,     QKV,  1,   "h.{}.attn.c_attn.bias",   "model.layers.{}.self_attn.q_proj.bias+"
                                                                                                          "model.layers.{}.self_attn.k_proj.bias+"
                                                                                                          "model.layers.{}.self_attn.v_proj.bias"},
        {"attprojw", Role::ResidualMatrix, L,                       C,    ATT, "h.{}.attn.c_proj.weight", "model.layers.{}.self_attn.o_proj.weight"},
        {"attprojb", Role::Bias,           L * config.attproj_bias, C,    1,   "h.{}.attn.c_proj.bias",   "model.layers.{}.self_attn.o_proj.bias"},
        {"ln2w",     Role::Gain,           L,                       C,    1,   "h.{}.ln_2.weight",        "model.layers.{}.post_attention_layernorm.weight"},
        {"ln2b",     Role::Bias,           L * norm_bias,           C,    1,   "h.{}.ln_2.bias",          ""},
        {"fcw",      Role::Matrix,         L,                       FC,   C,   "h.{}.mlp.c_fc.weight",    "model.layers.{}.mlp.gate_proj.weight+"
                                                                                                          "model.layers.{}.mlp.up_proj.weight"},
        {"fcb",      Role::Bias,           L * config.mlp_bias,     FC,   1,   "h.{}.mlp.c_fc.bias",      "model.layers.{}.mlp.gate_proj.bias+"
                                                                                                          "model.layers.{}.mlp.up_proj.bias"},
        {"fcprojw",  Role::ResidualMatrix, L,                       C,    H,   "h.{}.mlp.c_proj.weight",  "model.layers.{}.mlp.down_proj.weight"},
        {"fcprojb",  Role::Bias,           L * config.mlp_bias,     C,    1,   "h.{}.mlp.c_proj.bias",    "model.layers.{}.mlp.down_proj.bias"},
        {"lnfw",     Role::Gain,           1,                       C,    1,   "ln_f.weight",             "model.norm.weight"},
        {"lnfb",     Role::Bias,           norm_bias,               C,    1,   "ln_f.bias",               ""},
        {"headw",    Role::Vocabulary,     !config.tied_head,       Vp,   C,   "lm_head.weight",          "lm_head.weight"},
    }};
    // clang-format on
    for (int id = 1; id < NUM_TENSORS; id++) table[id].offset = table[id - 1].offset + table[id - 1].size();
    return table;
}

namespace {

// One layer of a tensor within a flat vector; null where the model has no such tensor or layer.
template <class T>
T* slice(const DeviceVector& flat, const TensorSpec& tensor, int layer = 0) {
    return layer >= 0 && layer < tensor.layers ? flat.as<T>() + tensor.offset + layer * tensor.layer_size() : nullptr;
}

TensorId head_tensor(const ModelConfig& config) { return config.tied_head ? WTE : HEADW; }

}  // namespace

Model::Model(const ModelConfig& shape)
    : config(shape), tensors(tensor_table(shape)), params(dtype_of<floatX>, parameter_count(tensors)) {
    const auto weights = [&](TensorId id, int l = 0) { return slice<const floatX>(params, tensors[id], l); };
    const auto norm = [&](TensorId w, TensorId b, int l) {
        return NormWeights{config.norm, weights(w, l), weights(b, l)};
    };
    const auto linear = [&](TensorId w, const floatX* bias, int l) {
        return Linear{weights(w, l), bias, static_cast<int>(tensors[w].rows), static_cast<int>(tensors[w].cols), {}};
    };
    network_ = std::make_unique<NetworkWeights>();
    NetworkWeights& net = *network_;
    net.C = config.channels;
    net.V = config.vocab_size;
    net.heads = config.heads();
    net.activation = config.activation;
    net.wte = weights(WTE);
    net.wpe = weights(WPE);
    for (int l = 0; l < config.num_layers; l++) {
        net.blocks.push_back({norm(LN1W, LN1B, l), linear(QKVW, weights(QKVB, l), l),
                              linear(ATTPROJW, weights(ATTPROJB, l), l), norm(LN2W, LN2B, l),
                              linear(FCW, weights(FCB, l), l), linear(FCPROJW, weights(FCPROJB, l), l)});
    }
    net.lnf = norm(LNFW, LNFB, 0);
    net.head = linear(head_tensor(config), nullptr, 0);

    if (config.positions == Positions::Learned) return;
    const bool rope = config.positions == Positions::Rope;
    const std::vector<float> table = rope ? rope_table(config) : alibi_slopes(config.num_heads);
    position_table_ = DeviceVector(DType::FP32, table.size());
    position_table_.write(0, table.data(), table.size());
    (rope ? net.rope_table : net.heads.alibi) = position_table_.as<float>();
}

Model::~Model() = default;

void Model::pack(WeightFormat format) {
    const auto pack_one = [&](Linear& linear) {
        linear.packed = pack_matrix(linear.weight, linear.OC, linear.C, format);
        if (linear.packed && linear.weight != network_->wte) {
            device::discard(linear.weight, sizeof(floatX) * linear.OC * linear.C);
        }
    };
    for (BlockWeights& block : network_->blocks) {
        for (Linear* linear : {&block.qkv, &block.attproj, &block.fc, &block.fcproj}) pack_one(*linear);
    }
    pack_one(network_->head);
}

// ---------------------------------------------------------------------------------------------------------------------
// The activations, for N = B * T rows

namespace {

struct BlockActs {
    floatX* input;  // (N,C) the residual stream as it enters
    floatX* ln1;    // (N,C)
    NormStats ln1_stats;
    floatX* qkv;       // (N,qkv_width)
    floatX* atty;      // (N,NH,HS)
    float* lse;        // (B,NH,T)
    floatX* residual;  // (N,C) the stream after attention
    floatX* ln2;       // (N,C)
    NormStats ln2_stats;
    floatX* fch;  // (N,FC) before the activation; the backward pass turns it into its own gradient
    floatX* act;  // (N,H)
};

struct Activations {
    std::vector<BlockActs> blocks;  // L + 1: the last holds only the final norm, as its input and ln1
    floatX* branch;                 // (N,C) a branch's output before it joins the stream, or a norm output's gradient

    floatX* lnf() const { return blocks.back().ln1; }
};

constexpr int kKeepNothing = 4;  // the recompute level of inference

// What a recompute level does not keep is one buffer that all layers share.
Activations lay_out_activations(Arena& arena, const ModelConfig& config, int64_t N, int recompute) {
    const int64_t C = config.channels, FC = tensor_table(config)[FCW].rows;
    const Heads heads = config.heads();
    const auto rows = [&](int64_t width) { return arena.take<floatX>(N * width); };
    const auto stats = [&] { return NormStats{arena.take<float>(N), arena.take<float>(N)}; };
    Activations acts{{}, rows(C)};
    BlockActs a{};
    for (int l = 0; l <= config.num_layers; l++) {
        const auto own_below = [&](int level) { return l == 0 || recompute < level; };
        if (own_below(kKeepNothing)) a.input = rows(C), a.ln1_stats = stats();
        if (own_below(2)) a.ln1 = rows(C);
        if (l < config.num_layers) {
            if (own_below(1)) a.act = rows(config.hidden);
            if (own_below(2)) a.ln2 = rows(C);
            if (own_below(3)) {
                a.qkv = rows(heads.qkv_width());
                a.atty = rows(heads.out_width());
                a.lse = arena.take<float>(N * heads.NH);
                a.residual = rows(C);
                a.ln2_stats = stats();
                a.fch = rows(FC);
            }
        }
        acts.blocks.push_back(a);
    }
    return acts;
}

// ---------------------------------------------------------------------------------------------------------------------
// Forward

// The tokens of one pass. A prompt also fills a slot of the caches; a decoding step reads them, with one token a row.
struct Pass {
    const int* tokens;
    int B, T;
    const KvCache* caches = nullptr;  // one per layer
    int prompt_slot = 0;
    const DecodeRows* decoding = nullptr;
    float dropout_rate = 0;
    const uint32_t* dropout_seed = nullptr;
    Saved saved = Saved::Input;

    int64_t N() const { return int64_t{B} * T; }
    const int* positions() const { return decoding ? decoding->positions : nullptr; }
    // Site 0 is the embeddings; block l has 2l + 1 after attention and 2l + 2 after the MLP.
    DropoutMask mask(int site) const { return {dropout_rate, dropout_seed, site}; }
    void drop(floatX* values, int site, int C) const {
        if (dropout_rate > 0) dropout(values, nullptr, values, mask(site), N(), C);
    }
};

// The residual stream where a branch has joined it, and its norm.
struct Junction {
    floatX *stream, *normed;
    NormStats stats;
    const NormWeights& norm;
};

// to.stream = before + the projection of `inp`.
void join_stream(const Junction& to, const floatX* before, const floatX* inp, const Linear& projection,
                 const Activations& acts, const Pass& pass, int site) {
    const int64_t N = pass.N();
    if (pass.dropout_rate == 0 && matmul_residual_forward(to.stream, inp, before, projection, N)) {
        return layernorm_forward(to.normed, to.stats, to.stream, to.norm, N, projection.OC);
    }
    matmul_forward(acts.branch, inp, projection, N);
    pass.drop(acts.branch, site, projection.OC);
    fused_residual_forward(to.stream, to.normed, to.stats, acts.branch, before, to.norm, N, projection.OC);
}

// From a block's first norm to its MLP's activation: all that its backward pass reads.
void block_forward(const NetworkWeights& net, const Activations& acts, const Pass& pass, int l) {
    const BlockWeights& w = net.blocks[l];
    const BlockActs& a = acts.blocks[l];
    const int64_t N = pass.N();
    matmul_forward(a.qkv, a.ln1, w.qkv, N);
    if (net.rope_table) rope_forward(a.qkv, net.rope_table, pass.positions(), net.heads, pass.B, pass.T);
    if (pass.decoding) {
        attention_decode(a.atty, a.qkv, pass.caches[l], *pass.decoding, net.heads);
    } else {
        if (pass.caches) cache_prompt(pass.caches[l], pass.prompt_slot, a.qkv, net.heads, pass.T);
        attention_forward(a.atty, a.lse, a.qkv, net.heads, pass.B, pass.T);
    }
    join_stream({a.residual, a.ln2, a.ln2_stats, w.ln2}, a.input, a.atty, w.attproj, acts, pass, 2 * l + 1);
    matmul_activation_forward(a.act, a.fch, a.ln2, w.fc, net.activation, N, pass.saved);
}

// From the tokens to the final norm.
void forward(const NetworkWeights& net, const Activations& acts, const Pass& pass) {
    const int L = static_cast<int>(net.blocks.size());
    const int64_t N = pass.N();
    const BlockActs& first = acts.blocks[0];
    encoder_forward(first.input, pass.tokens, pass.positions(), net.wte, net.wpe, pass.B, pass.T, net.C);
    pass.drop(first.input, 0, net.C);
    layernorm_forward(first.ln1, first.ln1_stats, first.input, net.blocks[0].ln1, N, net.C);
    for (int l = 0; l < L; l++) {
        const BlockActs &a = acts.blocks[l], &next = acts.blocks[l + 1];
        block_forward(net, acts, pass, l);
        join_stream({next.input, next.ln1, next.ln1_stats, l + 1 < L ? net.blocks[l + 1].ln1 : net.lnf}, a.residual,
                    a.act, net.blocks[l].fcproj, acts, pass, 2 * l + 2);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Batches: the loss, the backward pass and the update

// Logits are by far the largest activation, so the head takes the rows in equal chunks of at most this many values:
// 22,016 rows of GPT-2's vocabulary, which still keeps an H100's matrix products at full speed.
constexpr int64_t kMaxChunkLogits = int64_t{22016} * 50304;

struct BatchBuffers {
    Activations acts;
    int *inputs, *targets;  // (N)
    float* losses;          // (N)
    StepTotals* totals;
    float* share_norms;  // (ranks) of the gradient, under ZeRO-1
    UpdateState* update;
    uint32_t* dropout_seed;
    int64_t chunk_rows;
    floatX* logits;                    // (chunk_rows,Vp)
    floatX *dresidual, *datty, *dqkv;  // in the logits' memory, which is free by then; Muon uses it last
    Fp8Network fp8;

    void lay_out(Arena& arena, const ModelConfig& config, const BatchPlan& plan) {
        const int64_t N = int64_t{plan.B} * plan.T, Vp = config.padded_vocab_size;
        acts = lay_out_activations(arena, config, N, plan.training ? plan.recompute : kKeepNothing);
        inputs = arena.take<int>(N);
        targets = arena.take<int>(N);
        losses = arena.take<float>(N);
        totals = arena.take<StepTotals>(1);
        share_norms = arena.take<float>(plan.ranks.count);
        update = arena.take<UpdateState>(1);
        dropout_seed = arena.take<uint32_t>(1);
        if (plan.fp8) fp8.lay_out(arena, config, N);
        chunk_rows = std::min(N, round_up(ceil_div(N, ceil_div(N * Vp, kMaxChunkLogits)), 128));
        const int64_t datty_at = round_up(N * config.channels, 128);
        const int64_t dqkv_at = datty_at + round_up(N * config.heads().out_width(), 128);
        const int64_t gradients = plan.training ? dqkv_at + N * config.heads().qkv_width() : 0;
        const int64_t muon = plan.training ? muon_spare(plan_update(config, plan).muon) : 0;
        dresidual = logits = arena.take<floatX>(std::max({chunk_rows * Vp, gradients, muon}));
        datty = logits && plan.training ? logits + datty_at : nullptr;
        dqkv = logits && plan.training ? logits + dqkv_at : nullptr;
    }
};

bool has_master_weights(const BatchPlan& plan) {
    return plan.training && plan.master_weights && dtype_of<floatX> != DType::FP32;
}

size_t weight_bytes(const ModelConfig& config) { return parameter_count(tensor_table(config)) * sizeof(floatX); }

}  // namespace

size_t memory_needed(const ModelConfig& config, const BatchPlan& plan) {
    const size_t optimizer = (2 + has_master_weights(plan)) * GradientExchange(config, plan).owned();  // m, v, master
    const size_t fp32_values = plan.training ? parameter_count(tensor_table(config)) + optimizer : 0;
    return weight_bytes(config) + fp32_values * sizeof(float) +
           Arena::measure([&](Arena& arena) { BatchBuffers{}.lay_out(arena, config, plan); });
}

struct Runner::State : BatchBuffers {
    Model& model;
    NetworkWeights net;  // as training steps multiply it
    const BatchPlan plan;
    const int64_t N;
    Arena arena;
    DeviceVector grads;
    OptimizerState optimizer;
    const GradientExchange exchange{model.config, plan};
    device::Graph loss_graph, update_graph;
    device::Graph micro_batch_graphs[2][2];  // by whether it accumulates, and whether it sums over the ranks

    State(Model& trained, const BatchPlan& batches)
        : BatchBuffers{}, model(trained), net(model.network()), plan(batches), N(int64_t{plan.B} * plan.T) {}

    float dloss() const {
        return 1.0f / (static_cast<float>(N) * plan.micro_batches * plan.ranks.count * plan.target_share);
    }
    Pass pass() const { return {inputs, plan.B, plan.T}; }
    Saved saved() const { return plan.recompute == 0 ? Saved::Derivative : Saved::Input; }
    Pass training_pass() const {
        return {inputs, plan.B, plan.T, nullptr, 0, nullptr, plan.dropout, dropout_seed, saved()};
    }
    float* grad(TensorId id, int layer = 0) const { return slice<float>(grads, model.tensors[id], layer); }

    void load(const int* host_inputs, const int* host_targets) const {
        device::upload(inputs, host_inputs, N * sizeof(int));
        device::upload(targets, host_targets, N * sizeof(int));
    }

    // Calls use(first row, rows) with each chunk's logits in place.
    template <class Use>
    void for_each_logits_chunk(Use use) const {
        for (int64_t row = 0; row < N; row += chunk_rows) {
            const int64_t rows = std::min(chunk_rows, N - row);
            matmul_forward(logits, acts.lnf() + row * net.C, net.head, rows);
            use(row, rows);
        }
    }

    void evaluate(const int* host_inputs, const int* host_targets) {
        load(host_inputs, host_targets);
        loss_graph.run([&] {
            forward(model.network(), acts, pass());
            for_each_logits_chunk([&](int64_t row, int64_t rows) {
                classifier(logits, losses + row, targets + row, 0.0f, rows, net.V, net.head.OC);
            });
        });
    }

    // The first micro-batch overwrites the gradients of matrices. The other ops only add, so theirs start from zero.
    void begin_step() const {
        device::zero(&totals->loss, sizeof(float));
        if (plan.fp8) fp8.round_weights(net);
        for (const TensorSpec& tensor : model.tensors) {
            const bool overwritten = tensor.role == TensorRole::Matrix || tensor.role == TensorRole::ResidualMatrix ||
                                     &tensor == &model.tensors[head_tensor(model.config)];
            if (!overwritten && tensor.layers > 0) {
                device::zero(slice<float>(grads, tensor), tensor.size() * sizeof(float));
            }
        }
    }

    // Loss and gradient in one visit to each chunk of logits. Leaves the final norm's gradient in acts.branch.
    void loss_backward(bool accumulate) const {
        for (int64_t row = 0; row < N; row += chunk_rows) {
            head_backward({acts.branch + row * net.C, grad(head_tensor(model.config)), losses + row, logits,
                           acts.lnf() + row * net.C, targets + row, net.head, dloss(), std::min(chunk_rows, N - row),
                           net.V, accumulate || row > 0});
        }
        add_sum(&totals->loss, losses, dloss(), N);
    }

    // The gradient of a projection that joins the residual stream is dresidual, and its column sums are the bias's
    // gradient. The norm's backward pass takes those sums, and makes any FP8 copy, unless dropout comes between.
    float* bias_grad_for_norm(TensorId bias, int l) const { return plan.dropout > 0 ? nullptr : grad(bias, l); }
    Fp8Out<e5m2> fp8_grad_for_norm(int l) const {
        return plan.dropout > 0 || l < 0 ? Fp8Out<e5m2>{} : net.blocks[l].fcproj.fp8.dout;
    }
    const floatX* branch_grad(const Linear& linear, TensorId bias, int l, int site) const {
        if (plan.dropout == 0) return dresidual;
        dropout(acts.branch, grad(bias, l), dresidual, training_pass().mask(site), N, net.C);
        if (linear.fp8.weight) cast_gradient(linear.fp8.dout, acts.branch, N * net.C);
        return acts.branch;
    }

    // Takes dresidual from the block's output to its input.
    void block_backward(int l, bool accumulate) const {
        const BlockWeights& w = net.blocks[l];
        const BlockActs& a = acts.blocks[l];
        const int C = net.C;
        const auto weight_backward = [&](TensorId id, const Linear& linear, const floatX* dout, const floatX* inp) {
            matmul_backward_weight(grad(id, l), dout, inp, N, linear.C, linear.OC, accumulate, linear.fp8.dout);
        };
        if (plan.recompute >= 2) layernorm_recompute(a.ln1, a.ln1_stats, a.input, w.ln1, N, C);
        if (plan.recompute == 3) block_forward(net, acts, training_pass(), l);
        if (plan.recompute == 2) layernorm_recompute(a.ln2, a.ln2_stats, a.residual, w.ln2, N, C);
        if (plan.recompute == 1 || plan.recompute == 2)
            activation_forward(a.act, a.fch, net.activation, N, w.fcproj.C, plan.fp8);

        const floatX* dmlp = branch_grad(w.fcproj, FCPROJB, l, 2 * l + 2);
        weight_backward(FCPROJW, w.fcproj, dmlp, a.act);
        matmul_activation_backward(a.fch, grad(FCB, l), a.act, dmlp, w.fcproj, net.activation, N, w.fc.fp8.dout,
                                   saved());
        weight_backward(FCW, w.fc, a.fch, a.ln2);
        matmul_backward_input(acts.branch, a.fch, w.fc, N);
        layernorm_backward(dresidual, grad(LN2W, l), grad(LN2B, l), bias_grad_for_norm(ATTPROJB, l), acts.branch,
                           dresidual, a.residual, a.ln2_stats, w.ln2, N, C);

        const floatX* dattention = branch_grad(w.attproj, ATTPROJB, l, 2 * l + 1);
        weight_backward(ATTPROJW, w.attproj, dattention, a.atty);
        matmul_backward_input(datty, dattention, w.attproj, N);
        attention_backward(dqkv, grad(QKVB, l), datty, a.qkv, a.atty, a.lse, net.rope_table, net.heads, plan.B, plan.T,
                           w.qkv.fp8.dout);
        weight_backward(QKVW, w.qkv, dqkv, a.ln1);
        matmul_backward_input(acts.branch, dqkv, w.qkv, N);
        layernorm_backward(dresidual, grad(LN1W, l), grad(LN1B, l), bias_grad_for_norm(FCPROJB, l - 1), acts.branch,
                           dresidual, a.input, a.ln1_stats, w.ln1, N, C, fp8_grad_for_norm(l - 1));
    }

    // `summing`: each bucket of gradients goes to the other ranks while the next one is computed.
    void forward_and_backward(bool accumulate, bool summing) const {
        const int L = model.config.num_layers;
        if (!accumulate) begin_step();
        forward(net, acts, training_pass());
        loss_backward(accumulate);
        if (summing) exchange.reduce_head(grads);
        layernorm_backward(dresidual, grad(LNFW), grad(LNFB), bias_grad_for_norm(FCPROJB, L - 1), acts.branch, nullptr,
                           acts.blocks[L].input, acts.blocks[L].ln1_stats, net.lnf, N, net.C, fp8_grad_for_norm(L - 1));
        for (int l = L - 1; l >= 0; l--) {
            block_backward(l, accumulate);
            if (summing) exchange.reduce_block(grads, l);
        }
        training_pass().drop(dresidual, 0, net.C);
        encoder_backward(grad(WTE), grad(WPE), dresidual, inputs, plan.B, plan.T, net.C, net.V);
        if (!summing) return;
        profile::mark({"waiting for the gradients' sums"});
        exchange.reduce_rest(grads, &totals->loss);
    }

    // Under ZeRO-1 a rank holds the sums of its own share alone, so the norm is that of the shares' norms.
    void take_gradient_norm() const {
        if (!plan.ranks.sharded) return global_norm(&totals->grad_norm, grads.as<float>(), grads.size());
        const int64_t owned = exchange.owned();
        if (owned > 0) global_norm(share_norms + plan.ranks.own, grads.as<float>() + optimizer.first, owned);
        exchange.all_gather_scalars(share_norms);
        global_norm(&totals->grad_norm, share_norms, plan.ranks.count);
    }
};

Runner::Runner(Model& model, const BatchPlan& plan) : state_(std::make_unique<State>(model, plan)) {
    if (plan.T > model.config.max_seq_len) {
        fail("sequences of %d tokens are longer than the model's context of %d", plan.T, model.config.max_seq_len);
    }
    State& s = *state_;
    if (plan.fp8) Fp8Network::check(model.config, s.N);
    s.arena.allocate([&](Arena& arena) { s.lay_out(arena, model.config, plan); });
    if (plan.fp8) s.net = s.fp8.view(s.net, s.dloss());
    if (!plan.training) return;
    const int64_t first = s.optimizer.first = s.exchange.first_owned(), owned = s.exchange.owned();
    s.grads = DeviceVector(DType::FP32, model.params.size());
    for (DeviceVector* vector : {&s.optimizer.m, &s.optimizer.v}) *vector = DeviceVector(DType::FP32, owned);
    if constexpr (dtype_of<floatX> != DType::FP32) {
        if (!plan.master_weights || owned == 0) return;
        s.optimizer.master = DeviceVector(DType::FP32, owned);
        widen_weights(s.optimizer.master.as<float>(), model.params.as<floatX>() + first, owned);
    }
}

Runner::~Runner() = default;
const BatchPlan& Runner::plan() const { return state_->plan; }
const DeviceVector& Runner::gradients() const { return state_->grads; }
OptimizerState& Runner::optimizer() { return state_->optimizer; }

std::vector<float> Runner::token_losses(const int* inputs, const int* targets) {
    state_->evaluate(inputs, targets);
    std::vector<float> losses(state_->N);
    device::download(losses.data(), state_->losses, losses.size() * sizeof(float));
    return losses;
}

float Runner::mean_loss(const int* inputs, const int* targets) {
    double sum = 0;
    for (const float loss : token_losses(inputs, targets)) sum += loss;
    return static_cast<float>(sum / state_->N);
}

std::vector<float> Runner::logits(const int* inputs) {
    const State& s = *state_;
    const int64_t V = s.net.V, Vp = s.net.head.OC;
    std::vector<float> logits(s.N * V);
    std::vector<floatX> padded(s.chunk_rows * Vp);
    device::upload(s.inputs, inputs, s.N * sizeof(int));
    forward(s.model.network(), s.acts, s.pass());
    s.for_each_logits_chunk([&](int64_t row, int64_t rows) {
        device::download(padded.data(), s.logits, rows * Vp * sizeof(floatX));
        for (int64_t r = 0; r < rows; r++) {
            convert(&logits[(row + r) * V], DType::FP32, &padded[r * Vp], dtype_of<floatX>, V);
        }
    });
    return logits;
}

void Runner::accumulate(const int* inputs, const int* targets, int micro_batch, uint32_t dropout_seed) {
    State& s = *state_;
    s.load(inputs, targets);
    if (s.plan.dropout > 0) device::upload(s.dropout_seed, &dropout_seed, sizeof dropout_seed);
    const bool last = micro_batch == s.plan.micro_batches - 1, summing = last && s.plan.ranks.count > 1;
    std::optional<comm::Waiting> waiting;
    if (summing) waiting.emplace();
    s.micro_batch_graphs[micro_batch > 0][summing].run([&] { s.forward_and_backward(micro_batch > 0, summing); });
    if (last) s.take_gradient_norm();
}

StepTotals Runner::totals() {
    StepTotals totals{};
    comm::wait_for_device();
    device::download(&totals, state_->totals, sizeof totals);
    return totals;
}

StepTotals Runner::update(const UpdateRule& rule) {
    const comm::Waiting waiting;
    State& s = *state_;
    OptimizerState& optimizer = s.optimizer;
    uint64_t rng = optimizer.rounding_rng;
    const UpdateState update{rule, static_cast<float>(1 - std::pow(rule.beta1, rule.step)),
                             static_cast<float>(1 - std::pow(rule.beta2, rule.step)), random_u32(rng)};
    device::upload(s.update, &update, sizeof update);

    s.update_graph.run([&] {
        const UpdatePlan own = plan_update(s.model.config, s.plan);
        const OptimizerVectors vectors{s.model.params.as<floatX>(), optimizer.master.as<float>(),
                                       optimizer.m.as<float>(),     optimizer.v.as<float>(),
                                       s.grads.as<float>(),         own.first};
        if (!own.adamw.empty()) adamw_update(vectors, own.adamw, s.update, s.totals);
        if (!own.muon.empty()) muon_update(vectors, own.muon, s.logits, s.update, s.totals);
        if (s.plan.ranks.sharded) profile::mark({"sharing the weights"});
        s.exchange.all_gather(s.model.params);
    });

    const StepTotals result = totals();
    if (std::isfinite(result.loss) && std::isfinite(result.grad_norm)) {
        optimizer.rounding_rng_before_update = optimizer.rounding_rng;
        optimizer.rounding_rng = rng;
    }
    return result;
}

void Runner::restore_weights_from_master() {
    const OptimizerState& optimizer = state_->optimizer;
    uint64_t rng = optimizer.rounding_rng_before_update;
    const DeviceVector &params = state_->model.params, &master = optimizer.master;
    if (!master.empty())
        round_weights(params.as<floatX>() + optimizer.first, master.as<float>(), random_u32(rng), master.size());
    state_->exchange.all_gather(params);
    comm::wait_for_device();
}

// ---------------------------------------------------------------------------------------------------------------------
// Decoding: the same forward pass, with a cache

namespace {

struct DecodeBuffers {
    Activations acts;
    std::vector<KvCache> caches;
    int* tokens;  // a prompt, or the newest token of each row
    int *positions, *slots, *drawn;
    SamplingRule* rules;
    float* logits;  // (slots,Vp)

    void lay_out(Arena& arena, const ModelConfig& config, const DecoderPlan& plan) {
        const int64_t rows = std::max(plan.slots, plan.capacity), cached = int64_t{plan.slots} * plan.capacity;
        const int64_t cache_size = cached * config.num_kv_heads * config.head_size;
        acts = lay_out_activations(arena, config, rows, kKeepNothing);
        caches.resize(config.num_layers);
        for (KvCache& cache : caches) {
            cache = {arena.take<floatX>(cache_size), arena.take<floatX>(cache_size), plan.capacity};
        }
        tokens = arena.take<int>(rows);
        positions = arena.take<int>(plan.slots);
        slots = arena.take<int>(plan.slots);
        drawn = arena.take<int>(cached);
        rules = arena.take<SamplingRule>(plan.slots);
        logits = arena.take<float>(int64_t{plan.slots} * config.padded_vocab_size);
    }
};

// Uploads one field of every sequence.
template <class T>
void upload_field(T* to, const std::vector<Sequence>& sequences, T Sequence::*field) {
    std::vector<T> values;
    for (const Sequence& sequence : sequences) values.push_back(sequence.*field);
    device::upload(to, values.data(), values.size() * sizeof(T));
}

}  // namespace

size_t memory_needed(const ModelConfig& config, const DecoderPlan& plan) {
    return weight_bytes(config) + Arena::measure([&](Arena& arena) { DecodeBuffers{}.lay_out(arena, config, plan); });
}

struct Decoder::State : DecodeBuffers {
    const NetworkWeights& net;
    const DecoderPlan plan;
    Arena arena;
    std::unique_ptr<FusedDecoder> fused;
    std::map<int, device::Graph> step_graphs;  // by the number of rows

    State(const Model& model, const DecoderPlan& sizes) : DecodeBuffers{}, net(model.network()), plan(sizes) {}

    void check_room(int slot, int64_t positions_needed) const {
        if (slot < 0 || slot >= plan.slots) fail("slot %d is outside the decoder's %d slots", slot, plan.slots);
        if (positions_needed > plan.capacity) {
            fail("a sequence of %lld tokens is longer than the decoder's %d positions",
                 static_cast<long long>(positions_needed), plan.capacity);
        }
    }

    void run_steps(int N, int steps) {
        const DecodeRows rows{N, tokens, positions, slots, rules, drawn, plan.capacity};
        if (fused && N <= fused->max_rows()) return fused->extend(rows, logits, steps);
        for (int step = 0; step < steps; step++) {
            step_graphs[N].run([&] {
                forward(net, acts, {tokens, N, 1, caches.data(), 0, &rows});
                logits_forward(logits, acts.lnf(), net.head, N);
                sample_next(rows, logits, net.V, net.head.OC);
            });
        }
    }
};

Decoder::Decoder(const Model& model, const DecoderPlan& plan) : state_(std::make_unique<State>(model, plan)) {
    if (plan.capacity > model.config.max_seq_len) {
        fail("%d positions are more than the model's context of %d", plan.capacity, model.config.max_seq_len);
    }
    State& s = *state_;
    s.arena.allocate([&](Arena& arena) { s.lay_out(arena, model.config, plan); });
    s.fused = make_fused_decoder(s.net, s.caches);
}

Decoder::~Decoder() = default;

Sequence Decoder::prefill(int slot, const std::vector<int>& prompt, const SamplingRule& rule) {
    const State& s = *state_;
    if (prompt.empty()) fail("a prompt needs at least one token");
    s.check_room(slot, prompt.size());
    const int T = static_cast<int>(prompt.size()) - 1;
    if (T > 0) {
        device::upload(s.tokens, prompt.data(), T * sizeof(int));
        forward(s.net, s.acts, {s.tokens, 1, T, s.caches.data(), slot});
    }
    return {slot, T, prompt.back(), rule};
}

std::vector<int> Decoder::extend(std::vector<Sequence>& sequences, int steps) {
    State& s = *state_;
    const int N = static_cast<int>(sequences.size());
    if (N == 0 || steps == 0) return {};
    if (N > s.plan.slots) fail("%d sequences are more than the decoder's %d slots", N, s.plan.slots);
    const auto drawn_at = [&](const Sequence& q) { return int64_t{q.slot} * s.plan.capacity + q.position; };
    int64_t first = INT64_MAX, end = 0;
    for (const Sequence& sequence : sequences) {
        s.check_room(sequence.slot, int64_t{sequence.position} + steps);
        first = std::min(first, drawn_at(sequence));
        end = std::max(end, drawn_at(sequence) + steps);
    }
    upload_field(s.tokens, sequences, &Sequence::token);
    upload_field(s.positions, sequences, &Sequence::position);
    upload_field(s.slots, sequences, &Sequence::slot);
    upload_field(s.rules, sequences, &Sequence::rule);
    s.run_steps(N, steps);

    std::vector<int> drawn(end - first), tokens;
    std::vector<SamplingRule> rules(N);
    device::download(drawn.data(), s.drawn + first, drawn.size() * sizeof(int));
    device::download(rules.data(), s.rules, N * sizeof(SamplingRule));
    for (int i = 0; i < N; i++) {
        const int* own = &drawn[drawn_at(sequences[i]) - first];
        tokens.insert(tokens.end(), own, own + steps);
        sequences[i] = {sequences[i].slot, sequences[i].position + steps, tokens.back(), rules[i]};
    }
    return tokens;
}

std::vector<float> Decoder::logits(int index) const {
    std::vector<float> logits(state_->net.V);
    device::download(logits.data(), state_->logits + int64_t{index} * state_->net.head.OC,
                     logits.size() * sizeof(float));
    return logits;
}

// ---------------------------------------------------------------------------------------------------------------------
// The training loop

namespace {

// One such step may be a bad batch. This many in a row mean that the weights have diverged.
constexpr int kMaxNonFiniteSteps = 10;

float seconds_since(std::chrono::steady_clock::time_point began) {
    return std::chrono::duration<float>(std::chrono::steady_clock::now() - began).count();
}

// Scores the step against the recent ones, and notes any reason not to apply it.
void judge(Run& run, StepResult& result) {
    const TrainOptions& options = run.options;
    result.loss_z = run.losses.score(result.totals.loss);
    result.grad_z = run.grad_norms.score(result.totals.grad_norm);
    if (!result.finite()) {
        result.skipped_for = "a loss or gradient that is not finite";
    } else if (options.skip_loss_z > 0 && result.loss_z > options.skip_loss_z) {
        result.skipped_for = format("loss z-score of %f", result.loss_z);
    } else if (options.skip_grad_z > 0 && result.grad_z > options.skip_grad_z) {
        result.skipped_for = format("grad z-score of %f", result.grad_z);
    }
}

StepResult train_step(Run& run, int step) {
    const TrainOptions& options = run.options;
    Loader& data = *run.train_data;
    const auto began = std::chrono::steady_clock::now();
    if (options.overfit) data.rewind();
    double shares = 0;  // of the batches' targets that count
    for (int micro_batch = 0; micro_batch < options.micro_batches(); micro_batch++) {
        data.next();
        run.runner->accumulate(data.inputs(), data.targets(), micro_batch, options.dropout_seed(step, micro_batch));
        shares += data.batch_share();
    }

    StepResult result;
    const UpdateRule rule = options.rule_at(step);
    result.rate = rule.learning_rate;
    // The device waits for the host's verdict only when an outlier could be skipped.
    const bool may_skip = options.skip_loss_z > 0 || options.skip_grad_z > 0;
    result.totals = may_skip ? run.runner->totals() : run.runner->update(rule);
    if (options.target_share < 1) {
        const double expected = double{options.target_share} * options.micro_batches() * options.ranks.count;
        result.totals.loss *= static_cast<float>(expected / comm::sum(shares));
    }
    judge(run, result);
    if (may_skip && result.skipped_for.empty()) run.runner->update(rule);
    result.seconds = seconds_since(began);
    return result;
}

// A request to stop cuts these short and leaves them unreported; the resumed run does them again.
void evaluate(Run& run, Report& report, StopRequest& stop, int step) {
    const TrainOptions& options = run.options;
    const auto due = [&](int period) {
        return step == options.steps || (period > 0 && step > 0 && step % period == 0);
    };
    if (run.val_data && (step == 0 || due(options.val_every))) {
        double sum = 0, shares = 0;
        run.val_data->rewind();
        for (int batch = 0; batch < options.val_batches && !stop.noticed(); batch++) {
            run.val_data->next();
            sum += run.runner->mean_loss(run.val_data->inputs(), run.val_data->targets());
            shares += run.val_data->batch_share();
        }
        if (stop.made()) return;
        sum = comm::sum(sum);
        const auto loss = static_cast<float>(sum / comm::sum(shares));
        report.validation(step, loss);
        if (run.best) run.best->consider(*run.model, step, loss);
    }
    if (options.hellaswag && due(options.val_every)) {
        const auto own_examples = share_of(run.hellaswag, options.ranks);
        const ChoiceScore score = score_choices(*run.runner, own_examples, [&](int) { return !stop.noticed(); });
        if (stop.made()) return;
        report.hellaswag(step, static_cast<int>(comm::sum(score.correct)), static_cast<int>(run.hellaswag.size()));
    }
    if (run.sampler && due(options.sample_every)) report.sample(step, run.sampler->text(run.sampler->draw()));
}

// A finite update can still ruin the weights, and only the next forward pass shows it.
void require_sound_weights(Run& run, CheckpointWriter& checkpoints, int step) {
    const std::vector<int> zeros(int64_t{run.options.B} * run.options.T);
    if (std::isfinite(run.runner->mean_loss(zeros.data(), zeros.data()))) return;
    checkpoints.finish();
    fail("the loss is not finite after step %d, so these weights were not saved; try a lower -l", step);
}

int train_rank(const TrainOptions& requested) {
    Run run(requested);
    const TrainOptions& options = run.options;
    StopRequest stop(options.max_time);
    Report report(run);
    const int period = options.out.empty() ? 0 : options.checkpoint_every;
    const bool saves_midway = period > 0 && (run.first_step / period + int64_t{1}) * period < options.steps;
    CheckpointWriter checkpoints(options.out, *run.model, *run.runner, saves_midway);
    int saved_step = run.resumed ? run.first_step : -1, non_finite_steps = 0;
    const auto save = [&](int step) {
        if (options.out.empty() || step == saved_step) return;
        require_sound_weights(run, checkpoints, step);
        report.checkpoint(step);
        // The log goes to disk first, so that it is never behind a checkpoint.
        checkpoints.begin(step, run.train_data->state(), run.record(), [&] { report.sync_log(); });
        saved_step = step;
    };
    const auto prune = [&] {
        checkpoints.when_whole([&run, &options, step = saved_step] {
            run.folder->prune(step, options.checkpoint_every, options.checkpoints_kept, options.major_checkpoint_every);
        });
    };

    int step = run.first_step;
    for (;; step++) {
        evaluate(run, report, stop, step);
        if (stop.made() || step == options.steps) break;
        if (period > 0 && step > run.first_step && step % period == 0 && non_finite_steps == 0) {
            const auto began = std::chrono::steady_clock::now();
            save(step);
            report.checkpoint_held_up(seconds_since(began));
        }

        const StepResult result = train_step(run, step);
        report.step(step, result);
        non_finite_steps = result.finite() ? 0 : non_finite_steps + 1;
        if (non_finite_steps == kMaxNonFiniteSteps) {
            checkpoints.finish();
            fail("the loss or gradient was not finite for %d steps in a row; try a lower -l", non_finite_steps);
        }
        if (step == saved_step && result.finite()) prune();  // only now is that checkpoint known to train on
        checkpoints.poll();
    }

    const bool stopped = stop.made();
    if (non_finite_steps > 0) require_sound_weights(run, checkpoints, step);
    if (period > 0 || stopped || options.saves_at_end) save(step);
    if (step == saved_step && non_finite_steps == 0) prune();
    checkpoints.finish();
    require_equal_replicas(*run.model, "on devices that differ, use -z 1, which computes each weight once");
    report.finish();
    if (!stopped) return 0;
    report.warn(format("stopped by %s at step %d; %s", stop.cause().c_str(), step,
                       run.folder ? ("--resume " + options.out + " goes on").c_str() : "with -o it would have saved"));
    return stop.exit_code();
}

}  // namespace

int train(const TrainOptions& options) { return train_with_ranks(options, train_rank); }

}  // namespace llmc
