// A skinny GEMM: up to 64 rows of activations by a matrix that is read once, in 16 bits or quantised. It is bound by
// memory, and so short that what matters most is to keep memory busy between one kernel and the next.
//
// Tiles. The weights are mma.sync's left operand, and the activations its 8 columns at a time. A block has 128 weight
// rows. Few matrices have enough of those for every SM, so the sum is split too (split-K), and each block leaves its
// part in fp32. The next kernel adds the parts in order (skinny_epilogues.cuh). The splits depend on the matrix alone,
// so a row has the same bits in any batch.
//
// Pipeline. A stage of the cp.async ring holds one run of each weight row, and the columns of the activations that go
// with it. Each of the 8 warps takes 16 weight rows, or with 64 rows of activations, 32 of each. One __syncthreads a
// step publishes the stage that has landed and frees the last one.
//
// With programmatic dependent launch (PDL), a block starts as soon as the last GEMM has left its SM, while the small
// kernels between the two still run. The weights do not depend on those, so it fills its ring with them before it waits
// for the activations. Where there is an SM for each block, a block takes over half of its shared memory: two that
// started early on one SM would take twice as long as the rest.
#pragma once

#include "llmc/cuda/common/mma.cuh"
#include "llmc/cuda/matmul/quantised.cuh"

namespace llmc::cuda::skinny {

inline constexpr int kMaxRows = 64, kTileOutputs = 128, kThreads = 256, kMaxStages = 8, kMaxSplits = 8;
// Rows in shared memory are an odd number of packets apart, and neighbouring quads take rows that are four apart. Their
// 64 bytes then lie on different banks.
inline constexpr int kWeightStride = kRunPackets + 1;
LLMC_HOST_DEVICE constexpr int input_stride(WeightFormat format) { return kRunPackets * parts_of(format) + 1; }
LLMC_HOST_DEVICE constexpr int stage_packets(WeightFormat format, int rows) {
    return kTileOutputs * kWeightStride + rows * input_stride(format);
}
inline constexpr int kSumStride = kTileOutputs + 4;  // in floats, between the rows of the finished tile

struct Job {
    WeightRows weights;
    const uint4* inp;  // (N,C)
    float* parts;      // (splits,N,OC)
    int N;
    // The rest is for Hopper's kernel.
    int pause;  // nanoseconds that memory takes to bring every block a stage
    // The start of the next matrix, to be prefetched into L2.
    const uint4* next;
    int next_packets;
};

// The grid is (splits, tiles of outputs).
struct BlockShare {
    int first_run, end_run, first_output, outputs;

    LLMC_DEVICE explicit BlockShare(const WeightRows& weights)
        : first_run(weights.runs() * blockIdx.x / gridDim.x),
          end_run(weights.runs() * (blockIdx.x + 1) / gridDim.x),
          first_output(blockIdx.y * kTileOutputs),
          outputs(min(+kTileOutputs, weights.OC - first_output)) {}
};

// cp.async.wait_group takes its count as an immediate.
LLMC_DEVICE void await_oldest(int stages) {
    static_assert(kMaxStages == 8);
    if (stages == 8) return wait_for_copies<6>();
    if (stages == 7) return wait_for_copies<5>();
    if (stages == 6) return wait_for_copies<4>();
    if (stages == 5) return wait_for_copies<3>();
    if (stages == 4) return wait_for_copies<2>();
    if (stages == 3) return wait_for_copies<1>();
    wait_for_copies<0>();
}

// kRows is N, rounded up to 8, 16, 32 or 64.
template <class E, WeightFormat kFormat, int kRows>
__global__ void __launch_bounds__(kThreads, 2) gemm_kernel(const Job job, int stages) {
    using Format = Codec<E, kFormat>;
    constexpr int kStage = stage_packets(kFormat, kRows), kInputStride = input_stride(kFormat);
    constexpr int kInputPackets = kInputStride - 1, kRun = run_stride(kFormat);
    pdl_launch_dependents();
    const int thread = threadIdx.x, row_packets = job.weights.row_packets(), width = job.weights.input_packets();
    const BlockShare share(job.weights);
    const int first_run = share.first_run, end_run = share.end_run, first_output = share.first_output,
              outputs = share.outputs;
    const uint4* const weights = job.weights.packets + int64_t{first_output} * row_packets;
    uint4* const ring = dynamic_shared<uint4>();

    // Whatever lies outside either matrix becomes zeros.
    const auto copy = [](uint4* to, const uint4* from, int at, bool inside) {
        copy16_async(to, from + (inside ? at : 0), inside);
    };
    const auto fetch_weights = [&](uint4* stage, int run) {
        const int p = thread % kRunPackets, at = run * kRun + p;
#pragma unroll
        for (int first = 0; first < kTileOutputs; first += kThreads / kRunPackets) {
            const int row = first + thread / kRunPackets;
            copy(stage + row * kWeightStride + p, weights, row * row_packets + at, row < outputs && at < row_packets);
        }
        if (kRun > kRunPackets && thread < kTileOutputs) {
            copy(stage + thread * kWeightStride + kRunPackets, weights, thread * row_packets + run * kRun + kRunPackets,
                 thread < outputs);
        }
    };
    const auto fetch_inputs = [&](uint4* stage, int run) {
        const int p = thread % kInputPackets, at = run * kInputPackets + p;
#pragma unroll
        for (int first = 0; first < kRows; first += kThreads / kInputPackets) {
            const int row = first + thread / kInputPackets;
            if (row >= kRows) break;
            copy(stage + kTileOutputs * kWeightStride + row * kInputStride + p, job.inp, row * width + at,
                 row < job.N && at < width);
        }
    };

    const int lead = stages - 1;  // the steps in flight
    for (int s = 0; s < lead && first_run + s < end_run; s++) fetch_weights(ring + s * kStage, first_run + s);
    pdl_wait();
    for (int s = 0; s < lead; s++) {
        if (first_run + s < end_run) fetch_inputs(ring + s * kStage, first_run + s);
        commit_copies();
    }

    // Lane (g, t) reads packet t of every four, in row `own` of every eight.
    constexpr int kBands = kRows == 64 ? 2 : 1, kOwnRows = kRows / kBands;
    const int g = lane_index() / 4, t = lane_index() % 4, own = g % 2 * 4 + g / 2;
    const int first_own = warp_index() / kBands * 16 * kBands + own, first_row = warp_index() % kBands * kOwnRows;
    float sums[kBands][kOwnRows / 8][4] = {};
    for (int run = first_run, slot = 0, freed = lead; run < end_run; run++) {
        await_oldest(stages);
        __syncthreads();
        if (run + lead < end_run)
            fetch_weights(ring + freed * kStage, run + lead), fetch_inputs(ring + freed * kStage, run + lead);
        commit_copies();
        const uint4* const stage = ring + slot * kStage;
        const uint4* const inputs = stage + kTileOutputs * kWeightStride + (first_row + own) * kInputStride + t;
#pragma unroll(kBands* Format::kParts > 2 ? 1 : 2)
        for (int p = 0; p < kRunPackets; p += 4) {
            uint4 packets[2 * kBands];
            typename Format::Scale scales[2 * kBands];
#pragma unroll
            for (int r = 0; r < 2 * kBands; r++) {
                const uint4* row = stage + (first_own + 8 * r) * kWeightStride;
                packets[r] = row[p + t], scales[r] = Format::scale_of(row, p + t);
            }
#pragma unroll
            for (int j = 0; j < Format::kParts; j++) {
                uint4 w[2 * kBands];
#pragma unroll
                for (int r = 0; r < 2 * kBands; r++) w[r] = Format::part(packets[r], j, scales[r]);
#pragma unroll
                for (int n = 0; n < kOwnRows / 8; n++) {
                    const uint4 x = inputs[8 * n * kInputStride + p * Format::kParts + 4 * j];
#pragma unroll
                    for (int r = 0; r < 2 * kBands; r += 2) {
                        mma_16bit<E>(sums[r / 2][n], {w[r].x, w[r + 1].x, w[r].y, w[r + 1].y}, x.x, x.y);
                        mma_16bit<E>(sums[r / 2][n], {w[r].z, w[r + 1].z, w[r].w, w[r + 1].w}, x.z, x.w);
                    }
                }
            }
        }
        freed = slot;
        slot = slot + 1 == stages ? 0 : slot + 1;
    }

    // The sums pass through shared memory, as (kRows,outputs), to leave in coalesced rows. A lane's two columns of an
    // mma's result are rows t and t + 4 of the activations.
    float* const tile = dynamic_shared<float>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows / 2; i++) {
        const int band = i / (kOwnRows / 2), n = i % (kOwnRows / 2) / 4, d = i % 4;
        tile[(first_row + 8 * n + t + d % 2 * 4) * kSumStride + first_own + 16 * band + d / 2 * 8] = sums[band][n][d];
    }
    __syncthreads();
    const int column = 4 * lane_index();
    if (column >= outputs) return;
    f128 scale = f128::from([](int) { return 1.0f; });
    if (kFormat == WeightFormat::Int8) scale = load128(job.weights.row_scales + first_output + column);
    for (int row = warp_index(); row < job.N; row += kThreads / kWarpSize) {
        const f128 sum = load128(tile + row * kSumStride + column);
        store128(job.parts + (int64_t{blockIdx.x} * job.N + row) * job.weights.OC + first_output + column,
                 f128::from([&](int i) { return sum[i] * scale[i]; }));
    }
}

// ---- The launch

// As many as give each SM one block, or two where one would leave a third of them idle.
inline int choose_splits(const WeightRows& weights, const DeviceLimits& limits) {
    const auto tiles = static_cast<int>(ceil_div(weights.OC, kTileOutputs));
    int splits = limits.sm_count / tiles;
    if (3 * splits * tiles < 2 * limits.sm_count) splits = 2 * limits.sm_count / tiles;
    return std::clamp(splits, 1, std::min(kMaxSplits, weights.runs()));
}

inline int padded_rows(int N) { return N <= 8 ? 8 : N <= 16 ? 16 : N <= 32 ? 32 : 64; }

// The rows that one launch can take, with two stages.
inline int max_rows(WeightFormat format, const DeviceLimits& limits) {
    int rows = kMaxRows;
    while (2 * 16 * stage_packets(format, rows) > limits.shared_per_block) rows /= 2;
    return rows;
}

// Whether there are more blocks than SMs. Each then takes under half of one.
inline bool shares_sms(dim3 grid) { return static_cast<int>(grid.x * grid.y) > device_limits().sm_count; }

// `next` may be null. Where the rings can hold all of this matrix, memory has time for up to two fifths of L2 of that
// one.
inline Job make_job(float* parts, const void* inp, const WeightRows& weights, const WeightRows* next, int N,
                    dim3 grid) {
    const DeviceLimits& limits = device_limits();
    const double round = 16.0 * kTileOutputs * kRunPackets * grid.x * grid.y;
    Job job{weights,
            static_cast<const uint4*>(inp),
            parts,
            N,
            shares_sms(grid) ? 0 : static_cast<int>(1e9 * round / limits.bandwidth),
            nullptr,
            0};
    if (next && weights.runs() <= kMaxStages * static_cast<int>(grid.x)) {
        job.next = next->packets;
        job.next_packets =
            static_cast<int>(std::min<int64_t>(int64_t{next->OC} * next->row_packets(), limits.l2_bytes / 16 * 2 / 5));
    }
    return job;
}

template <class E>
void launch_gemm(const Job& job, dim3 grid, cudaStream_t stream) {
    const DeviceLimits& limits = device_limits();
    const WeightRows& weights = job.weights;
    const int rows = padded_rows(job.N), stage_bytes = 16 * stage_packets(weights.format, rows);
    // With PDL, a quarter is left for attention's blocks.
    const int room = shares_sms(grid)    ? limits.shared_per_sm / 2 - 1024
                     : limits.arch >= 90 ? limits.shared_per_block * 3 / 4
                                         : limits.shared_per_block;
    const int stages = std::clamp(room / stage_bytes, 2, kMaxStages);
    const Launch how{grid, kThreads, size_t{1} * stages * stage_bytes, stream, true};
    with_format(weights.format, [&](auto format) {
        launch(rows == 8    ? gemm_kernel<E, format(), 8>
               : rows == 16 ? gemm_kernel<E, format(), 16>
               : rows == 32 ? gemm_kernel<E, format(), 32>
                            : gemm_kernel<E, format(), 64>,
               how, job, stages);
    });
}

}  // namespace llmc::cuda::skinny
