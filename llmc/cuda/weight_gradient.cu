// The weight gradient for floatX and for FP8: by our stream-K kernel where it pays, and otherwise as any other GEMM.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/fp8/casts.cuh"
#include "llmc/cuda/matmul/sm90_weight_gradient.cuh"
#include "llmc/ops.h"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

namespace stream_k = cuda::sm90_gemm::weight_gradient;

struct WeightGradient {
    float* dweight;
    int64_t N;
    int C, OC;
    bool accumulate;
    float scale;

    template <class Wide, class Narrow>
    void stream_k_in_fp8(const Wide* wide, int rows, const Narrow* narrow, int columns, bool out_transposed) const {
        const stream_k::Launcher<Wide, Narrow> launcher(N, rows, columns);
        char* workspace = static_cast<char*>(cuda::scratch(launcher.workspace_bytes() + N * columns));
        auto* narrow_t = reinterpret_cast<Narrow*>(workspace + launcher.workspace_bytes());
        cuda::fp8::transpose(narrow_t, narrow, N, columns, cuda::stream());
        launcher.run(dweight, out_transposed, accumulate, scale, wide, narrow_t, workspace, cuda::stream());
    }

    // On an H100, cuBLASLt is as good with few tiles (768x768), and better where they overhang (1600x1600).
    template <int kColumns, class E>
    bool stream_k_in_bf16(const E* wide, int rows, const E* narrow, int columns, bool out_transposed) const {
        const int64_t padded = round_up(rows, stream_k::kSide) * round_up(columns, kColumns);
        const bool is_large =
            10 * padded >= int64_t{stream_k::kSide} * stream_k::kSide * cuda::device_limits().sm_count;
        const bool suits = is_large && 10 * padded <= 11 * int64_t{OC} * C && (OC | C) % 8 == 0;
        if (!suits || !stream_k::pays(N, OC, C) || !cuda::aligned16(dweight, wide, narrow)) return false;
        const stream_k::Launcher<E, E, kColumns> launcher(N, rows, columns);
        void* workspace = cuda::scratch(launcher.workspace_bytes());
        launcher.run(dweight, out_transposed, accumulate, 1.0f, wide, narrow, workspace, cuda::stream());
        return true;
    }

    template <class Gradient>
    void in_fp8(const Gradient* dout, const e4m3* inp) const {
        if (stream_k::pays(N, OC, C))
            return OC >= C ? stream_k_in_fp8(dout, OC, inp, C, false) : stream_k_in_fp8(inp, C, dout, OC, true);
        auto* dout_t = static_cast<Gradient*>(cuda::scratch(N * (OC + C)));
        auto* inp_t = reinterpret_cast<e4m3*>(dout_t + N * OC);
        cuda::fp8::transpose(dout_t, dout, N, OC, cuda::stream());
        cuda::fp8::transpose(inp_t, inp, N, C, cuda::stream());
        cuda::run_gemm({dweight,
                        DType::FP32,
                        {dout_t, false, cuda::Fp8Format::E5M2},
                        {inp_t, false, cuda::Fp8Format::E4M3},
                        DType::BF16,
                        OC,
                        C,
                        N,
                        nullptr,
                        accumulate,
                        1,
                        {scale}});
    }

    template <class E>
    void run(const E* dout, const E* inp,
             const std::conditional_t<dtype_of<E> == DType::BF16, e5m2, void>* dout8) const {
        if constexpr (dtype_of<E> == DType::BF16) {
            if (dout8) return in_fp8(dout8, reinterpret_cast<const e4m3*>(inp));
            if (stream_k_in_bf16<stream_k::kSide>(dout, OC, inp, C, false)) return;
            if (OC >= C ? stream_k_in_bf16<192>(dout, OC, inp, C, false)
                        : stream_k_in_bf16<192>(inp, C, dout, OC, true))
                return;
        }
        cuda::run_gemm({dweight, DType::FP32, {dout, true}, {inp, true}, dtype_of<E>, OC, C, N, nullptr, accumulate});
    }
};

}  // namespace

void matmul_backward_weight(float* dweight, const floatX* dout, const floatX* inp, int64_t N, int C, int OC,
                            bool accumulate, Fp8Out<e5m2> dout8) {
    profile::mark_gemm("weight gradient", N, C, OC, dout8.data != nullptr);
    WeightGradient{dweight, N, C, OC, accumulate, 1.0f / dout8.scale}.run(dout, inp, dout8.data);
}

}  // namespace llmc
