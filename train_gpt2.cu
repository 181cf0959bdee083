// The model and its training loop, top to bottom: tensors, activations, forward, backward, update, loop.
// It calls the ops of llmc/ops.h, and the linker picks the back end, so this one file serves the CPU and the GPU.
// GPT-2, Llama and `modern` are configurations of it: a tensor that a model lacks is a null pointer, which the ops
// skip.
//
// The letters in the shapes:
//   B   sequences in a micro-batch      C    channels, the width of the residual stream     L   blocks
//   T   tokens in a sequence            H    width of the MLP                               V   token ids
//   N   rows, B * T                     FC   its input: H, or 2H if it is gated             Vp  V, padded to 128
//   NH  query heads                     NKV  key and value heads                            HS  width of a head
//   ATT NH * HS                         QKV  (NH + 2 * NKV) * HS
#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/gpt2.h"
#include "llmc/infer/multiple_choice.h"
#include "llmc/model/counted_rows.h"
#include "llmc/model/forward.h"
#include "llmc/model/fp8_network.h"
#include "llmc/model/gradient_exchange.h"
#include "llmc/model/lora_network.h"
#include "llmc/model/position_tables.h"
#include "llmc/model/preferences.h"
#include "llmc/model/training_head.h"
#include "llmc/model/update_plan.h"
#include "llmc/ops/key_shift.h"
#include "llmc/ops/muon.h"
#include "llmc/ops/profile.h"
#include "llmc/ops/residual.h"
#include "llmc/train/checkpoints.h"
#include "llmc/train/ranks.h"
#include "llmc/train/stop_request.h"

namespace llmc {

// ---------------------------------------------------------------------------------------------------------------------
// The tensors
//
// All parameters lie in one flat vector, in the order of this table, and so do their gradients and the optimizer's
// moments. That lets one kernel update everything, and one write save it. Initial values, weight decay and our model
// files all follow from the table. A matrix is (out,in), as in PyTorch.

TensorTable tensor_table(const ModelConfig& config) {
    using Role = TensorRole;
    const int64_t L = config.num_layers, C = config.channels, H = config.hidden, Vp = config.padded_vocab_size;
    const int64_t maxT = config.max_seq_len, QKV = config.heads().qkv_width(), ATT = config.heads().out_width();
    const int64_t FC = is_gated(config.activation) ? 2 * H : H;
    const bool wpe = config.positions == Positions::Learned, norm_bias = config.norm.kind == NormKind::Layer;
    const int64_t HS = config.head_size, qk_gains = config.qk_norm == QkNorm::Learned;
    const int64_t KV = config.num_kv_heads * HS;
    // clang-format off
    const TensorSpec rows[] = {
        //                                           how many, or 0           rows  cols
        {WTE,      "wte",      Role::Vocabulary,     1,                       Vp,   C},    // token embedding
        {WPE,      "wpe",      Role::Positions,      wpe,                     maxT, C},    // position embedding
        {LN1W,     "ln1w",     Role::Gain,           L,                       C,    1},    // the norm before attention
        {LN1B,     "ln1b",     Role::Bias,           L * norm_bias,           C,    1},
        {QKVW,     "qkvw",     Role::Matrix,         L,                       QKV,  C},    // queries, keys and values
        {QKVB,     "qkvb",     Role::Bias,           L * config.qkv_bias,     QKV,  1},
        {ATTPROJW, "attprojw", Role::ResidualMatrix, L,                       C,    ATT},  // attention's projection
        {ATTPROJB, "attprojb", Role::Bias,           L * config.attproj_bias, C,    1},
        {LN2W,     "ln2w",     Role::Gain,           L,                       C,    1},    // the norm before the MLP
        {LN2B,     "ln2b",     Role::Bias,           L * norm_bias,           C,    1},
        {FCW,      "fcw",      Role::Matrix,         L,                       FC,   C},    // the MLP's way up
        {FCB,      "fcb",      Role::Bias,           L * config.mlp_bias,     FC,   1},
        {FCPROJW,  "fcprojw",  Role::ResidualMatrix, L,                       C,    H},    // and down
        {FCPROJB,  "fcprojb",  Role::Bias,           L * config.mlp_bias,     C,    1},
        {LNFW,     "lnfw",     Role::Gain,           1,                       C,    1},    // the final norm
        {LNFB,     "lnfb",     Role::Bias,           norm_bias,               C,    1},
        {HEADW,    "headw",    Role::Vocabulary,     !config.tied_head,       Vp,   C},    // a tied head is wte
        {QKNORMW,  "qknormw",  Role::Gain,           L * qk_gains,            2*HS, 1},    // of queries, then of keys
        {VALUEW,   "valuew",   Role::Vocabulary,     config.value_tables(),   Vp,   KV},   // value embeddings
    };
    // clang-format on
    static_assert(std::size(rows) == NUM_TENSORS, "each TensorId needs a row");
    TensorTable table{};
    for (const TensorSpec& row : rows) table[row.id] = row;
    for (int id = 1; id < NUM_TENSORS; id++) table[id].offset = table[id - 1].offset + table[id - 1].size();
    return table;
}

namespace {

TensorId head_tensor(const ModelConfig& config) { return config.tied_head ? WTE : HEADW; }

TensorTable without_packed(TensorTable table, MatrixStorage storage, const LoraConfig& lora) {
    for (TensorSpec& tensor : table) {
        if (storage == MatrixStorage::PackedOnly && tensor.is_packed()) tensor.layers = 0;
        if (lora.quantised() && tensor.is_block_matrix()) tensor.layers = 0;
    }
    for (int id = 1; id < NUM_TENSORS; id++) table[id].offset = table[id - 1].offset + table[id - 1].size();
    return table;
}

}  // namespace

// Allocates the parameters, and points each layer of the network at its part of them.
Model::Model(const ModelConfig& shape, LoraConfig adapted, MatrixStorage storage)
    : config(shape),
      tensors(without_packed(tensor_table(shape), storage, adapted)),
      params(dtype_of<floatX>, parameter_count(tensors)),
      lora(std::move(adapted)),
      trained_tensors(trained_table(shape, lora)),
      adapter(dtype_of<floatX>, lora.rank > 0 ? parameter_count(trained_tensors) : 0) {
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
    net.qk_norm = config.qk_norm;
    net.embedding_norm = config.embedding_norm;
    net.logit_cap = config.logit_cap;
    net.document_opener = config.document_masks ? config.document_token : -1;
    for (int l = 0; l < config.num_layers; l++) {
        net.blocks.push_back({norm(LN1W, LN1B, l), linear(QKVW, weights(QKVB, l), l),
                              linear(ATTPROJW, weights(ATTPROJB, l), l), norm(LN2W, LN2B, l),
                              linear(FCW, weights(FCB, l), l), linear(FCPROJW, weights(FCPROJB, l), l),
                              weights(QKNORMW, l), config.window_of(l), config.shifts_keys(l),
                              weights(VALUEW, config.value_table_of(l))});
    }
    net.lnf = norm(LNFW, LNFB, 0);
    net.head = linear(head_tensor(config), nullptr, 0);

    const auto upload = [&](const std::vector<float>& table) {
        position_table_ = DeviceVector(DType::FP32, table.size());
        position_table_.write(0, table.data(), table.size());
        return position_table_.as<float>();
    };
    switch (config.positions) {
        case Positions::Learned: break;  // those are wpe
        case Positions::Rope: {
            std::vector<float> table = rope_table(config);
            for (const float frequency : rope_frequencies(config)) table.push_back(frequency);
            net.rope_table = upload(table);
            if (rope_magnitude(config) != 1) break;  // a kernel that is given the frequencies computes pure rotations
            net.rope_frequencies = net.rope_table + int64_t{config.max_seq_len} * config.head_size;
            break;
        }
        case Positions::Alibi: net.heads.alibi = upload(alibi_slopes(config.num_heads)); break;
    }
}

Model::~Model() = default;

// ---------------------------------------------------------------------------------------------------------------------
// The activations
//
// The backward pass needs what the forward pass saw, and keeping that takes most of a run's memory. Activation
// checkpointing (-r) keeps less, and computes the rest again: 1 drops `act`, 2 the norms' outputs too, and 3 all but
// each block's input.

struct BlockActs {
    floatX* input;        // (N,C) the residual stream as it enters
    floatX* ln1;          // (N,C)
    NormStats ln1_stats;  // (N) each row's mean and 1 / deviation
    floatX* qkv;          // (N,QKV)
    bool unrotated;       // its queries and keys skip RoPE, as in every fourth layer of SmolLM3
    QkStats qk_stats;     // QK-norm's
    floatX* unshifted;    // (N,NKV * HS / 2) the columns of the keys that key shift replaces
    floatX* atty;         // (N,ATT) attention's output
    e4m3* atty8;          // (N,ATT) a copy, if its projection is in FP8
    float* lse;           // (B,NH,T) log-sum-exp of each query's scores, from which backward rebuilds the softmax
    floatX* residual;     // (N,C) the stream after attention
    floatX* ln2;          // (N,C)
    NormStats ln2_stats;  // (N)
    floatX* fch;          // (N,FC) before the activation; the backward pass turns it into its own gradient
    floatX* act;          // (N,H) after it

    const floatX* attproj_input(const BlockWeights& w) const {
        return w.attproj.fp8.weight ? reinterpret_cast<const floatX*>(atty8) : atty;
    }
};

struct Activations {
    std::vector<BlockActs> blocks;  // L + 1: the last holds only the final norm, as its input and ln1
    floatX* branch;                 // (N,C) a branch's output before it joins the stream, or a norm output's gradient
    floatX* embedded = nullptr;     // (N,C) the embeddings before their norm, if they have one
    NormStats embedded_stats{};     // (N)
    DocumentSpan* documents = nullptr;  // (N), with document masks or packing
};

namespace {

constexpr int kKeepNothing = 4;  // the recompute level of inference

// What a recompute level does not keep is one buffer that all layers share.
Activations lay_out_activations(Arena& arena, const ModelConfig& config, int64_t N, int recompute,
                                bool fp8_projection = false) {
    const int64_t C = config.channels, FC = tensor_table(config)[FCW].rows;
    const Heads heads = config.heads();
    const auto rows = [&](int64_t width) { return arena.take<floatX>(N * width); };
    const auto stats = [&] { return NormStats{arena.take<float>(N), arena.take<float>(N)}; };
    Activations acts{{}, rows(C)};
    if (config.embedding_norm) acts.embedded = rows(C), acts.embedded_stats = stats();
    if (config.document_masks) acts.documents = arena.take<DocumentSpan>(N);
    const int qk_heads = heads.NH + heads.NKV;
    BlockActs a{};
    for (int l = 0; l <= config.num_layers; l++) {
        const auto own_below = [&](int level) { return l == 0 || recompute < level; };
        if (own_below(kKeepNothing)) a.input = rows(C), a.ln1_stats = stats();
        if (own_below(2)) a.ln1 = rows(C);
        if (l < config.num_layers) {
            a.unrotated = config.skips_rope(l);
            if (own_below(1)) a.act = rows(config.hidden);
            if (own_below(2)) a.ln2 = rows(C);
            if (own_below(3)) {
                a.qkv = rows(heads.qkv_width());
                if (config.qk_norm != QkNorm::None) a.qk_stats.rstd = arena.take<float>(N * qk_heads);
                if (config.qk_norm == QkNorm::Learned) a.qk_stats.normed = rows(int64_t{qk_heads} * heads.HS);
                if (config.key_shift && (l == 0 || config.shifts_keys(l))) a.unshifted = rows(heads.NKV * heads.HS / 2);
                a.atty = rows(heads.out_width());
                if (fp8_projection) a.atty8 = arena.take<e4m3>(N * heads.out_width());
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

}  // namespace

std::shared_ptr<const Activations> lay_out_inference(Arena& arena, const ModelConfig& config, int64_t N) {
    return std::make_shared<Activations>(lay_out_activations(arena, config, N, kKeepNothing));
}

// ---------------------------------------------------------------------------------------------------------------------
// Forward

namespace {

Documents documents_of(const Activations& acts, const Pass& pass) {
    return pass.caches ? pass.cached_documents : Documents{acts.documents, pass.T};
}

// Block l's attention, with the keys that it may see in this pass.
Heads heads_of(const NetworkWeights& net, const Activations& acts, const Pass& pass, int l) {
    Heads heads = net.heads;
    const bool may_be_short = (net.blocks.size() - 1 - l) % 4 != 0;
    heads.window = std::min(net.blocks[l].window, may_be_short ? pass.short_window : kNoWindow);
    heads.documents = documents_of(acts, pass);
    return heads;
}

QkTransform qk_transform_of(const NetworkWeights& net, const Activations& acts, int l) {
    QkTransform transform = net.qk_transform(l);
    if (acts.blocks[l].unrotated) transform.rope_table = transform.rope_frequencies = nullptr;
    return transform;
}

// One transformer block. It takes the residual stream x, and returns it with two branches added:
//
//     x = x + attention(norm(x))      tokens gather from earlier tokens
//     x = x + mlp(norm(x))            each token works on what it has
//
// Each branch reads a normed copy and only adds to the stream, so the gradient reaches every block undiminished.
// `recomputing` is the backward pass asking for the block's activations again. It already has the block's output.
Residual block_forward(const NetworkWeights& net, const Activations& acts, const Pass& pass, int l, Residual x,
                       bool recomputing = false) {
    const BlockWeights& w = net.blocks[l];
    const BlockActs& a = acts.blocks[l];
    const int64_t N = pass.N();
    const int B = pass.B, T = pass.T, C = net.C;
    const Heads heads = heads_of(net, acts, pass, l);

    layernorm_forward(a.ln1, a.ln1_stats, x, w.ln1, N, C);  // (N,C) -> (N,C)
    // One GEMM makes all of Q, K and V: (N,C) -> (N,QKV). QK-norm then gives each query and key the same length, and
    // RoPE turns them by their positions, so that a score depends on how far apart two tokens are.
    qkv_forward(a.qkv, a.qk_stats, a.ln1, w.qkv, qk_transform_of(net, acts, l), pass.positions(), heads, B, T);
    // The values of a deep layer are far from the token that they came from. This hands it to them again.
    if (w.value_table) add_value_embeddings(a.qkv, w.value_table, pass.tokens, heads, N);
    // softmax(Q K^T / sqrt(HS)) V for each head: (N,QKV) -> (N,ATT). The T x T scores are never stored.
    if (pass.step) {
        const KvCache& cache = pass.caches[l];  // it has the earlier keys and values
        if (w.shifts_keys) key_shift_decode(a.qkv, cache, *pass.step, heads, a.unshifted, N);
        if (pass.chunks.count > 0) attention_chunks(a.atty, a.qkv, cache, pass.chunks, heads);  // rows of prompts
        if (pass.step->N > 0) attention_decode(a.atty, a.qkv, cache, *pass.step, heads);  // each sequence's newest
    } else {
        if (w.shifts_keys) key_shift_forward(a.qkv, a.unshifted, heads, B, T, pass.packed);
        if (w.shifts_keys && pass.caches) key_shift_prompt(pass.caches[l], pass.prompt_slot, a.unshifted, heads, T);
        if (pass.caches) cache_prompt(pass.caches[l], pass.prompt_slot, a.qkv, heads, T);
        attention_forward(a.atty, a.lse, a.qkv, heads, B, T, w.attproj.fp8.weight ? a.atty8 : nullptr);
    }
    const Branch attention{w.attproj, pass.dropout_at(2 * l + 1), acts.branch};
    x = residual_forward(a.residual, a.input, a.attproj_input(w), attention, N);  // (N,C) + (N,ATT) -> (N,C)

    layernorm_forward(a.ln2, a.ln2_stats, x, w.ln2, N, C);                                // (N,C) -> (N,C)
    matmul_activation_forward(a.act, a.fch, a.ln2, w.fc, net.activation, N, pass.saved);  // (N,C) -> (N,FC) -> (N,H)
    if (recomputing) return {};
    const Branch mlp{w.fcproj, pass.dropout_at(2 * l + 2), acts.branch};
    return residual_forward(acts.blocks[l + 1].input, a.residual, a.act, mlp, N);  // (N,C) + (N,H) -> (N,C)
}

}  // namespace

const floatX* forward(const NetworkWeights& net, const Activations& acts, const Pass& pass) {
    const int L = static_cast<int>(net.blocks.size()), C = net.C;
    const int64_t N = pass.N();
    // Packed examples are documents that open at position 0. Learned positions restart with them. RoPE's need not,
    // since a score depends only on how far apart two tokens are.
    const int* const positions = pass.packed ? pass.packed : pass.positions();
    if (pass.packed) {
        find_documents(documents_of(acts, pass), pass.packed, 0, pass.B);
    } else if (net.document_opener >= 0) {
        if (pass.step && pass.step->N > 0) extend_documents(*pass.step, net.document_opener);
        if (!pass.step) find_documents(documents_of(acts, pass), pass.tokens, net.document_opener, pass.B);
    }
    Residual x{acts.blocks[0].input};
    floatX* const embedded = net.embedding_norm ? acts.embedded : x.sum;
    encoder_forward(embedded, pass.tokens, positions, net.wte, net.wpe, pass.B, pass.T, C);  // (B,T) -> (N,C)
    // With a norm, a frequent token and a rare one enter the stream at the same size, however fast their rows grow.
    if (net.embedding_norm) layernorm_forward(x.sum, acts.embedded_stats, embedded, net.embedding_norm_weights(), N, C);
    if (pass.dropout_rate > 0) dropout(x.sum, nullptr, x.sum, pass.dropout_at(0), N, C);
    for (int l = 0; l < L; l++) {
        if (net.merge_block && !pass.merged) net.merge_block(l);  // LoRA's W + B A
        x = block_forward(net, acts, pass, l, x);
        const BlockActs& a = acts.blocks[l];
        for (const auto& [id, input] : {std::pair{QKVW, a.ln1}, {ATTPROJW, a.atty}, {FCW, a.ln2}, {FCPROJW, a.act}})
            if (pass.visit_input) pass.visit_input(l, id, input);
    }
    const BlockActs& last = acts.blocks[L];
    layernorm_forward(last.ln1, last.ln1_stats, x, net.lnf, N, C);
    return last.ln1;
}

// ---------------------------------------------------------------------------------------------------------------------
// What a batch needs besides

namespace {

struct BatchBuffers {
    Activations acts;
    int *inputs, *targets;  // (N) a token, and the one that follows it
    float* losses;          // (N)
    // What changes from step to step lives on the device, so that a step is the same CUDA graph every time.
    StepTotals* totals;
    UpdateState* update;
    uint32_t* dropout_seed;
    GradientExchange exchange;  // with the other ranks, in data-parallel training
    float* shard_norms;         // (ranks + this rank's runs of parameters) of the gradient, under ZeRO-1
    // All of the logits would be by far the largest activation, so the head takes the rows in chunks.
    int64_t chunk_rows;
    floatX* logits;  // (chunk_rows,Vp)
    // Only one block's gradients exist at a time. They reuse the logits' memory, and Muon reuses it after them.
    floatX* dresidual;  // (N,C)
    floatX* datty;      // (N,ATT)
    floatX* dqkv;       // (N,QKV)
    Fp8Network fp8;
    TrainingHead head;
    // For fine-tuning. A first reading can take these as absent: then they do nothing.
    int* positions;  // (N) in packed examples
    CountedRows counted;
    LoraNetwork lora;
    Preferences preferences;

    void lay_out(Arena& arena, const ModelConfig& config, const BatchPlan& plan) {
        const int64_t N = int64_t{plan.B} * plan.T, Vp = config.padded_vocab_size;
        acts = lay_out_activations(arena, config, N, plan.training ? plan.recompute : kKeepNothing,
                                   Fp8Network::takes_projection(config, plan));
        inputs = arena.take<int>(N);
        targets = arena.take<int>(N);
        losses = arena.take<float>(N);
        totals = arena.take<StepTotals>(1);
        exchange = GradientExchange(config, plan);
        if (plan.training) exchange.lay_out(arena);
        shard_norms = arena.take<float>(plan.ranks.count + static_cast<int64_t>(exchange.own_runs().size()));
        update = arena.take<UpdateState>(1);
        dropout_seed = arena.take<uint32_t>(1);
        if (plan.fp8) fp8.lay_out(arena, config, plan);
        if (plan.training) head.lay_out(arena, config, plan);
        if (plan.packed) {
            positions = arena.take<int>(N);
            if (!config.document_masks) acts.documents = arena.take<DocumentSpan>(N);
            counted.lay_out(arena, N, config.channels);
        }
        if (plan.lora.rank > 0) lora.lay_out(arena, config, plan);
        if (plan.dpo_beta > 0) preferences.lay_out(arena, N);
        chunk_rows = head_chunk_rows(N, Vp);
        arena.overlay([&] { logits = arena.take<floatX>(chunk_rows * Vp); },
                      [&] {
                          if (!plan.training) return;
                          dresidual = arena.take<floatX>(N * config.channels);
                          datty = arena.take<floatX>(N * config.heads().out_width());
                          dqkv = arena.take<floatX>(N * config.heads().qkv_width());
                      },
                      [&] {
                          if (plan.training)
                              arena.take<floatX>(muon_spare(muon_groups(exchange.own_runs()), plan.muon_iteration));
                      });
    }
};

// bf16 has 8 bits of precision and fp16 has 11, so many updates are too small to change a weight. They are added to an
// fp32 copy, the master weights, from which the 16-bit ones are rounded.
bool has_master_weights(const BatchPlan& plan) {
    return plan.training && plan.master_weights && dtype_of<floatX> != DType::FP32;
}

}  // namespace

size_t memory_needed(const ModelConfig& config, const BatchPlan& plan) {
    const size_t optimizer = (2 + has_master_weights(plan)) * GradientExchange(config, plan).owned();  // m, v, master
    const size_t trained = parameter_count(trained_table(config, plan.lora));
    const size_t fp32_values = plan.training ? trained + optimizer : 0;
    return weight_bytes(config) + bytes_added_by_lora(config, plan.lora) + fp32_values * sizeof(float) +
           Arena::measure([&](Arena& arena) { BatchBuffers{}.lay_out(arena, config, plan); });
}

struct Runner::State : BatchBuffers {
    Model& model;
    NetworkWeights evaluated, reference;  // the model's with any adapter, and the one that DPO compares it with
    NetworkWeights net;                   // as training multiplies it, which may be in FP8
    const BatchPlan plan;
    const int64_t N;
    const bool frozen = plan.lora.rank > 0, dpo = plan.dpo_beta > 0;
    Arena arena;
    DeviceVector grads;  // fp32, laid out as the trained parameters are
    OptimizerState optimizer;
    device::Graph update_graph;
    std::map<int64_t, device::Graph> loss_graphs, reference_graphs;  // by the rows that count
    // A micro-batch is three graphs, each recorded once for every combination of its function's arguments.
    std::map<std::tuple<bool, int>, device::Graph> forward_graphs;
    std::map<std::tuple<bool, int, int64_t, float>, device::Graph> head_graphs;
    std::map<std::tuple<bool, bool, int>, device::Graph> backward_graphs;

    State(Model& trained, const BatchPlan& batches)
        : BatchBuffers{}, model(trained), plan(batches), N(int64_t{plan.B} * plan.T) {}

    // The step's loss is the mean over all of its targets, on all ranks. This is each one's share, and so its gradient.
    float dloss() const {
        return 1.0f / (static_cast<float>(N) * plan.micro_batches * plan.ranks.count * plan.target_share);
    }
    // What the backward pass starts from. In FP16 that is the loss scale, since gradients so small would underflow.
    float scaled_dloss() const { return optimizer.loss_scale.value > 0 ? optimizer.loss_scale.value : dloss(); }
    Pass training_pass(int short_window = kNoWindow) const {
        const Saved saved = plan.recompute == 0 ? Saved::Derivative : Saved::Input;
        Pass pass{inputs, plan.B, plan.T, plan.dropout, dropout_seed, saved, short_window};
        pass.packed = positions;
        return pass;
    }
    // With LoRA, a matrix's is that of its adapter, and a frozen tensor's is null.
    float* grad(TensorId id, int layer = 0) const { return slice<float>(grads, model.trained_tensors[id], layer); }
    Branch attention_branch(int l) const {
        return {net.blocks[l].attproj, training_pass().dropout_at(2 * l + 1), acts.branch, grad(ATTPROJB, l)};
    }
    Branch mlp_branch(int l) const {
        return {net.blocks[l].fcproj, training_pass().dropout_at(2 * l + 2), acts.branch, grad(FCPROJB, l)};
    }

    void load_inputs(const int* host_inputs, const int* host_positions) const {
        device::upload(inputs, host_inputs, N * sizeof(int));
        if (!plan.packed) return;
        std::vector<int> unpacked(host_positions ? 0 : N);
        for (size_t n = 0; n < unpacked.size(); n++) unpacked[n] = static_cast<int>(n % plan.T);
        device::upload(positions, host_positions ? host_positions : unpacked.data(), N * sizeof(int));
    }

    // Evaluation's forward pass, without dropout or FP8. Returns the final norm's output, (N,C).
    const floatX* evaluate(const NetworkWeights& weights, const InputVisitor& visit = {}) const {
        Pass pass{inputs, plan.B, plan.T};
        pass.packed = positions, pass.visit_input = visit;
        return forward(weights, acts, pass);
    }
    const floatX* evaluate() const { return evaluate(evaluated); }

    // Calls use(first row, rows) with the logits of each chunk of lnf (count,C) in place.
    template <class Use>
    void for_each_logits_chunk(const floatX* lnf, const Linear& weights, int64_t count, Use use) const {
        for (int64_t row = 0; row < count; row += chunk_rows) {
            const int64_t rows = std::min(chunk_rows, count - row);
            matmul_forward(logits, lnf + row * net.C, weights, rows);  // (rows,C) -> (rows,Vp)
            use(row, rows);
        }
    }
    void cross_entropy(float* out, const floatX* lnf, const Linear& weights, int64_t count) const {
        for_each_logits_chunk(lnf, weights, count, [&](int64_t row, int64_t rows) {
            classifier(logits, out + row, targets + row, 0.0f, rows, net.V, weights.OC, net.logit_cap);
        });
    }

    // DPO compares the model with a reference, which must go first, since both use the same activations.
    void score_reference(const int* host_targets, const int* host_positions, CountedRows::Targets own) {
        preferences.load(host_targets, host_positions, N);
        device::upload(targets, own.ids, own.rows * sizeof(int));
        reference_graphs[own.rows].run([&] {
            const floatX* lnf = counted.gather(evaluate(reference), own.rows);
            cross_entropy(preferences.reference_losses, lnf, reference.head, own.rows);
        });
    }

    std::vector<float> score(const int* host_inputs, const int* host_targets, const int* host_positions, bool as_pairs);
    void zero_grads() const;
    void training_forward(bool accumulate, int short_window) const;
    void loss_backward(bool accumulate, int sampled, int64_t rows) const;
    void block_backward(const Pass& pass, int l, bool accumulate) const;
    void embeddings_backward(const Pass& pass) const;
    void backward(bool accumulate, bool reduce, int short_window) const;
    void take_gradient_norm() const;
};

Runner::Runner(Model& model, const BatchPlan& plan, const Model* reference)
    : state_(std::make_unique<State>(model, plan)) {
    if (plan.T > model.config.max_seq_len) {
        fail("sequences of %d tokens are longer than the model's context of %d", plan.T, model.config.max_seq_len);
    }
    State& s = *state_;
    const std::string obstacle = plan.fp8 ? Fp8Network::obstacle(model.config, s.N) : "";
    if (!obstacle.empty()) fail("%s", obstacle.c_str());
    s.arena.allocate([&](Arena& arena) { s.lay_out(arena, model.config, plan); });
    s.net = s.evaluated = s.frozen ? s.lora.view(model) : model.network();
    s.reference = reference ? reference->network() : s.frozen ? s.lora.frozen_view() : model.network();
    set_fp8_scales({});
    if (!plan.training) return;
    if (dtype_of<floatX> == DType::FP16) s.optimizer.loss_scale.value = plan.loss_scaling.initial;
    // Under ZeRO-1 a rank keeps the optimizer's state for its own shard of the parameters alone.
    const int64_t owned = s.exchange.owned();
    s.optimizer.first = s.exchange.first_owned();
    s.grads = DeviceVector(DType::FP32, model.trained().size());
    for (DeviceVector* vector : {&s.optimizer.m, &s.optimizer.v}) *vector = DeviceVector(DType::FP32, owned);
    if constexpr (dtype_of<floatX> != DType::FP32) {
        if (!plan.master_weights || owned == 0) return;
        s.optimizer.master = DeviceVector(DType::FP32, owned);
        for (const UpdatePlan& own : s.exchange.own_runs())
            widen_weights(s.optimizer.master.as<float>() + own.held, model.trained().as<floatX>() + own.first,
                          own.size);
    }
}

Runner::~Runner() = default;
const BatchPlan& Runner::plan() const { return state_->plan; }
const DeviceVector& Runner::gradients() const { return state_->grads; }
OptimizerState& Runner::optimizer() { return state_->optimizer; }
void Runner::with_adapter_merged(const std::function<void()>& use) { state_->lora.while_merged(use); }

void Runner::visit_matrix_inputs(const int* inputs, const int* positions, const InputVisitor& visit) {
    state_->load_inputs(inputs, positions);
    state_->evaluate(state_->evaluated, visit);
}

void Runner::set_fp8_scales(const std::vector<Fp8Scales>& scales) {
    if (state_->plan.fp8) state_->net = state_->fp8.view(state_->evaluated, state_->dloss(), scales);
}

// The loss of each row that counts, or of each preference pair.
std::vector<float> Runner::State::score(const int* host_inputs, const int* host_targets, const int* host_positions,
                                        bool as_pairs) {
    load_inputs(host_inputs, host_positions);
    const CountedRows::Targets own = counted.load(host_targets, N);
    device::upload(targets, own.ids, own.rows * sizeof(int));
    if (as_pairs) score_reference(host_targets, host_positions, own);
    loss_graphs[own.rows].run([&] { cross_entropy(losses, counted.gather(evaluate(), own.rows), net.head, own.rows); });
    if (as_pairs) preferences.compare(losses, own.rows, plan.dpo_beta);
    std::vector<float> scores(own.rows);
    device::download(scores.data(), as_pairs ? preferences.pair_losses : losses, scores.size() * sizeof(float));
    return scores;
}

std::vector<float> Runner::token_losses(const int* inputs, const int* targets, const int* positions) {
    return state_->counted.scattered(state_->score(inputs, targets, positions, false));
}

float Runner::mean_loss(const int* inputs, const int* targets, const int* positions) {
    double sum = 0;
    for (const float loss : state_->score(inputs, targets, positions, state_->dpo && positions)) sum += loss;
    return static_cast<float>(sum / state_->N);
}

std::vector<float> Runner::logits(const int* inputs) {
    const State& s = *state_;
    const int64_t V = s.net.V, Vp = s.net.head.OC;
    std::vector<float> logits(s.N * V);
    std::vector<floatX> padded(s.chunk_rows * Vp);
    s.load_inputs(inputs, nullptr);
    s.for_each_logits_chunk(s.evaluate(), s.net.head, s.N, [&](int64_t row, int64_t rows) {
        device::download(padded.data(), s.logits, rows * Vp * sizeof(floatX));
        for (int64_t r = 0; r < rows; r++) {
            convert(&logits[(row + r) * V], DType::FP32, &padded[r * Vp], dtype_of<floatX>, V);
        }
    });
    if (const float cap = s.net.logit_cap; cap > 0) {
        for (float& logit : logits) logit = cap * std::tanh(logit / cap);
    }
    return logits;
}

// ---------------------------------------------------------------------------------------------------------------------
// Backward
//
// The forward pass in reverse. For an activation x, dx is the gradient of the loss with respect to it. A linear layer
// y = x W^T takes two GEMMs: dW = dy^T x for its weights, and dx = dy W to go on with. A step may be several
// micro-batches (gradient accumulation); `accumulate` is true for all but the first.

// The first micro-batch overwrites the gradients of matrices. The other ops only add, so theirs start from zero.
void Runner::State::zero_grads() const {
    for (const TensorSpec& tensor : model.trained_tensors) {
        const bool overwritten = tensor.is_block_matrix() || tensor.id == head_tensor(model.config);
        if (!overwritten && tensor.layers > 0) device::zero(grad(tensor.id), tensor.size() * sizeof(float));
    }
}

void Runner::State::training_forward(bool accumulate, int short_window) const {
    if (!accumulate) {
        device::zero(&totals->loss, sizeof(float));
        if (plan.fp8 && !frozen) fp8.round_weights(net);
        zero_grads();
    }
    Pass pass = training_pass(short_window);
    pass.merged = accumulate && lora.kept();
    forward(net, acts, pass);
}

// The head and the loss, there and back: from the final norm's output (N,C) to its gradient, in acts.branch.
void Runner::State::loss_backward(bool accumulate, int sampled, int64_t rows) const {
    const floatX* lnf = counted.gather(acts.blocks.back().ln1, rows);  // (N,C) -> (rows,C)
    if (dpo) {  // a token's weight depends on all of its pair's losses, so those come first
        cross_entropy(losses, lnf, net.head, rows);
        preferences.compare(losses, rows, plan.dpo_beta);
    }
    head.backward({counted.gradient(acts.branch), grad(head_tensor(model.config)), losses, logits, lnf, targets,
                   net.head, scaled_dloss(), rows, net.V, accumulate, net.logit_cap},
                  sampled, preferences.weights);
    counted.scatter(acts.branch);  // (rows,C) -> (N,C)
    add_sum(&totals->loss, dpo ? preferences.pair_losses : losses, dloss(), rows);
}

// Takes dresidual (N,C) from the block's output to its input. The gradient of x + branch(x) goes both ways, so
// dresidual passes through as it is, and each norm adds its branch's part to it.
void Runner::State::block_backward(const Pass& pass, int l, bool accumulate) const {
    const BlockWeights& w = net.blocks[l];
    const BlockActs& a = acts.blocks[l];
    const int B = plan.B, T = plan.T, C = net.C, H = w.fcproj.C;
    const Branch attention = attention_branch(l), mlp = mlp_branch(l), earlier_mlp = mlp_branch(std::max(l - 1, 0));
    floatX* const dln = acts.branch;  // (N,C) the gradient of a norm's output
    const auto weight_backward = [&](TensorId id, const Linear& linear, const floatX* dout, const floatX* inp) {
        if (frozen) return lora.backward(grad(id, l), id, l, dout, inp, N, accumulate, linear.fp8);
        const Fp8Out<e5m2> dout8{linear.fp8.dout.data, linear.fp8.dout.scale * linear.fp8.inp_scale};
        matmul_backward_weight(grad(id, l), dout, inp, N, linear.C, linear.OC, accumulate, dout8);
    };

    // First, whatever the forward pass did not keep.
    if (frozen && !lora.kept()) net.merge_block(l);
    if (plan.recompute == 3) block_forward(net, acts, pass, l, {a.input}, true);
    if (plan.recompute == 2) {
        layernorm_recompute(a.ln1, a.ln1_stats, a.input, w.ln1, N, C);
        layernorm_recompute(a.ln2, a.ln2_stats, a.residual, w.ln2, N, C);
    }
    if (plan.recompute == 1 || plan.recompute == 2)
        activation_forward(a.act, a.fch, net.activation, N, H, w.fc.fp8.weight != nullptr, w.fc.fp8.act_scale);

    // The MLP.
    const floatX* dmlp = residual_backward(dresidual, mlp, N);  // (N,C)
    weight_backward(FCPROJW, w.fcproj, dmlp, a.act);            // (C,H)
    floatX* const dfch = a.fch;
    matmul_activation_backward(dfch, grad(FCB, l), a.act, dmlp, w.fcproj, net.activation, N, w.fc.fp8.dout,
                               pass.saved);     // (N,C) -> (N,H) -> (N,FC)
    weight_backward(FCW, w.fc, dfch, a.ln2);    // (FC,C)
    matmul_backward_input(dln, dfch, w.fc, N);  // (N,FC) -> (N,C)
    layernorm_backward(dresidual, grad(LN2W, l), grad(LN2B, l), dln, dresidual, a.residual, a.ln2_stats, w.ln2,
                       &attention, N, C);

    // Attention. Its backward pass also turns the gradients of Q and K back through RoPE and QK-norm.
    const floatX* dattention = residual_backward(dresidual, attention, N);  // (N,C)
    weight_backward(ATTPROJW, w.attproj, dattention, a.attproj_input(w));   // (C,ATT)
    matmul_backward_input(datty, dattention, w.attproj, N);                 // (N,C) -> (N,ATT)
    const Heads heads = heads_of(net, acts, pass, l);
    const QkTransform transform = qk_transform_of(net, acts, l);
    float* const dgains = frozen ? lora.unused_gains : grad(QKNORMW, l);
    const AttentionBackward job{dqkv, grad(QKVB, l), datty,      a.qkv,  a.atty,        a.lse, heads, B,
                                T,    transform,     a.qk_stats, dgains, w.qkv.fp8.dout};
    if (w.shifts_keys) {  // that lies between the two
        attention_backward({dqkv, nullptr, datty, a.qkv, a.atty, a.lse, heads, B, T});
        key_shift_backward(dqkv, a.qkv, a.unshifted, heads, B, T, pass.packed);
        qk_transform_backward(job);
    } else {
        attention_backward(job);  // (N,ATT) -> (N,QKV)
    }
    if (w.value_table && !frozen) {
        value_embeddings_backward(grad(VALUEW, model.config.value_table_of(l)), dqkv, job.dqkv8, inputs, heads, N);
    }
    weight_backward(QKVW, w.qkv, dqkv, a.ln1);   // (QKV,C)
    if (frozen && l == 0) return;                // nothing below is trained
    matmul_backward_input(dln, dqkv, w.qkv, N);  // (N,QKV) -> (N,C)
    layernorm_backward(dresidual, grad(LN1W, l), grad(LN1B, l), dln, dresidual, a.input, a.ln1_stats, w.ln1,
                       l > 0 ? &earlier_mlp : nullptr, N, C);
}

// From dresidual (N,C) to the rows that were looked up.
void Runner::State::embeddings_backward(const Pass& pass) const {
    const int B = plan.B, T = plan.T, C = net.C;
    if (plan.dropout > 0) dropout(dresidual, nullptr, dresidual, pass.dropout_at(0), N, C);
    if (net.embedding_norm) {
        layernorm_backward(dresidual, nullptr, nullptr, nullptr, dresidual, nullptr, acts.embedded, acts.embedded_stats,
                           net.embedding_norm_weights(), N, C);
    }
    encoder_backward(grad(WTE), plan.packed ? nullptr : grad(WPE), dresidual, inputs, B, T, C, net.V);
    if (plan.packed && net.wpe)
        encoder_backward(grad(WPE), nullptr, dresidual, positions, B, T, C, T);  // as tokens are
}

// From the final norm down to the embeddings. With `reduce`, each bucket of finished gradients is summed over the ranks
// while the next one is computed.
void Runner::State::backward(bool accumulate, bool reduce, int short_window) const {
    const int L = model.config.num_layers, C = net.C;
    const Pass pass = training_pass(short_window);
    const floatX* dlnf = acts.branch;
    if (reduce) exchange.reduce_head(grads);

    const BlockActs& last = acts.blocks[L];
    const Branch last_mlp = mlp_branch(L - 1);
    layernorm_backward(dresidual, grad(LNFW), grad(LNFB), dlnf, nullptr, last.input, last.ln1_stats, net.lnf, &last_mlp,
                       N, C);
    for (int l = L - 1; l >= 0; l--) {
        block_backward(pass, l, accumulate);
        if (reduce) exchange.reduce_block(grads, l);
    }
    if (!frozen) embeddings_backward(pass);
    if (!reduce) return;
    profile::mark({"waiting for the gradients' sums"});
    exchange.reduce_rest(grads, &totals->loss);
}

void Runner::accumulate(const int* inputs, const int* targets, int micro_batch, uint32_t seed,
                        const Approximation& approximation, const int* positions) {
    State& s = *state_;
    const bool adds = micro_batch > 0, last = micro_batch == s.plan.micro_batches - 1;
    const bool reduce = last && s.plan.ranks.count > 1;
    const int window = approximation.window;
    s.load_inputs(inputs, positions);
    const CountedRows::Targets own = s.counted.load(targets, s.N);
    if (s.dpo) s.score_reference(targets, positions, own);
    if (s.plan.dropout > 0) device::upload(s.dropout_seed, &seed, sizeof seed);
    if (!adds) s.fp8.begin_step(seed);
    std::optional<comm::Waiting> waiting;
    if (reduce) waiting.emplace();
    // A micro-batch is hundreds of kernels. A graph records them once, and then launches all with one call.
    s.forward_graphs[{adds, window}].run([&] { s.training_forward(adds, window); });
    const int sampled = s.head.load(s.targets, own.ids, own.rows, s.net.V, approximation.vocabulary_share, seed);
    s.head_graphs[{adds, sampled, own.rows, s.scaled_dloss()}].run([&] { s.loss_backward(adds, sampled, own.rows); });
    s.backward_graphs[{adds, reduce, window}].run([&] { s.backward(adds, reduce, window); });
    if (last) s.take_gradient_norm();
}

// ---------------------------------------------------------------------------------------------------------------------
// The update
//
// The gradient is clipped by its global norm, so that one bad batch cannot throw the weights far. AdamW then moves each
// weight by its mean gradient over its root mean square. Muon, if chosen, takes the blocks' matrices instead, and moves
// each along its momentum made orthogonal.

void Runner::State::take_gradient_norm() const {
    if constexpr (dtype_of<floatX> == DType::FP16)
        unscale_gradients(grads.as<float>(), dloss() / scaled_dloss(), grads.size());
    if (!plan.ranks.sharded) return global_norm(&totals->grad_norm, grads.as<float>(), grads.size());
    // Under ZeRO-1 a rank holds the sums of its own shard alone, so the norm is that of the shards' norms.
    float *const run_norms = shard_norms + plan.ranks.count, *end = run_norms;
    for (const UpdatePlan& own : exchange.own_runs()) global_norm(end++, grads.as<float>() + own.first, own.size);
    if (end > run_norms) global_norm(shard_norms + plan.ranks.own, run_norms, end - run_norms);
    exchange.all_gather_scalars(shard_norms);
    global_norm(&totals->grad_norm, shard_norms, plan.ranks.count);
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
    // The moments start at zero, and AdamW divides them by 1 - beta^t to make up for it. The seed is for stochastic
    // rounding to bf16, which is right on average where rounding to nearest would lose every small step.
    uint64_t rng = optimizer.rounding_rng;
    const UpdateState update{rule, static_cast<float>(1 - std::pow(rule.beta1, rule.step)),
                             static_cast<float>(1 - std::pow(rule.beta2, rule.step)), random_u32(rng)};
    device::upload(s.update, &update, sizeof update);

    s.update_graph.run([&] {
        for (const UpdatePlan& own : s.exchange.own_runs()) {
            const OptimizerVectors vectors{
                s.model.trained().as<floatX>(), optimizer.master.as<float>(), optimizer.m.as<float>(),
                optimizer.v.as<float>(),        s.grads.as<float>(),          own.first - own.held};
            if (!own.adamw.empty()) adamw_update(vectors, own.adamw, s.update, s.totals);
            if (!own.muon.empty()) muon_update(vectors, own.muon, s.logits, s.update, s.totals, s.plan.muon_iteration);
        }
        if (s.plan.ranks.sharded) profile::mark({"sharing the weights"});
        s.exchange.all_gather(s.model.trained());
    });

    // The one wait of a step. The kernels have already skipped an update that is not finite.
    const StepTotals result = totals();
    if (std::isfinite(result.loss) && std::isfinite(result.grad_norm)) {
        optimizer.rounding_rng_before_update = optimizer.rounding_rng;
        optimizer.rounding_rng = rng;
    }
    optimizer.loss_scale = optimizer.loss_scale.after(result, s.plan.loss_scaling);
    return result;
}

void Runner::restore_weights_from_master() {
    const OptimizerState& optimizer = state_->optimizer;
    uint64_t rng = optimizer.rounding_rng_before_update;
    const uint32_t seed = random_u32(rng);
    floatX* const params = state_->model.trained().as<floatX>();
    for (const UpdatePlan& own : state_->exchange.own_runs()) {
        if (const float* master = optimizer.master.as<float>())
            round_weights(params + own.first, master + own.held, seed, own.size, own.first);
    }
    state_->exchange.all_gather(state_->model.trained());
    comm::wait_for_device();
}

// ---------------------------------------------------------------------------------------------------------------------
// The training loop

namespace {

// Scores the step against the recent ones, and notes any reason not to apply it.
void judge(Run& run, StepResult& result) {
    const RunPlan& plan = run.plan;
    result.loss_z = run.losses.score(result.totals.loss);
    result.grad_z = run.grad_norms.score(result.totals.grad_norm);
    if (result.overflowed()) {
        result.skipped_for = format("an overflow of FP16 at a loss scale of %g", result.loss_scale.value);
    } else if (!result.finite()) {
        result.skipped_for = "a loss or gradient that is not finite";
    } else if (plan.skip_loss_z > 0 && result.loss_z > plan.skip_loss_z) {
        result.skipped_for = format("loss z-score of %f", result.loss_z);
    } else if (plan.skip_grad_z > 0 && result.grad_z > plan.skip_grad_z) {
        result.skipped_for = format("grad z-score of %f", result.grad_z);
    }
}

StepResult train_step(Run& run, int step) {
    const RunPlan& plan = run.plan;
    Loader& data = *run.data.train;
    const Stopwatch watch;
    if (plan.overfit) data.rewind();
    double shares = 0;  // of the batches' targets that count
    for (int micro_batch = 0; micro_batch < plan.micro_batches(); micro_batch++) {
        data.next();
        run.runner->accumulate(data.inputs(), data.targets(), micro_batch, plan.dropout_seed(step, micro_batch),
                               plan.approximation_at(step), data.positions());
        shares += data.batch_share();
    }

    StepResult result;
    const UpdateRule rule = plan.rule_at(step);  // the learning rate warms up, and then decays
    result.rate = rule.learning_rate;
    result.loss_scale = run.runner->optimizer().loss_scale;
    // The device waits for the host's verdict only when an outlier could be skipped.
    const bool may_skip = plan.skip_loss_z > 0 || plan.skip_grad_z > 0;
    result.totals = may_skip ? run.runner->totals() : run.runner->update(rule);
    if (plan.target_share < 1) {  // with a loss mask, report the mean over the targets that this step really had
        const double expected = double{plan.target_share} * plan.micro_batches() * plan.ranks.count;
        result.totals.loss *= static_cast<float>(expected / comm::sum(shares));
    }
    judge(run, result);
    if (may_skip && (result.skipped_for.empty() || result.overflowed())) run.runner->update(rule);
    result.seconds = static_cast<float>(watch.seconds());
    return result;
}

// The loss on held-out text, HellaSwag and a sample, each when it is due.
// A request to stop cuts these short and leaves them unreported; the resumed run does them again.
void evaluate(Run& run, Report& report, StopRequest& stop, int step) {
    const RunPlan& plan = run.plan;
    const auto due = [&](int period) { return step == plan.steps || (period > 0 && step > 0 && step % period == 0); };
    if (run.data.val && (step == 0 || due(plan.val_every))) {
        double sum = 0, shares = 0;
        run.data.val->rewind();
        for (int batch = 0; batch < plan.val_batches && !stop.noticed(); batch++) {
            run.data.val->next();
            sum += run.runner->mean_loss(run.data.val->inputs(), run.data.val->targets(), run.data.val->positions());
            shares += run.data.val->batch_share();
        }
        if (stop.made()) return;
        sum = comm::sum(sum);
        const auto loss = static_cast<float>(sum / comm::sum(shares));
        report.validation(step, loss);
        if (run.best) run.best->consider(*run.model, step, loss);
    }
    if (plan.hellaswag && due(plan.val_every)) {
        const auto own_examples = share_of(run.data.hellaswag, plan.ranks);
        const ChoiceScore score = score_choices(*run.runner, own_examples, [&](int) { return !stop.noticed(); });
        if (stop.made()) return;
        report.hellaswag(step, static_cast<int>(comm::sum(score.correct)), static_cast<int>(run.data.hellaswag.size()));
    }
    if (!run.sampler || !due(plan.sample_every)) return;
    run.runner->with_adapter_merged([&] { report.sample(step, run.sampler->text(run.sampler->draw())); });
}

int train_rank(const TrainFlags& flags) {
    Run run(flags);  // the data, the model and the optimizer, new or from a checkpoint
    const RunPlan& plan = run.plan;
    StopRequest stop(plan.max_time);
    Report report(run);
    Checkpoints checkpoints(run, report);

    int step = run.first_step();
    for (;; step++) {
        evaluate(run, report, stop, step);
        if (stop.made() || step == plan.steps) break;
        checkpoints.before_step(step);
        const StepResult result = train_step(run, step);
        report.step(step, result);
        checkpoints.after_step(step, result.finite() || result.overflowed());
    }

    const bool stopped = stop.made();
    checkpoints.finish(step, stopped);
    require_equal_replicas(*run.model, "on devices that differ, use -z 1, which computes each weight once");
    report.finish();
    if (!stopped) return 0;
    report.warn(
        format("stopped by %s at step %d; %s", stop.cause().c_str(), step,
               run.folder ? ("--resume " + shell_word(plan.out) + " goes on").c_str() : "with -o it would have saved"));
    return stop.exit_code();
}

}  // namespace

int train(const TrainFlags& flags) { return train_with_ranks(flags, train_rank); }

}  // namespace llmc
