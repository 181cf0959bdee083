// GELU and its gradient as epilogues of the Hopper matrix product. They give the bits of the separate passes.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/matmul/hopper.cuh"

namespace llmc::cuda::hopper_matmul {

struct GeluForward : EpilogueDefaults {
    bf16 *pre, *act;

    LLMC_DEVICE void operator()(State&, const Spot& spot, Packed128<bf16> x, Packed128<bf16>) const {
        const auto activated = Packed128<bf16>::from([&](int i) { return gelu<bf16>(x[i]); });
        if (!spot.inside()) return;
        store128_streaming(pre + spot.index(), x);
        store128(act + spot.index(), activated);
    }
};

struct GeluBackward : EpilogueDefaults {
    static constexpr bool kReadsSide = true;
    struct State {
        float sums[8];
    };
    bf16* side;        // the pre-activations, which become their gradient
    float* warp_sums;  // (ceil(M / 16),N) column sums of that; or null

    LLMC_DEVICE void operator()(State& state, const Spot& spot, Packed128<bf16> dact, Packed128<bf16> x) const {
        const auto gradient = Packed128<bf16>::from([&](int i) {
            const float value = dact[i] * gelu_slope<bf16>(x[i]);
            state.sums[i] = spot.j == 0 ? value : state.sums[i] + value;
            return value;
        });
        if (spot.inside()) store128(side + spot.index(), gradient);
        if (spot.j < 3 || !warp_sums) return;
        WarpStage::store_column_sums(warp_sums + int64_t{spot.warp_row / 16} * spot.N + spot.panel_column(), state.sums,
                                     spot.warp_row < spot.M && spot.column() < spot.N);
    }
};

inline size_t warp_sums_bytes(int64_t M, int64_t N) { return round_up(ceil_div(M, 16) * N * sizeof(float), 256); }
inline size_t gelu_backward_workspace(int64_t M, int N) {
    return warp_sums_bytes(M, N) + column_sums_workspace(ceil_div(M, 16), N);
}

// pre = (the product) * gelu'(pre), and its column sums are added to dbias.
template <class E>
void gelu_backward(const Product& p, E* pre, float* dbias, void* workspace, cudaStream_t stream) {
    float* warp_sums = dbias ? static_cast<float*>(workspace) : nullptr;
    multiply<true>(p, GeluBackward{{}, pre, warp_sums}, stream);
    void* band_sums = static_cast<char*>(workspace) + warp_sums_bytes(p.M, p.N);
    if (dbias) bias_backward(dbias, warp_sums, ceil_div(p.M, 16), static_cast<int>(p.N), band_sums, stream);
}

}  // namespace llmc::cuda::hopper_matmul
