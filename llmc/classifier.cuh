// The fused classifier: softmax, cross entropy and their gradient in one kernel, in place on the logits.
//
// The logits are a step's largest tensor, so the aim is one read and one write of them. A persistent block takes a row
// at a time, and makes three passes over it: for its maximum, for its sum of exponentials, and for the gradient. Rows
// come into shared memory by cp.async. A row of about GPT-2's length moves on to registers, so that the next one can
// load during the passes. Any other stays, and a packet of the next is fetched as each packet's gradient is written. On
// Hopper, training mostly does without this kernel (llmc/cuda/matmul/sm90_softmax.cuh).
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

// Where the three passes read a row.
enum class RowPlace { Global, Shared, Registers };

// In registers, a thread's packets take 52 of the 128 that each of 512 threads may have. That holds GPT-2's row.
// The loops are then unrolled, and would be too long with the code for a cap.
inline constexpr int kClassifierPackets = 13, kHoldingThreads = 512;

// A thread only ever reads the packets that it fetched itself, so shared memory needs no barrier.
template <int W, RowPlace kPlace, class E>
__global__ void __launch_bounds__(kPlace == RowPlace::Registers ? kHoldingThreads : 1024, 1)
    classifier_kernel(Classification<E> job) {
    E* staged = dynamic_shared<E>();
    const bool caps = kPlace != RowPlace::Registers && job.cap > 0;
    // Calls visit(k, column) for this thread's packets that start below `end`. k is a constant where it is needed.
    const auto each_packet = [first = static_cast<int>(threadIdx.x) * W](int end, auto visit) {
        if constexpr (kPlace == RowPlace::Registers) {
#pragma unroll
            for (int k = 0; k < kClassifierPackets; k++) {
                if (const int column = first + k * kHoldingThreads * W; column < end) visit(k, column);
            }
        } else {
            for (int column = first; column < end; column += blockDim.x * W) visit(0, column);
        }
    };
    const auto fetch = [&](int64_t n, int column) {
        if (kPlace != RowPlace::Global && n < job.N) copy16_async(staged + column, job.logits + n * job.Vp + column);
    };
    each_packet(job.Vp, [&](int, int column) { fetch(blockIdx.x, column); });
    int next_target = job.targets[blockIdx.x];

    for (int64_t n = blockIdx.x; n < job.N; n += gridDim.x) {
        E* row = job.logits + n * job.Vp;
        Packed128<E> held[kClassifierPackets] = {};
        const auto load = [&](int column) {
            Span<W> x = load_span<W>((kPlace == RowPlace::Global ? row : staged) + column);
            if (caps) {
#pragma unroll
                for (int i = 0; i < W; i++) x[i] = job.capped(x[i]);
            }
            if (column + W > job.V) {
#pragma unroll
                for (int i = 0; i < W; i++) x[i] = column + i < job.V ? x[i] : -INFINITY;
            }
            return x;
        };
        const auto read = [&](int k, int column) {
            Span<W> x;
            if constexpr (kPlace == RowPlace::Registers) {
#pragma unroll
                for (int i = 0; i < W; i++) x[i] = held[k][i];
            } else {
                x = load(column);
            }
            return x;
        };
        // The target's logit is read now, before the gradient overwrites it. The target was read a row ago, so that
        // neither load is waited for here.
        const int target = next_target;
        if (n + gridDim.x < job.N) next_target = job.targets[n + gridDim.x];
        const E target_logit = threadIdx.x == 0 && target >= 0 ? row[target] : E{};
        commit_copies();
        wait_for_copies<0>();
        if constexpr (kPlace == RowPlace::Registers) {
            each_packet(job.Vp, [&](int k, int column) {
                if (column + W > job.V) store_span(staged + column, load(column));  // masks the padding
                held[k] = load128(staged + column);
            });
        }

        float row_max = -INFINITY;
        each_packet(job.V, [&](int k, int column) {
            const Span<W> x = read(k, column);
#pragma unroll
            for (int i = 0; i < W; i++) row_max = fmaxf(row_max, x[i]);
        });
        row_max = block_max(row_max);

        // The maximum is subtracted so that no exponential overflows. The next row is fetched a packet at a time, since
        // a burst of copies would stall the warps until most of them had landed.
        float sum = 0.0f;
        each_packet(job.Vp, [&](int k, int column) {
            if (kPlace == RowPlace::Registers) fetch(n + gridDim.x, column);
            const Span<W> x = read(k, column);
#pragma unroll
            for (int i = 0; i < W; i++) sum += exp2_approx((x[i] - row_max) * kLog2E);
        });
        sum = block_sum(sum);
        if (threadIdx.x == 0) {
            const float logit = caps ? job.capped(to_float(target_logit)) : to_float(target_logit);
            job.losses[n] = target >= 0 ? (row_max - logit) + logf(sum) : 0.0f;
        }

        // dlogits = dloss * (softmax - one-hot). The padding reads as -infinity, and so gets zeros.
        const float scale = target >= 0 ? job.dloss / sum : 0.0f;
        each_packet(job.Vp, [&](int k, int column) {
            if (job.dloss != 0.0f) {
                const Span<W> logits = read(k, column);
                Span<W> x;
#pragma unroll
                for (int i = 0; i < W; i++) x[i] = exp2_approx((logits[i] - row_max) * kLog2E) * scale;
                if (target >= column && target < column + W) {
#pragma unroll
                    for (int i = 0; i < W; i++) x[i] -= column + i == target ? job.dloss : 0.0f;
                }
                if (caps) {  // its derivative is 1 - tanh^2
#pragma unroll
                    for (int i = 0; i < W; i++) {
                        const float tanh = fmaxf(__fdividef(logits[i], job.cap), -1.0f);
                        x[i] *= fmaf(-tanh, tanh, 1.0f);
                    }
                }
                store_span(row + column, x);
            }
            if (kPlace == RowPlace::Shared) fetch(n + gridDim.x, column);
        });
    }
}

inline int classifier_threads(int64_t row_bytes) {
    return static_cast<int>(std::min<int64_t>(1024, round_up(ceil_div(row_bytes, 16 * kClassifierPackets), 128)));
}

template <int W, RowPlace kPlace, class E>
void launch_classifier(const Classification<E>& job, int threads, cudaStream_t stream) {
    const auto kernel = classifier_kernel<W, kPlace, E>;
    const size_t shared = kPlace == RowPlace::Global ? 0 : job.Vp * sizeof(E);
    const int64_t resident = int64_t{resident_blocks(kernel, threads, shared)} * device_limits().sm_count;
    launch(kernel, {static_cast<unsigned>(std::min(job.N, resident)), static_cast<unsigned>(threads), shared, stream},
           job);
}

// Takes the first that can do the job: unaligned rows, rows too long for shared memory, those that registers do not
// take, or the rest. With shorter rows, an SM mostly has several blocks, which take turns with memory.
template <class E>
void classifier(const Classification<E>& job, cudaStream_t stream) {
    const int64_t row_bytes = int64_t{job.Vp} * sizeof(E);
    const int threads = classifier_threads(row_bytes);
    constexpr int W = Packed128<E>::size;
    if (job.Vp % W != 0 || !aligned16(job.logits)) return launch_classifier<1, RowPlace::Global>(job, threads, stream);
    constexpr int kStaticShared = 512;  // the reductions'; GPT-2's row then just fits in 99 KB
    if (row_bytes + kStaticShared > device_limits().shared_per_block)
        return launch_classifier<W, RowPlace::Global>(job, threads, stream);
    if (threads != kHoldingThreads || job.cap > 0) return launch_classifier<W, RowPlace::Shared>(job, threads, stream);
    launch_classifier<W, RowPlace::Registers>(job, threads, stream);
}

}  // namespace llmc::cuda
