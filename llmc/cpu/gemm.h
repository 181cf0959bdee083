// Matrix products on all threads. On our own kernels an element of the result is summed in an order that depends on
// K alone, so neither the blocks nor the other rows change its bits.
#pragma once

#include <string>

#include "llmc/cpu/isa.h"
#include "llmc/op_types.h"

namespace llmc::cpu {

inline constexpr int kPanel = 64;    // columns of the right factor that are laid out together
inline constexpr int kDepth = 256;   // terms of a sum that are added in registers
inline constexpr int kTileRows = 6;  // rows of the result in registers

struct Factor {
    const float* data;
    bool transposed;  // stored with rows and columns swapped
};

// A right factor (K,N) cut into panels (K,kPanel), the last padded with zeros.
// An Int8 weight is values[k][n] * scales[k / kInt8Group][n], with the scales in panels too.
struct Panels {
    WeightFormat format;
    Isa isa;  // that laid them out
    void* values;
    float* scales;
};
inline constexpr int kInt8Group = 128;

// c (M,N) = a (M,K) * b (K,N), plus either the bias or what c holds.
struct Gemm {
    float* c;
    Factor a, b;
    int64_t M, N, K;
    const float* bias = nullptr;  // (N)
    bool accumulate = false;
    const Panels* panels = nullptr;  // read instead of b; a must not be transposed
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
// elsewhere. LLMX_MATMUL=onednn or =llmx overrides that.
bool uses_onednn();
std::string onednn_version();
void onednn_block(const Gemm& gemm, const Block& block);

LLMC_PER_ISA(void gemm_block(const Gemm& gemm, const Block& block);
             void packed_block(const Gemm& gemm, const Block& block);
             // Fills one panel from the rows of weight (N,K).
             void pack_panel(const Panels& panels, int64_t panel, const float* weight, int64_t N, int64_t K);
             // Runs independent multiply-adds in registers, and returns how many operations they were.
             double run_multiply_adds();)

}  // namespace llmc::cpu
