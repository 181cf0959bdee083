// The fused classifier: softmax, cross entropy and their gradient in one kernel, in place on the logits.
//
// The logits are a step's largest tensor, so the aim is one read and one write of them. A persistent block takes a row
// at a time, and makes three passes over it: for its maximum, for its sum of exponentials, and for the gradient. Where
// the row fits in shared memory, all three read it there. A thread starts the cp.async of a packet of the next row as
// soon as it has written that packet's gradient, so the loads overlap the stores. On Hopper, training mostly does
// without this kernel (llmc/cuda/matmul/sm90_softmax.cuh).
#pragma once

#include "llmc/cuda/common/spans.cuh"

namespace llmc::cuda {

template <class E>
struct Classification {
    E* logits;  // (N,Vp)
    float* losses;
    const int* targets;
    float dloss;  // 0: the loss only
    int64_t N;
    int V, Vp;
    float cap = 0;  // 0: none

    LLMC_DEVICE float capped(float logit) const {
        return cap * (dtype_of<E> == DType::FP32 ? tanhf(logit / cap) : tanh_approx(__fdividef(logit, cap)));
    }
};

// A thread only ever reads the packets that it fetched itself, so the staged row needs no barrier.
template <int W, bool kStaged, class E>
__global__ void __launch_bounds__(1024) classifier_kernel(Classification<E> job) {
    E* staged = dynamic_shared<E>();
    const int first = threadIdx.x * W, stride = blockDim.x * W;
    const auto fetch = [&](int64_t n, int column) {
        if (kStaged && n < job.N) copy16_async(staged + column, job.logits + n * job.Vp + column);
    };
    for (int column = first; column < job.Vp; column += stride) fetch(blockIdx.x, column);

    for (int64_t n = blockIdx.x; n < job.N; n += gridDim.x) {
        E* row = job.logits + n * job.Vp;
        const auto read = [&](int column) {
            Span<W> x = load_span<W>((kStaged ? staged : row) + column);
            if (job.cap > 0) {
#pragma unroll
                for (int i = 0; i < W; i++) x[i] = job.capped(x[i]);
            }
            if (column + W > job.V) {
#pragma unroll
                for (int i = 0; i < W; i++) x[i] = column + i < job.V ? x[i] : -INFINITY;
            }
            return x;
        };
        // The target's logit is read now, before the gradient overwrites it.
        const int target = job.targets[n];
        float target_logit = threadIdx.x == 0 && target >= 0 ? to_float(row[target]) : 0.0f;
        if (job.cap > 0) target_logit = job.capped(target_logit);
        commit_copies();
        wait_for_copies<0>();

        float row_max = -INFINITY;
        for (int column = first; column < job.V; column += stride) {
            const Span<W> x = read(column);
#pragma unroll
            for (int i = 0; i < W; i++) row_max = fmaxf(row_max, x[i]);
        }
        row_max = block_max(row_max);

        // The maximum is subtracted so that no exponential overflows.
        float sum = 0.0f;
        for (int column = first; column < job.V; column += stride) {
            const Span<W> x = read(column);
#pragma unroll
            for (int i = 0; i < W; i++) sum += exp2_approx((x[i] - row_max) * kLog2E);
        }
        sum = block_sum(sum);
        if (threadIdx.x == 0) job.losses[n] = target >= 0 ? (row_max - target_logit) + logf(sum) : 0.0f;

        // dlogits = dloss * (softmax - one-hot). The padding reads as -infinity, and so gets zeros.
        const float scale = target >= 0 ? job.dloss / sum : 0.0f;
        for (int column = first; column < job.Vp; column += stride) {
            if (job.dloss != 0.0f) {
                const Span<W> logits = read(column);
                Span<W> x;
#pragma unroll
                for (int i = 0; i < W; i++) x[i] = exp2_approx((logits[i] - row_max) * kLog2E) * scale;
                if (target >= column && target < column + W) {
#pragma unroll
                    for (int i = 0; i < W; i++) x[i] -= column + i == target ? job.dloss : 0.0f;
                }
                if (job.cap > 0) {  // its derivative is 1 - tanh^2
#pragma unroll
                    for (int i = 0; i < W; i++) {
                        const float tanh = fmaxf(__fdividef(logits[i], job.cap), -1.0f);
                        x[i] *= fmaf(-tanh, tanh, 1.0f);
                    }
                }
                store_span(row + column, x);
            }
            fetch(n + gridDim.x, column);
        }
    }
}

// About twelve packets a thread, which leaves room for a second block on an SM at GPT-2's vocabulary.
inline int classifier_threads(int64_t row_bytes) {
    return static_cast<int>(std::min<int64_t>(1024, round_up(ceil_div(row_bytes, 16 * 13), 128)));
}

template <int W, bool kStaged, class E>
void launch_classifier(const Classification<E>& job, int threads, cudaStream_t stream) {
    const auto kernel = classifier_kernel<W, kStaged, E>;
    const size_t shared = kStaged ? job.Vp * sizeof(E) : 0;
    const int64_t resident = int64_t{resident_blocks(kernel, threads, shared)} * device_limits().sm_count;
    launch(kernel, {static_cast<unsigned>(std::min(job.N, resident)), static_cast<unsigned>(threads), shared, stream},
           job);
}

// Takes the first that can do the job: unaligned rows, rows too long for shared memory, or the staged kernel.
template <class E>
void classifier(const Classification<E>& job, cudaStream_t stream) {
    const int64_t row_bytes = int64_t{job.Vp} * sizeof(E);
    const int threads = classifier_threads(row_bytes);
    constexpr int W = Packed128<E>::size;
    if (job.Vp % W != 0 || !aligned16(job.logits)) return launch_classifier<1, false>(job, threads, stream);
    constexpr int kStaticShared = 512;  // the reductions'; GPT-2's row then just fits in 99 KB
    if (row_bytes + kStaticShared > device_limits().shared_per_block)
        return launch_classifier<W, false>(job, threads, stream);
    launch_classifier<W, true>(job, threads, stream);
}

}  // namespace llmc::cuda
