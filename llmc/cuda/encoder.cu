// The embedding ops and dropout, for floatX.
#include "llmc/cuda/common/runtime.h"
#include "llmc/dropout.cuh"
#include "llmc/encoder.cuh"
#include "llmc/ops.h"
#include "llmc/ops/profile.h"

namespace llmc {

void encoder_forward(floatX* out, const int* tokens, const int* positions, const floatX* wte, const floatX* wpe, int B,
                     int T, int C) {
    profile::mark_pass("embedding", int64_t{2} * B * T * C);
    cuda::encoder_forward(out, tokens, positions, wte, wpe, B, T, C, cuda::stream());
}

void encoder_backward(float* dwte, float* dwpe, const floatX* dout, const int* tokens, int B, int T, int C, int) {
    profile::mark_pass("embedding backward", int64_t{B} * T * C);
    void* workspace = cuda::scratch(cuda::encoder_backward_workspace(int64_t{B} * T, C));
    cuda::encoder_backward(dwte, dwpe, dout, tokens, B, T, C, workspace, cuda::stream());
}

void add_value_embeddings(floatX* qkv, const floatX* table, const int* tokens, const Heads& heads, int64_t N) {
    const int width = heads.NKV * heads.HS, stride = heads.qkv_width();
    profile::mark_pass("value embeddings", 3 * N * width);
    const auto run = [&](auto W) {
        const cuda::Launch how = cuda::thread_per_item(N * width / W(), cuda::stream());
        cuda::launch(cuda::add_embeddings_kernel<W(), floatX>, how, qkv + stride - width, stride, table, tokens, N,
                     width);
    };
    cuda::with_span_width<floatX>(run, width | stride, qkv, table);
}

void value_embeddings_backward(float* dtable, const floatX* dqkv, Fp8Out<e5m2> dqkv8, const int* tokens,
                               const Heads& heads, int64_t N) {
    const int width = heads.NKV * heads.HS, stride = heads.qkv_width(), first = stride - width;
    profile::mark_pass("value embeddings backward", N * width);
    void* workspace = cuda::scratch(cuda::encoder_backward_workspace(N, width));
    // With other widths Hopper's attention kernels were not used, and the passes have left the gradient in dqkv too.
    if (dqkv8.data && width % 8 == 0) {
        const cuda::GradientRows<e5m2> rows{dqkv8.data + first, stride, 1.0f / dqkv8.scale};
        return cuda::scatter_add(dtable, rows, tokens, N, width, workspace, cuda::stream());
    }
    cuda::scatter_add(dtable, cuda::GradientRows<floatX>{dqkv + first, stride}, tokens, N, width, workspace,
                      cuda::stream());
}

void add_rows(float* table, const float* rows, const int* ids, int count, int C) {
    profile::mark_pass<float>("add rows", int64_t{3} * count * C);
    const auto run = [&](auto W) {
        const cuda::Launch how = cuda::thread_per_item(int64_t{count} * C / W(), cuda::stream());
        cuda::launch(cuda::add_rows_kernel<W()>, how, table, rows, ids, count, C);
    };
    cuda::with_span_width<float>(run, C, table, rows);
}

void dropout(floatX* out, float* dbias, const floatX* inp, const DropoutMask& mask, int64_t N, int C) {
    profile::mark_pass("dropout", 2 * N * C);
    cuda::dropout(out, dbias, inp, mask, N, C, cuda::scratch(cuda::column_sums_workspace(N, C)), cuda::stream());
}

}  // namespace llmc
