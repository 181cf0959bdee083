// The forward pass of train_gpt2.cu, as the decoder calls it too.
#pragma once

#include "llmc/gpt2.h"
#include "llmc/ops/decode.h"
#include "llmc/ops/dropout.h"

namespace llmc {

class LoraNetwork;

// The tokens of one forward pass: B sequences of T, which are N rows.
struct Pass {
    const int* tokens;  // (B,T)
    int B, T;

    // Training
    float dropout_rate = 0;
    const uint32_t* dropout_seed = nullptr;
    Saved saved = Saved::Input;
    int short_window = kNoWindow;  // an Approximation's

    // Decoding. A prompt (prefill) fills one slot of the KV caches; a step reads them, with T = 1. After its own
    // rows a step may have chunks of prompts, for which its arrays of tokens, positions and slots go on.
    const KvCache* caches = nullptr;  // (L)
    int prompt_slot = 0;
    const DecodeRows* step = nullptr;
    PromptChunks chunks{};
    Documents cached_documents{};  // the slot's for a prompt, and all slots' for a step

    // Fine-tuning
    const int* packed = nullptr;        // (B,T) each token's position in its own example
    const LoraNetwork* lora = nullptr;  // merges each block's matrices before it runs

    int64_t N() const { return int64_t{B} * T; }
    const int* positions() const { return step ? step->positions : nullptr; }  // null: 0 to T - 1
    // Site 0 is the embeddings; block l has 2l + 1 after attention and 2l + 2 after the MLP.
    DropoutMask dropout_at(int site) const { return {dropout_rate, dropout_seed, site}; }
};

struct Activations;
// For up to N rows, with nothing kept for a backward pass.
std::shared_ptr<const Activations> lay_out_inference(Arena& arena, const ModelConfig& config, int64_t N);

// Returns the final norm's output, (N,C), which the head turns into logits.
const floatX* forward(const NetworkWeights& net, const Activations& acts, const Pass& pass);

inline size_t weight_bytes(const ModelConfig& config) { return parameter_count(tensor_table(config)) * sizeof(floatX); }

}  // namespace llmc
