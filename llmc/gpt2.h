// The model, as train_gpt2.cu defines it, for the services and tools that drive it. Llama is a configuration of it.
// Call device::open first. Pointers here are host memory, and token ids must be below the vocabulary size.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "llmc/ops/loss_scale.h"
#include "llmc/ops/memory.h"
#include "llmc/ops/types.h"

namespace llmc {

enum class Positions { Learned, Rope, Alibi };

enum class RopeType { Llama3, Linear, Yarn };

// Stretches RoPE to a longer context by dividing its frequencies by `factor`; 1 leaves it as it is. Linear divides all.
// The others divide a pair that turns fewer than low_freq_factor times in the original context, keep one that turns
// more than high_freq_factor times, and blend those between.
struct RopeScaling {
    float factor = 1.0f, low_freq_factor = 1.0f, high_freq_factor = 4.0f;
    int original_seq_len = 8192;
    RopeType type = RopeType::Llama3;
    float attention_factor = 0;  // YaRN multiplies queries and keys by this; 0: by 1 + ln(factor) / 10
    bool truncate = true;        // YaRN's blend starts and ends at whole pairs
};

// Each field has a row in model/config_fields.cpp, which gives it its flag, its key in files and its range.
struct ModelConfig {
    int max_seq_len = 0;        // maxT
    int vocab_size = 0;         // V
    int padded_vocab_size = 0;  // Vp; the padding rows are zero
    int num_layers = 0;         // L
    int channels = 0;           // C
    int num_heads = 0;          // NH
    int num_kv_heads = 0;       // NKV, a divisor of NH
    int head_size = 0;          // HS
    int hidden = 0;             // H, the width of the MLP
    NormSpec norm;              // LayerNorm has a bias and RMSNorm none
    Activation activation = Activation::Gelu;
    Positions positions = Positions::Learned;
    float rope_theta = 10000.0f;
    RopeScaling rope_scaling;
    bool qkv_bias = true, attproj_bias = true, mlp_bias = true;
    bool tied_head = true;
    QkNorm qk_norm = QkNorm::None;
    bool embedding_norm = false;   // RMSNorm without a weight, on the embeddings
    float logit_cap = 0;           // logits become cap * tanh(logit / cap); 0: none
    int window = 0;                // the keys that a query sees, its own included; 0: all
    int full_attention_every = 0;  // the last layer and every so many before it have no window; 0: all have it
    bool document_masks = false;   // a query sees nothing before the last document_token
    int document_token = 0;
    bool key_shift = false;    // see ops/key_shift.h. It is in the last layer and in every fourth before it
    int value_embeddings = 0;  // the most tables of them, for the last layer and every second before it
    int no_rope_every = 0;     // counting from 1, each layer whose number is a multiple of this has no RoPE; 0: none

    Heads heads() const { return {num_heads, num_kv_heads, head_size}; }
    int window_of(int layer) const {
        const bool full = full_attention_every > 0 && (num_layers - 1 - layer) % full_attention_every == 0;
        return window == 0 || full ? kNoWindow : window;
    }
    bool skips_rope(int layer) const { return no_rope_every > 0 && (layer + 1) % no_rope_every == 0; }
    bool shifts_keys(int layer) const { return key_shift && (num_layers - 1 - layer) % 4 == 0; }
    int value_tables() const { return std::min(value_embeddings, (num_layers + 1) / 2); }
    int value_table_of(int layer) const {  // -1: none
        const int back = num_layers - 1 - layer;
        return back % 2 == 0 && back / 2 < value_embeddings ? back / 2 : -1;
    }
};

// ---- The tensor table

// The first 16 are llm.c's, in the order of its files.
// clang-format off
enum TensorId {
    WTE, WPE, LN1W, LN1B, QKVW, QKVB, ATTPROJW, ATTPROJB, LN2W, LN2B, FCW, FCB, FCPROJW, FCPROJB, LNFW, LNFB, HEADW,
    QKNORMW, VALUEW, NUM_TENSORS
};
// clang-format on

// The role decides the initial values and weight decay, which touches all but biases and the norms' weights.
enum class TensorRole {
    Vocabulary,  // (Vp,cols), of which V rows are real
    Positions,
    Gain,
    Bias,
    Matrix,          // (out,in)
    ResidualMatrix,  // a matrix that writes into the residual stream, and so starts smaller
};

// `layers` arrays of (rows,cols), one after another from `offset` in the flat parameter vector.
struct TensorSpec {
    TensorId id;
    const char* name;  // in our own model files, so it never changes
    TensorRole role;
    int64_t layers, rows, cols;  // layers is 0 where the configuration has no such tensor
    int64_t offset = 0;

    int64_t layer_size() const { return rows * cols; }
    int64_t size() const { return layers * layer_size(); }
    bool is_block_matrix() const { return role == TensorRole::Matrix || role == TensorRole::ResidualMatrix; }
    bool is_packed() const { return is_block_matrix() || id == HEADW; }  // only GEMMs read it
    bool decays() const { return role != TensorRole::Gain && role != TensorRole::Bias; }
};

using TensorTable = std::array<TensorSpec, NUM_TENSORS>;
TensorTable tensor_table(const ModelConfig& config);
inline int64_t parameter_count(const TensorTable& table) { return table.back().offset + table.back().size(); }

// One layer of a tensor within a flat vector; null where the table has no such tensor or layer.
template <class T>
T* slice(const DeviceVector& flat, const TensorSpec& tensor, int layer = 0) {
    return layer >= 0 && layer < tensor.layers ? flat.as<T>() + tensor.offset + layer * tensor.layer_size() : nullptr;
}

// LoRA freezes the weights, and trains an adapter that adds (alpha / rank) * B A to matrices of the blocks.
struct LoraConfig {
    static constexpr int kMaxRank = 4096;

    int rank = 0;  // 0: none, and all weights are trained
    float alpha = 0;
    unsigned targets = ~0u;                  // which matrices; model/adapter.h reads their names
    std::string base{}, base_fingerprint{};  // of the frozen weights, for the adapter's files
    // Int8 and Int4 quantise the blocks' frozen matrices, as QLoRA does. An adapter's files do not record it.
    WeightFormat frozen_format = WeightFormat::Native;

    float scale() const { return alpha / static_cast<float>(rank); }
    bool quantised() const { return rank > 0 && frozen_format != WeightFormat::Native; }
};

// What a run trains, and so how its gradients and the optimizer's state are laid out. Without LoRA that is the tensor
// table. With it, a layer of an adapted matrix stands for its adapter (ops/lora_shape.h), and no other tensor has
// layers.
TensorTable trained_table(const ModelConfig& config, const LoraConfig& lora);

// ---- Weights

struct NetworkWeights;

// PackedOnly leaves the blocks' matrices and an untied head out of `tensors` and `params`. See load_packed.
// Quantised LoRA leaves out the blocks' matrices alone.
enum class MatrixStorage { InParams, PackedOnly };

class Model {
  public:
    // All weights start as zero.
    explicit Model(const ModelConfig& config, LoraConfig lora = {}, MatrixStorage storage = MatrixStorage::InParams);
    ~Model();

    // For inference only, after the weights are written and before a Runner or Decoder is made.
    // The matrices in `params` cannot be read afterwards.
    void pack(WeightFormat format);
    // Gives the model one of the matrices that it leaves out, from (rows,cols) of floatX.
    void pack(WeightFormat format, TensorId id, int layer, const DeviceVector& matrix);
    // Whether the back end keeps its own copy of matrices in this format. It is an Error if it lacks the format.
    static bool packs(WeightFormat format);
    const NetworkWeights& network() const { return *network_; }
    NetworkWeights& network() { return *network_; }

    const ModelConfig config;
    const TensorTable tensors;
    DeviceVector params;  // floatX

    // Only a Runner applies the adapter. For a Decoder, see Runner::with_adapter_merged.
    const LoraConfig lora;
    const TensorTable trained_tensors;
    DeviceVector adapter;  // floatX; empty without LoRA
    DeviceVector& trained() { return lora.rank > 0 ? adapter : params; }
    const DeviceVector& trained() const { return lora.rank > 0 ? adapter : params; }

  private:
    DeviceVector position_table_;  // RoPE's angles or ALiBi's slopes
    std::unique_ptr<NetworkWeights> network_;
};

// ---- Batches of B sequences of T tokens

// The processes that train one model together, each on its own batches. comm.h joins them.
struct Ranks {
    int own = 0, count = 1;
    bool sharded = false;  // ZeRO-1: each keeps the optimizer's state for its share of the parameters alone
    // A share is a slice of every layer instead of one run of the parameters, so that each bucket of gradients is a
    // reduce-scatter. The trainer shards this way. plan_update in model/update_plan.h lists a rank's runs.
    bool interleaved = false;
    bool bf16_gradients = false;  // they travel, and are summed over the ranks, in bf16
};

// What FP8 training multiplies in FP8: a block's QKV and MLP matrices, or attention's projection and the head as well.
enum class Fp8Scope { Wide, All };

// How one block's activations are brought into e4m3's range. model/fp8_scales.h chooses these for trained weights.
struct Fp8Scales {
    bool qkv = true, attproj = true;  // false: its input does not fit, so the matrix stays in floatX
    float mlp = 1;                    // a power of two that multiplies the activation; 0: both matrices stay in floatX
};

struct BatchPlan {
    int B = 4, T = 1024;
    bool training = false;
    // What the backward pass computes again instead of keeping: 0 nothing, 1 the MLP's activation, 2 the norms'
    // outputs too, 3 the whole block. The results are the same bits.
    int recompute = 0;
    bool master_weights = true;  // keep fp32 weights beside narrower ones
    int micro_batches = 1;       // per step and rank
    Optimizer optimizer = Optimizer::AdamW;
    Ranks ranks{};
    float dropout = 0;       // of the embeddings and of each branch that joins the residual stream, in training steps
    float target_share = 1;  // the share of targets that are not negative, over all of the data
    bool fp8 = false;        // see model/fp8_network.h
    Fp8Scope fp8_scope = Fp8Scope::Wide;
    MuonIteration muon_iteration = MuonIteration::Jordan;
    bool sampled_softmax = false;  // makes room for an Approximation's
    LoraConfig lora{};             // the model's
    bool packed = false;           // sequences hold several examples; see Runner
    // Above 0, the loss is DPO's, as ops/dpo.h has it. It needs `packed`, and target_share then counts pairs.
    float dpo_beta = 0;
    LossScaleRule loss_scaling{};  // of an FP16 build
};

// Ways to make a training step cheaper that leave the model as it is. A run drops them before its end.
struct Approximation {
    // Sampled softmax: the loss is over the micro-batch's targets, filled up with other tokens to this share of the
    // vocabulary. See model/training_head.h.
    float vocabulary_share = 1;
    // Attention sees only this many keys, except in the last layer and in every fourth before it.
    int window = kNoWindow;
};

// The device memory that a Model and a Runner need together. It allocates nothing.
size_t memory_needed(const ModelConfig& config, const BatchPlan& plan);

// Everything that a resumed run needs besides the weights. The vectors are fp32, in the order of trained_table.
struct OptimizerState {
    int64_t first = 0;    // the parameter that they start at: a sharded rank's hold only its share, run after run
    DeviceVector m, v;    // Muon keeps its momentum in m, and leaves its part of v zero
    DeviceVector master;  // empty without master weights, and in FP32, where the weights are their own masters
    uint64_t rounding_rng = 13371337, rounding_rng_before_update = 13371337;
    LossScale loss_scale{};
};

// inputs and targets are B * T ids. A negative target is left out of the loss, but counts in mean_loss's divisor. A
// step divides by the targets that target_share expects of it, so that each weighs the same in whichever step it falls.
//
// With a packed plan, `positions` (B,T) start at 0 for each example, which then sees none of the others. Null makes
// each sequence one example.
class Runner {
  public:
    // Master weights start as copies of the model's. DPO's reference is by default the model without its adapter.
    Runner(Model& model, const BatchPlan& plan, const Model* reference = nullptr);
    ~Runner();
    const BatchPlan& plan() const;

    float mean_loss(const int* inputs, const int* targets, const int* positions = nullptr);  // DPO's needs them
    std::vector<float> token_losses(const int* inputs, const int* targets, const int* positions = nullptr);  // (B,T)
    std::vector<float> logits(const int* inputs);                                                            // (B,T,V)

    // A training step is `accumulate` for each micro-batch in turn, from 0, and then `update`.
    // The seed is for dropout, for sampled softmax, and for rounding trained weights to FP8.
    void accumulate(const int* inputs, const int* targets, int micro_batch, uint32_t seed = 0,
                    const Approximation& approximation = {}, const int* positions = nullptr);
    // Waits for the step's loss and gradient norm. Only needed to decide whether to update at all.
    StepTotals totals();
    // Clips and applies the gradient, unless the loss or the norm is not finite. Waits, and returns both.
    // An FP16 build adjusts its loss scale here, and so needs the call after an overflow too.
    StepTotals update(const UpdateRule& rule);

    const DeviceVector& gradients() const;  // unclipped; whole and unscaled after the last micro-batch
    OptimizerState& optimizer();
    // Sets the model's weights to the bits that the last update rounded the master weights to.
    void restore_weights_from_master();
    // While `use` runs, the model's own weights include its adapter, if it has one. Only a Decoder may read them then.
    // If they are quantised, the Decoder must have been made within such a call too.
    void with_adapter_merged(const std::function<void()>& use);

    // Evaluates a batch, and after each block shows `visit` the input (B * T,columns) of each of its four matrices.
    // That is floatX in device memory.
    using InputVisitor = std::function<void(int layer, TensorId matrix, const void* input)>;
    void visit_matrix_inputs(const int* inputs, const int* positions, const InputVisitor& visit);
    // For trained weights: one for each block. It must come before the first step.
    void set_fp8_scales(const std::vector<Fp8Scales>& scales);

  private:
    struct State;
    std::unique_ptr<State> state_;
};

// ---- Decoding

struct DecoderPlan {
    int slots = 1;     // sequences held at once
    int capacity = 0;  // positions per sequence, at most max_seq_len
    // Above 0, the slots share a pool of this many pages of kPagePositions, which must be enough for one sequence.
    // Otherwise each slot has a cache of its own for its whole capacity.
    int pages = 0;
    // The token budget: the rows of one pass, which bound the activations. Longer prompts are read in several.
    int pass_rows = 4096;
    // With pages: rounds a pass's rows up to a few sizes, so that warm_up can prepare them all. It is for a GPU, which
    // takes milliseconds to record a graph or to plan a GEMM of a new shape.
    bool padded = false;
    int fused_rows = -1;  // the most sequences for a GPU's fused decoder; -1: as many as it is the faster way for

    int pages_per_slot() const { return (capacity + kPagePositions - 1) / kPagePositions; }
};

// The device memory that a Model and a Decoder need together.
size_t memory_needed(const ModelConfig& config, const DecoderPlan& plan);

// A sequence whose slot holds positions 0 to position - 1, and whose newest token has not been through the model.
struct Sequence {
    int slot = 0, position = 0, token = 0;
    SamplingRule rule;
};

class Decoder {
  public:
    Decoder(const Model& model, const DecoderPlan& plan);
    ~Decoder();

    // Starts a sequence in a slot: all of the prompt but its last token goes into the cache.
    // `on_logits`, if given, is called with the V logits that follow each of those tokens, in order.
    using LogitsVisitor = std::function<void(const float* logits)>;
    Sequence prefill(int slot, const std::vector<int>& prompt, const SamplingRule& rule,
                     const LogitsVisitor& on_logits = {});
    // Draws `steps` tokens for each sequence and advances it. Returns them as (sequences, steps).
    // Each position + steps must be within the capacity.
    std::vector<int> extend(std::vector<Sequence>& sequences, int steps);
    // The V logits that the last `extend` drew the last token of sequences[index] from.
    std::vector<float> logits(int index) const;

    // ---- What those are made of, for a scheduler

    // Positions `begin` to end - 1 of a prompt, for a slot that holds the earlier ones or gets them in the same call.
    // A slot that is given pages which are already filled needs a part that ends where they do, if only an empty one.
    struct PromptPart {
        int slot;
        const int* tokens;  // from position 0
        int begin, end;
        LogitsVisitor on_logits{};
    };
    // The tokens of prompts that a call takes beside this many sequences.
    int prompt_room(int sequences) const;
    // Starts `extend`, and does not wait for it. The parts go through the model in the same pass as the first step, so
    // one may end just before a sequence's token. There may be no sequences.
    void launch(const std::vector<Sequence>& sequences, int steps, const std::vector<PromptPart>& parts = {});
    // Waits for that, and ends as `extend` does. It takes the same sequences.
    std::vector<int> collect(std::vector<Sequence>& sequences);
    // The pages that hold a slot's positions, in order, from the next `launch` on. Slots may share full ones.
    void set_pages(int slot, const std::vector<int>& pages);
    // Runs the kernels once, and with padding at every size. It overwrites the cache.
    void warm_up();

  private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace llmc
