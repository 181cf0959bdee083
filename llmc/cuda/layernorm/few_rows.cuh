// The forward pass for decoding, where there are no more rows than SMs. Bandwidth is then beside the point: the time
// is the latency of one trip to memory and of the reductions, so the kernel makes that trip only once.
//
// Tile      One block of at most 8 warps for each row, with kPacks packs of it in each thread.
// Pipeline  Under programmatic dependent launch (PDL), prefetch the row and the parameters into L2 while the previous
//           kernel ends. Then issue every 128-bit load, of weight and bias too, before using any. The rest is
//           straight-line code: a pack beyond the row is masked rather than branched round.
// Barriers  One __syncthreads for each reduction: two for LayerNorm and one for RMSNorm.
//
// It sums in the order of forward.cuh, so a row has the same bits in both.
#pragma once

#include "llmc/cuda/layernorm/row_math.cuh"

namespace llmc::cuda::norm {

// RowGroup's sums, for a block that is one group. Every thread reads all the warps' sums and adds them in the order of
// the butterfly, which takes less time than three more shuffles.
class BlockGroup {
  public:
    struct alignas(16) Slots {
        float values[3][kFewRowsWarps];  // one set for each sum that a row needs
    };

    LLMC_DEVICE explicit BlockGroup(Slots& slots) : slots_(slots) {
        // Each warp writes its own slots later, so only those of absent warps are cleared.
        if (threadIdx.x < 3 * kFewRowsWarps && threadIdx.x % kFewRowsWarps >= blockDim.x / kWarpSize) {
            slots_.values[threadIdx.x / kFewRowsWarps][threadIdx.x % kFewRowsWarps] = 0;
        }
    }

    LLMC_DEVICE float sum(float value) {
        store(0, warp_tree(value));
        __syncthreads();
        return total(0);
    }
    LLMC_DEVICE float2 sum(float x, float y) {
        x = warp_tree(x);
        y = warp_tree(y);
        store(1, x);
        store(2, y);
        __syncthreads();
        return {total(1), total(2)};
    }

  private:
    static LLMC_DEVICE float warp_tree(float value) {
#pragma unroll
        for (int distance = 1; distance < kWarpSize; distance *= 2)
            value += __shfl_xor_sync(kAllLanes, value, distance);
        return value;
    }
    LLMC_DEVICE void store(int set, float value) {
        if (threadIdx.x % kWarpSize == 0) slots_.values[set][threadIdx.x / kWarpSize] = value;
    }
    LLMC_DEVICE float total(int set) const {
        static_assert(kFewRowsWarps == 8);
        const Floats<8> v = load_floats<8>(slots_.values[set]);
        return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
    }

    Slots& slots_;
};

// For the plain form (is_plain_form in plan.h). The first `threads` of the block hold the row.
template <class T, int kPacks, NormKind kKind>
LLMC_DEVICE void few_rows_forward(const NormForward& a, int threads, float inverse_width, BlockGroup& group) {
    constexpr int kPack = Packed128<T>::size;
    constexpr bool kLayer = kKind == NormKind::Layer;
    const int64_t row = blockIdx.x;
    const T* inp = static_cast<const T*>(a.inp) + a.layout.offset(row);
    const T* residual = static_cast<const T*>(a.residual) + (a.residual ? row * a.C : 0);
    const T *weight = static_cast<const T*>(a.weight), *bias = static_cast<const T*>(a.bias);

    // A pack beyond the row reads column 0, adds nothing and is not stored.
    unsigned column[kPacks];
    bool held[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; k++) {
        column[k] = (threadIdx.x + k * threads) * kPack;
        held[k] = static_cast<int>(threadIdx.x) < threads && column[k] < a.C;
        column[k] = held[k] ? column[k] : 0;
        prefetch_l2(inp + column[k]);
        prefetch_l2(weight + column[k]);
        if (kLayer) prefetch_l2(bias + column[k]);
        if (residual) prefetch_l2(residual + column[k]);
    }
    pdl_wait();

    // All the loads are in flight together, so their latencies overlap.
    Packed128<T> x[kPacks], w[kPacks], b[kPacks], r[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; k++) x[k] = load_once(inp + column[k]);
#pragma unroll
    for (int k = 0; k < kPacks; k++) {
        if (residual) r[k] = load_once(residual + column[k]);
    }
#pragma unroll
    for (int k = 0; k < kPacks; k++) {
        w[k] = load_once(weight + column[k]);
        if (kLayer) b[k] = load_once(bias + column[k]);
    }
    if (residual) {
#pragma unroll
        for (int k = 0; k < kPacks; k++) {
            x[k] = add(x[k], r[k]);
            if (a.sum && held[k]) store128(static_cast<T*>(a.sum) + row * a.C + column[k], x[k]);
        }
    }

    // Adding -0 changes no bit of a sum, not even the sign of a zero.
    const auto sum_packs = [&](auto sums_of) {
        float2 total = {-0.0f, -0.0f};
#pragma unroll
        for (int k = 0; k < kPacks; k++) {
            const float2 sums = sums_of(floats_of(x[k]), kPack);
            total += float2{held[k] ? sums.x : -0.0f, held[k] ? sums.y : -0.0f};
        }
        return total;
    };
    const Statistics statistics = kLayer ? layer_statistics(a.eps, inverse_width, group, sum_packs)
                                         : rms_statistics(a.eps, inverse_width, group, sum_packs);
#pragma unroll
    for (int k = 0; k < kPacks; k++) {
        const auto biases = kLayer ? floats_of(b[k]) : filled<kPack>(kNoBias);
        const Packed128<T> y = pack_of<T>(affine(floats_of(x[k]), statistics, floats_of(w[k]), biases));
        if (held[k]) store128(static_cast<T*>(a.out) + row * a.C + column[k], y);
    }
    if (threadIdx.x == 0) save_statistics(a, row, statistics);
}

template <class T, int kPacks>
__global__ void __launch_bounds__(kFewRowsWarps* kWarpSize, 1)
    few_rows_kernel(const NormForward a, int threads, float inverse_width) {
    __shared__ BlockGroup::Slots slots;
    pdl_launch_dependents();
    BlockGroup group(slots);
    if (a.kind == NormKind::Layer) {
        few_rows_forward<T, kPacks, NormKind::Layer>(a, threads, inverse_width, group);
    } else {
        few_rows_forward<T, kPacks, NormKind::Rms>(a, threads, inverse_width, group);
    }
}

}  // namespace llmc::cuda::norm
