// GEMMs on all threads. On our own kernels an element of the result is summed in an order that depends on K alone, so
// neither the blocks nor the other rows change its bits.
#pragma once

#include <string>

#include "llmc/cpu/isa.h"
#include "llmc/ops/types.h"

namespace llmc::cpu {

inline constexpr int kPanel = 64;    // columns of the right operand that are laid out together
inline constexpr int kDepth = 256;   // terms of a sum that are added in registers
inline constexpr int kGroup = 16;    // inputs whose Int4 weights share a scale
inline constexpr int kInt4Run = 64;  // and whose scales share a word
inline constexpr int kTileRows = 6;  // rows of the result in registers

struct Operand {
    const float* data;
    bool transposed;  // stored with rows and columns swapped
};

// A right operand (K,N), packed into panels (K,kPanel), the last padded with zeros.
//
// An Int8 weight is means[k] + spreads[k] * scales[k / kDepth][n] * values[k][n], where means[k] and spreads[k] are the
// mean and standard deviation of the weights of input k. Trained models have a few inputs that are a hundred times the
// rest, whose weights hardly differ between outputs. Unless those are standardised so, rounding them costs GPT-2 over
// 1% of its perplexity.
//
// An Int4 weight has one more factor, the signed byte group_scales[k / kGroup][n], and its value is from -8 to 7. A
// 32-bit word holds 8 values or 4 group scales of one column, the first in the low bits. K is padded to kInt4Run.
// Its spreads are the square roots of the deviations: on SmolLM2-360M that gave a KL divergence from fp32 of 0.105,
// against 0.119 with the deviations and 0.111 with no spreads.
struct Panels {
    WeightFormat format;
    Isa isa;  // that laid them out
    void* values;
    float* scales;           // in panels too
    float *means, *spreads;  // (K)
    uint32_t* group_scales;  // in panels
};

// c (M,N) = a (M,K) * b (K,N), plus either the bias or what c holds.
struct Gemm {
    float* c;
    Operand a, b;
    int64_t M, N, K;
    const float* bias = nullptr;  // (N)
    bool accumulate = false;
    const Panels* panels = nullptr;  // read instead of b; a must not be transposed
    // With integer panels, a holds the inputs times the spreads, and these (M) their dot products with the means.
    const float* row_offsets = nullptr;
};

// A part of c. `col` is a multiple of kPanel.
struct Block {
    int64_t row, col;
    int rows, cols;
};

// Work on a finished block while it is still in cache.
struct Epilogue {
    void (*function)(const void* context, const Block& block) = nullptr;
    const void* context = nullptr;

    Epilogue() = default;
    template <class Body>
    explicit Epilogue(const Body* body)
        : function([](const void* self, const Block& block) { (*static_cast<const Body*>(self))(block); }),
          context(body) {}
};

void run_gemm(const Gemm& gemm, Epilogue epilogue = {});

// The rows and columns of the blocks that keep this many threads busiest for the least copying.
Block choose_block(int64_t M, int64_t N, int threads);

// Who multiplies matrices that are not packed: our kernels on AVX2 and AVX-512, where they measure faster, and oneDNN
// elsewhere if the build has it. LLMX_MATMUL=onednn or =llmx overrides that.
bool uses_onednn();
std::string onednn_version();
void onednn_block(const Gemm& gemm, const Block& block);

// clang-format off
LLMC_PER_ISA(
    void gemm_block(const Gemm& gemm, const Block& block);
    // Runs independent multiply-adds in registers, and returns how many operations they were.
    double run_multiply_adds();

    // From weight (N,K): the means and spreads of up to kPanel inputs from `first`, and then each panel.
    void measure_inputs(const Panels& panels, int64_t first, const float* weight, int64_t N, int64_t K);
    void pack_panel(const Panels& panels, int64_t panel, const float* weight, int64_t N, int64_t K);
    void unpack_panel(float* weight, const Panels& panels, int64_t panel, int64_t N, int64_t K);
    // Makes one row of a for integer panels, and returns its offset.
    float spread_input(float* a, const float* inp, const Panels& panels, int64_t K);
    void packed_block(const Gemm& gemm, const Block& block);
)
// clang-format on

}  // namespace llmc::cpu
