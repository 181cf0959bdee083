// Cuts a GEMM into blocks and hands them to the threads.
#include "llmc/cpu/gemm.h"

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/cpu/threads.h"

namespace llmc::cpu {
namespace {

// kDepth columns of this many rows of a stay in a 512 KB L2 while the panels pass.
constexpr int kMaxBlockRows = 44 * kTileRows, kMaxBlockPanels = 12;
// Copying an element of an operand takes as long as this many multiply-adds.
constexpr double kCopyCost = 8;
// oneDNN orders its sums by the shape it is given, so its blocks must not depend on the threads.
constexpr Block kOneDnnBlock{0, 0, 256, 6 * kPanel};
// Fewer rows are a decoding step, whose bits must not depend on the batch.
constexpr int kMinOneDnnRows = 128;
// The least work worth handing to another thread, in multiply-adds. Reading a weight counts as 8 rows of them.
constexpr int64_t kMinTaskWork = 1 << 18, kRowsPerRead = 8;

// Packed weights need no copying, so blocks can be narrow, which balances the threads best.
Block choose_packed_block(const Gemm& gemm) {
    const int64_t rows = round_up(ceil_div(gemm.M, ceil_div(gemm.M, kMaxBlockRows)), kTileRows);
    const int64_t panels = ceil_div(kMinTaskWork, std::max(gemm.M, kRowsPerRead) * gemm.K * kPanel);
    return {0, 0, static_cast<int>(rows), static_cast<int>(panels) * kPanel};
}

}  // namespace

Block choose_block(int64_t M, int64_t N, int threads) {
    Block best{};
    double least = 0;
    const int64_t fewest = ceil_div(M, kMaxBlockRows);
    for (int64_t strips = fewest; strips < fewest + threads; strips++) {
        const int rows = static_cast<int>(round_up(ceil_div(M, strips), kTileRows));
        for (int cols = kPanel; cols <= kMaxBlockPanels * kPanel; cols += kPanel) {
            const double height = std::min<int64_t>(rows, M), width = std::min<int64_t>(cols, N);
            const double rounds = ceil_div(ceil_div(M, rows) * ceil_div(N, cols), threads);
            const double cost = rounds * (height * width + kCopyCost * (height + width));
            if (best.rows == 0 || cost < least) best = {0, 0, rows, cols}, least = cost;
        }
    }
    return best;
}

void run_gemm(const Gemm& gemm, Epilogue epilogue) {
    if (gemm.M == 0 || gemm.N == 0) return;
    void (*multiply)(const Gemm&, const Block&);
    Block size;
    if (gemm.panels != nullptr) {
        if (gemm.panels->isa != active_isa())
            fail("a matrix packed for %s cannot be read by the %s kernels", name_of(gemm.panels->isa),
                 name_of(active_isa()));
        multiply = LLMC_FOR_ISA(packed_block);
        size = choose_packed_block(gemm);
    } else if (gemm.M >= kMinOneDnnRows && uses_onednn()) {
        multiply = onednn_block;
        size = kOneDnnBlock;
    } else {
        const int64_t tasks = std::max(gemm.M, kRowsPerRead) * gemm.N * gemm.K / kMinTaskWork;
        multiply = LLMC_FOR_ISA(gemm_block);
        size = choose_block(gemm.M, gemm.N, static_cast<int>(std::clamp<int64_t>(tasks, 1, thread_count())));
    }
    const int64_t across = ceil_div(gemm.N, size.cols);
    parallel_for(ceil_div(gemm.M, size.rows) * across, [&](int64_t task) {
        const int64_t row = task / across * size.rows, col = task % across * size.cols;
        const Block block{row, col, static_cast<int>(std::min<int64_t>(size.rows, gemm.M - row)),
                          static_cast<int>(std::min<int64_t>(size.cols, gemm.N - col))};
        multiply(gemm, block);
        if (epilogue.function != nullptr) epilogue.function(epilogue.context, block);
    });
}

}  // namespace llmc::cpu
