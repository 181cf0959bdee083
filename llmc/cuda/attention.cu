// The attention ops for floatX.
#include "llmc/attention.cuh"
#include "llmc/cuda/attention/qk_norm.cuh"
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/fp8/casts.cuh"
#include "llmc/ops/kernel_choice.h"
#include "llmc/ops/key_shift.h"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

cuda::AttentionKernels best_kernels() {
    const bool exact = dtype_of<floatX> == DType::FP32 && !cuda::tf32_allowed();
    return exact ? cuda::AttentionKernels::Simt : cuda::AttentionKernels::Sm90;
}

void note_kernels(const cuda::Attention<floatX>& job) {
    switch (cuda::kernels_for(job, best_kernels())) {
        case cuda::AttentionKernels::Sm90: return note_kernel("attention", "wgmma");
        case cuda::AttentionKernels::Sm80: return note_kernel("attention", "mma.sync");
        case cuda::AttentionKernels::Simt: break;
    }
    const char* why = cuda::device_limits().arch < cuda::sm80_attention::kLeastArch<floatX>
                          ? "its faster kernels need sm_80 or later, or a build with PRECISION=FP16"
                          : "its faster kernels take heads of 32, 64, 80, 96 or 128";
    note_kernel("attention", "SIMT", best_kernels() == cuda::AttentionKernels::Simt ? nullptr : why);
}

// A warp takes a sequence, 32 positions at a time. A ballot tells each lane of the nearest opener among those, and the
// last one is carried on. One sweep forward finds each position's first, and one back its last.
__global__ void find_documents_kernel(Documents documents, const int* tokens, int opener) {
    const int T = documents.length, lane = threadIdx.x;
    DocumentSpan* spans = documents.spans + int64_t{blockIdx.x} * T;
    tokens += int64_t{blockIdx.x} * T;
    const auto openers_from = [&](int start) {
        return static_cast<unsigned>(
            __ballot_sync(cuda::kAllLanes, start + lane < T && tokens[start + lane] == opener));
    };
    for (int start = 0, carried = 0; start < T; start += 32) {
        const unsigned openers = openers_from(start), so_far = openers & (~0u >> (31 - lane));
        if (start + lane < T) spans[start + lane].first = so_far ? start + 31 - __clz(so_far) : carried;
        if (openers) carried = start + 31 - __clz(openers);
    }
    for (int start = (T - 1) / 32 * 32, carried = T - 1; start >= 0; start -= 32) {
        const unsigned openers = openers_from(start), later = openers & (~1u << lane);
        if (start + lane < T) spans[start + lane].last = later ? start + __ffs(later) - 2 : carried;
        if (openers) carried = start + __ffs(openers) - 2;
    }
}

template <class Piece>
__global__ void key_shift_kernel(KeyShift job) {
    const int64_t i = cuda::global_thread() * (sizeof(Piece) / sizeof(floatX));
    if (i < job.still.count()) job.move<Piece>(i);
}

}  // namespace

void run_key_shift(const KeyShift& job) {
    constexpr int kPacket = cuda::x128::size;
    profile::mark_pass("key shift", 2 * job.still.count());
    const bool packed = job.still.run() % kPacket == 0 && cuda::aligned16(job.qkv, job.dense, job.cache.keys);
    const cuda::Launch how = cuda::thread_per_item(job.still.count() / (packed ? kPacket : 1), cuda::stream());
    cuda::launch(packed ? key_shift_kernel<uint4> : key_shift_kernel<floatX>, how, job);
}

void find_documents(Documents documents, const int* tokens, int opener, int B) {
    cuda::launch(find_documents_kernel, {static_cast<unsigned>(B), 32, 0, cuda::stream()}, documents, tokens, opener);
}

void qk_norm_forward(floatX* qkv, QkStats stats, const QkTransform& transform, const int* positions, const Heads& heads,
                     int B, int T) {
    profile::mark_pass("QK-norm", int64_t{2} * B * T * (heads.NH + heads.NKV) * heads.HS);
    cuda::qk_norm_forward(qkv, {transform, stats, positions, heads, int64_t{B} * T, T}, cuda::stream());
}

void rope_forward(floatX* qkv, const float* table, const int* positions, const Heads& heads, int B, int T) {
    profile::mark_pass("rotary positions", int64_t{2} * B * T * (heads.NH + heads.NKV) * heads.HS);
    cuda::rope(qkv, table, positions, heads, B, T, 1.0f, cuda::stream());
}

void attention_forward(floatX* out, float* lse, const floatX* qkv, const Heads& heads, int B, int T, e4m3* out8) {
    profile::mark_attention("attention", 2, heads, B, T);
    cuda::Attention<floatX> job(qkv, out, lse, heads, B, T);
    job.out8 = out8;
    note_kernels(job);
    cuda::attention_forward(job, best_kernels(), cuda::stream());
    if (out8 == nullptr || cuda::takes_sm90(job, best_kernels())) return;
    cuda::fp8::cast(Fp8Out<e4m3>{out8}, out, int64_t{B} * T * heads.out_width(), cuda::stream());
}

// Hopper's kernels undo the usual transforms, sum the columns and write FP8 as they store a gradient. Otherwise each of
// those is a pass.
void attention_backward(const AttentionBackward& op) {
    const Heads& heads = op.heads;
    const QkTransform& transform = op.transform;
    const cudaStream_t stream = cuda::stream();
    profile::mark_attention("attention backward", 5, heads, op.B, op.T);
    cuda::Attention<floatX> job(op.qkv, const_cast<floatX*>(op.out), const_cast<float*>(op.lse), heads, op.B, op.T);
    job.dout = op.dout;
    job.dqkv = op.dqkv;
    const cuda::AttentionWorkspace at(heads, op.B, op.T);
    char* const workspace = static_cast<char*>(cuda::scratch(at.bytes));
    void* const band_sums = workspace + at.band_sums;

    const bool is_usual = transform.norm != QkNorm::Learned && (transform.rope_frequencies || !transform.rope_table);
    if (is_usual && cuda::takes_sm90(job, best_kernels())) {
        const float* rstd = transform.norm == QkNorm::Fixed ? op.stats.rstd : nullptr;
        cuda::attention_backward(job, best_kernels(), workspace, stream,
                                 {transform.rope_frequencies, rstd, op.dqkv8, op.dbias != nullptr});
        const auto* warp_sums = reinterpret_cast<const float*>(workspace + at.sm90.column_sums);
        if (op.dbias) cuda::bias_backward(op.dbias, warp_sums, at.sm90.sum_rows, heads.qkv_width(), band_sums, stream);
        return;
    }
    cuda::attention_backward(job, best_kernels(), workspace, stream);
    qk_transform_backward(op);
}

void qk_transform_backward(const AttentionBackward& op) {
    const Heads& heads = op.heads;
    const QkTransform& transform = op.transform;
    const int64_t N = int64_t{op.B} * op.T;
    const cudaStream_t stream = cuda::stream();
    const cuda::AttentionWorkspace at(heads, op.B, op.T);
    void* const band_sums = cuda::scratch(at.bytes - at.band_sums);
    if (transform.norm != QkNorm::None) {
        profile::mark_pass("QK-norm backward", 3 * N * (heads.NH + heads.NKV) * heads.HS);
        cuda::qk_norm_backward(op.dqkv, op.dgains, op.qkv, {transform, op.stats, nullptr, heads, N, op.T}, band_sums,
                               stream);
    } else if (transform.rope_table) {
        cuda::rope(op.dqkv, transform.rope_table, nullptr, heads, op.B, op.T, -1.0f, stream);
    }
    if (op.dbias) cuda::bias_backward(op.dbias, op.dqkv, N, heads.qkv_width(), band_sums, stream);
    if (op.dqkv8.data) cast_gradient(op.dqkv8, op.dqkv, N * heads.qkv_width());
}

}  // namespace llmc
