// The backward pass as one persistent kernel, which reads inp and dout once. dinp needs two sums along each row, while
// dweight and dbias are sums down the columns, over all rows. A thread that keeps the same columns from row to row can
// hold their sums in registers, and so needs no atomics.
//
// Tile      One or two blocks for each SM, of (threads of a row, rows). A RowGroup takes every `step`-th row, and each
//           thread holds kPacks packs of it. At C = 768 in bf16 a block is (32, 8), with 3 packs a lane.
// Pipeline  Those registers leave too few warps to hide memory's latency, so each thread copies its next rows into a
//           ring of stages in shared memory, with 128-bit cp.async. For each row: wait for the oldest stage, add to the
//           column sums, reduce along the row, store dinp, and refill the stage. On Hopper, rows beyond the ring are
//           prefetched into L2, the first of them while the previous kernel ends (programmatic dependent launch, PDL).
// Barriers  The ring needs none, since a thread reads only what it copied. A row wider than a warp has one, in its
//           reduction; the widest span a thread block cluster (row_group.cuh). At the end, two __syncthreads for each
//           column sum join the block's groups into one row of partial sums, which column_sums.cuh adds up.
//
// layernorm_backward_kernel8 in dev/cuda/layernorm_backward.cu is the same idea without the ring.
#pragma once

#include "llmc/cuda/layernorm/row_math.cuh"

namespace llmc::cuda::norm {

// On a card with fast memory the kernel is bound by its instructions, so it is compiled for what a call needs. The
// first two have a dense inp and no dinp_sum. Plain also has no dresidual, and Rms has no mean and no dbias.
enum class BackwardForm { Plain, Rms, Any };

struct BackwardGrid {
    int64_t rows;         // N
    float inverse_width;  // 1 / C
    int cluster, stages;  // blocks that share a row, and rows in a thread's ring
    float* partials;      // (blocks or clusters, kColumnSums, C)
    Fp8Out<e5m2> dinp8;
    Prefetch prefetch;
    bool dense_inp;

    // Rows that are prefetched megabytes ahead are evicted last until they are read, and first after that. Otherwise
    // lines that have been read or written push out lines that are still awaited.
    LLMC_DEVICE Eviction until_read() const { return prefetch.ahead > 0 ? Eviction::Last : Eviction::Normal; }
    LLMC_DEVICE Eviction once_read() const { return prefetch.ahead > 0 ? Eviction::First : Eviction::Normal; }
};

// A thread's view of the ring, which is (stages, tensors, kPacks, threads) packs. Threads come last, so that a warp's
// accesses are free of bank conflicts.
template <class T, int kPacks, BackwardForm kForm>
class RowRing {
    static constexpr bool kPlain = kForm == BackwardForm::Plain, kAny = kForm == BackwardForm::Any;

  public:
    enum Tensor { kInp, kDout, kDresidual };

    LLMC_DEVICE RowRing(void* shared, int stages, bool has_dresidual)
        : threads_(static_cast<int>(blockDim.x * blockDim.y)),
          slots_(static_cast<Packed128<T>*>(shared) + threadIdx.y * blockDim.x + threadIdx.x),
          stage_size_((has_dresidual ? 3 : 2) * kPacks * threads_),
          stages_(stages) {}

    // Starts to copy a row, if there is one, over the oldest stage, which becomes the newest. `dense` is this thread's
    // offset in every (N,C) tensor but a strided inp.
    LLMC_DEVICE void refill(const NormBackward& a, const BackwardGrid& grid, const Columns<T, kPacks>& columns,
                            int64_t row, int64_t dense) {
        if (row < grid.rows) {
            const T* inp =
                static_cast<const T*>(a.inp) + (!kAny || grid.dense_inp ? dense : a.layout.offset(row) + columns.first);
            columns.each([&](int k, int at) {
                copy16_async_hinted(slot(kInp, k), inp + at, grid.once_read());
                copy16_async_hinted(slot(kDout, k), static_cast<const T*>(a.dout) + dense + at, grid.once_read());
            });
            if (!kPlain && a.dresidual) {
                const T* dresidual = static_cast<const T*>(a.dresidual) + dense;
                columns.each(
                    [&](int k, int at) { copy16_async_hinted(slot(kDresidual, k), dresidual + at, grid.once_read()); });
            }
        }
        commit_copies();  // even an empty group, since await_oldest counts groups
        oldest_ += stage_size_;
        if (oldest_ == stages_ * stage_size_) oldest_ = 0;
    }

    // cp.async.wait_group takes its count as an immediate.
    LLMC_DEVICE void await_oldest() const {
        static_assert(kMaxStages == 4);
        if (stages_ == 4) return wait_for_copies<3>();
        if (stages_ == 3) return wait_for_copies<2>();
        if (stages_ == 2) return wait_for_copies<1>();
        wait_for_copies<0>();
    }

    LLMC_DEVICE auto oldest(Tensor tensor, int k) const {
        return floats_of(load128(reinterpret_cast<const T*>(slot(tensor, k))));
    }

  private:
    LLMC_DEVICE Packed128<T>* slot(Tensor tensor, int k) const {
        return slots_ + oldest_ + (tensor * kPacks + k) * threads_;
    }

    int threads_;
    Packed128<T>* slots_;
    int stage_size_, stages_, oldest_ = 0;
};

// The saved statistics of a group's rows. Loaded one row at a time, each would be a trip to memory that takes as long
// as the row itself. So each lane loads those of one of the next 32 rows, and they are passed round by shuffles.
class StatisticsQueue {
  public:
    LLMC_DEVICE StatisticsQueue() : last_(min(static_cast<int>(blockDim.x), kWarpSize) - 1) {}

    // From `row` on, the group takes every `step`-th.
    LLMC_DEVICE void load(const NormBackward& a, int64_t row, int step, int64_t rows) {
        const int64_t own = row + int64_t{step} * (threadIdx.x & last_);
        if (own < rows) own_ = saved_statistics(a, own);
        next_ = 0;
    }
    LLMC_DEVICE bool empty() const { return next_ > last_; }
    LLMC_DEVICE Statistics pop() {
        const int lane = static_cast<int>((threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize & ~last_) + next_++;
        return {__shfl_sync(kAllLanes, own_.mean, lane), __shfl_sync(kAllLanes, own_.rstd, lane)};
    }

  private:
    Statistics own_{};
    int last_, next_ = 0;
};

// Adds up one column sum over the groups of a block, in order, into `partial` (C). `shared` is a stage of the ring.
template <class T, int kPacks>
LLMC_DEVICE void store_partial(float* partial, const Floats<Packed128<T>::size> (&sums)[kPacks],
                               const Columns<T, kPacks>& columns, float* shared) {
    if (blockDim.y == 1) {
        columns.each([&](int k, int at) { store_floats(partial + columns.first + at, sums[k]); });
        return;
    }
    const int C = columns.width;  // a block with several groups is never part of a cluster
    __syncthreads();
    columns.each([&](int k, int at) { store_floats(shared + threadIdx.y * C + columns.first + at, sums[k]); });
    __syncthreads();
    for (unsigned c = threadIdx.y * blockDim.x + threadIdx.x; c < static_cast<unsigned>(C);
         c += blockDim.x * blockDim.y) {
        float total = 0;
        for (unsigned group = 0; group < blockDim.y; group++) total += shared[group * C + c];
        partial[c] = total;
    }
}

// With kFp8, a 16-bit dinp is also copied to dinp8.
template <class T, int kPacks, BackwardForm kForm, bool kFp8>
__global__ void __launch_bounds__(max_backward_threads(kPacks), 1)
    backward_kernel(const NormBackward a, const BackwardGrid grid) {
    constexpr int kPack = Packed128<T>::size;
    constexpr bool kPlain = kForm == BackwardForm::Plain, kRms = kForm == BackwardForm::Rms;
    constexpr bool kAny = kForm == BackwardForm::Any;
    using Ring = RowRing<T, kPacks, kForm>;

    // Until pdl_wait the inputs may not be written yet, so this part only prepares and prefetches.
    pdl_launch_dependents();
    RowGroup group(dynamic_shared<char>(), grid.cluster);
    group.open();
    const Columns<T, kPacks> columns(group, a.C);
    void* ring_memory =
        dynamic_shared<char>() + reduction_bytes(group.size() * static_cast<int>(blockDim.y), kWarpSize);
    Ring ring(ring_memory, grid.stages, !kPlain && a.dresidual);
    const int step = static_cast<int>(group.blocks() * blockDim.y);  // the groups in the grid
    int64_t row = group.block() * blockDim.y + threadIdx.y;
    const auto prefetch_row = [&](int64_t wanted) {
        const int bytes = columns.width * sizeof(T);
        prefetch_l2_hinted(
            static_cast<const T*>(a.inp) + (!kAny || grid.dense_inp ? wanted * a.C : a.layout.offset(wanted)), bytes,
            grid.until_read());
        prefetch_l2_hinted(static_cast<const T*>(a.dout) + wanted * a.C, bytes, grid.until_read());
        if (!kPlain && a.dresidual)
            prefetch_l2_hinted(static_cast<const T*>(a.dresidual) + wanted * a.C, bytes, grid.until_read());
    };
    // The others wait for the thread that prefetches. If any warp has fewer packs, the last has, and so time to spare.
    const bool prefetches = group.thread_rank() == group.size() - 1;
#pragma unroll 1
    for (int64_t early = row; prefetches && early < grid.prefetch.early && early < grid.rows; early += step)
        prefetch_row(early);
    pdl_wait();

    // Fill the ring. The weights are loaded only once.
    const int64_t stride = step * a.C;
    int64_t dense = row * a.C + columns.first;
#pragma unroll 1
    for (int stage = 0; stage < grid.stages; stage++)
        ring.refill(a, grid, columns, row + stage * step, dense + stage * stride);
    StatisticsQueue queue;
    queue.load(a, row, step, grid.rows);
    Floats<kPack> weight[kPacks], dweight[kPacks] = {}, dbias[kPacks] = {}, dinp_sum[kPacks] = {};
    columns.each([&](int k, int at) {
        weight[k] = load_param<T, kPack>(a.weight, a.param_dtype, columns.first + at, kNoWeight);
    });

    const auto times_weight = [&](const Floats<kPack>& dy, int k) {
        return floats_from<kPack>([&](int i) { return __fmul_rn(dy[i], weight[k][i]); });
    };

    // The whole block loops while its first group has a row, so that every thread reaches every barrier.
    for (; row - threadIdx.y < grid.rows; row += step, dense += stride) {
        const bool is_real = row < grid.rows;
        Statistics statistics = queue.pop();
        if (kRms) statistics.mean = 0;  // as a constant, which removes what is done with it
        if (queue.empty()) queue.load(a, row + step, step, grid.rows);
        ring.await_oldest();

        // With x^ = (x - mean) * rstd and g = dout * weight: dweight += dout * x^, dbias += dout, and this thread's
        // part of the row's sums of g and of g * x^.
        Floats<kPack> normal[kPacks], g[kPacks];
        GradientMeans means;
        if (is_real) {
            columns.each([&](int k, int) {
                const Floats<kPack> x = ring.oldest(Ring::kInp, k), dy = ring.oldest(Ring::kDout, k);
                g[k] = times_weight(dy, k);
#pragma unroll
                for (int i = 0; i < kPack; i++) {
                    normal[k][i] = statistics.normalize(x[i]);
                    means.add(g[k][i], normal[k][i]);
                    dweight[k][i] = fmaf(dy[i], normal[k][i], dweight[k][i]);
                    if (!kRms) dbias[k][i] += dy[i];
                }
            });
        }
        if (kRms) means.g = 0;
        means.finish(kRms ? NormKind::Rms : a.kind, grid.inverse_width, group);

        // dinp = rstd * scale * (g - mean(g) - x^ * mean(g * x^)) + dresidual.
        if (is_real) {
            T* dinp = static_cast<T*>(a.dinp) + dense;
            const float factor = statistics.rstd * a.scale;
            columns.each([&](int k, int at) {
                Floats<kPack> dx = !kPlain && a.dresidual ? ring.oldest(Ring::kDresidual, k) : filled<kPack>(0);
                if (kAny) g[k] = times_weight(ring.oldest(Ring::kDout, k), k);  // dinp_sum has taken its registers
#pragma unroll
                for (int i = 0; i < kPack; i++) dx[i] = means.dinp(g[k][i], normal[k][i], factor, dx[i]);
                const Packed128<T> rounded = pack_of<T>(dx);
                store128(dinp + at, rounded);
                if (kPlain) return;
                dx = floats_of(rounded);  // the FP8 copy and dinp_sum are of the values as stored
                if constexpr (kFp8) store_fp8x8(grid.dinp8, dense + at, dx);
#pragma unroll
                for (int i = 0; kAny && i < kPack; i++) dinp_sum[k][i] += dx[i];
            });
        }

        // The stage is free again.
        ring.refill(a, grid, columns, row + grid.stages * step, dense + grid.stages * stride);
        if (grid.prefetch.ahead == 0) continue;
        const int64_t far = row + grid.stages * step + grid.prefetch.ahead;
        if (prefetches && far < grid.rows) prefetch_row(far);
    }

    // This block's (kColumnSums, C) partial sums.
    float* partial = grid.partials + group.block() * kColumnSums * a.C;
    float* shared = static_cast<float*>(ring_memory);
    if (a.dweight) store_partial(partial, dweight, columns, shared);
    if (!kRms && a.dbias) store_partial(partial + a.C, dbias, columns, shared);
    if (kAny && a.dinp_sum) store_partial(partial + 2 * a.C, dinp_sum, columns, shared);
}

}  // namespace llmc::cuda::norm
