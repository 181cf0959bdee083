// The weight gradient on Hopper, as a deterministic stream-K GEMM: out = wide^T * narrow, summed over the tokens.
//
// K is the number of tokens, which is huge, and the result is a weight matrix, which has too few tiles to fill the GPU.
// So the sum is split. A cluster of two blocks is one worker of stream_k.h, and takes runs of steps of 256x256 tiles,
// 128 rows to a block. (In bf16 a tile may be 192 wide, which suits a width such as 576.) It writes each partial sum to
// a workspace, in fp32 and in the order that its threads hold it. A second kernel adds a tile's partial sums in a fixed
// order, where atomics would not.
//
// The pipeline is that of sm90.cuh: a producer thread, two consumer warpgroups, an mbarrier ring of four 48 KiB stages,
// and TMA multicast of the operand that both blocks need. A step is 64 tokens, or 128 in FP8.
//
// Both operands are stored with a token as a row, so both need transposing. bf16 wgmma does that itself, and FP8 wgmma
// cannot. So in FP8 the left operand is transposed on its way into registers, and the right one by a pass beforehand.
// The caller makes the operand with fewer columns the right one, to keep that pass short: hence `wide` and `narrow`.
#pragma once

#include "llmc/cuda/matmul/sm90.cuh"
#include "llmc/cuda/matmul/stream_k.h"

namespace llmc::cuda::sm90_gemm::weight_gradient {

inline constexpr int kSide = 256, kSlots = 4;
inline constexpr int kConsumerThreads = 32 * kConsumerWarps;

template <int kColumns>
inline constexpr int kBlockSums = kTileRows* kColumns / 4;  // as float4

template <class Wide>
inline constexpr int kStepTokens = 128 / sizeof(Wide);

struct Job {
    TensorMap wide, narrow;
    StreamKPlan plan;
    int rows, columns, across;  // of the result, whose rows are the wide operand's columns; and its tiles in a row
    float4* partials;           // (plan.partials, 2, kBlockSums), as the threads hold them
    float* out;
    bool out_transposed, accumulate;
    float scale;
};

template <int kColumns>
struct Shared {
    struct Stage {
        Panels<64, 64> wide[2];  // bf16: halves of the rows; FP8: halves of the tokens
        Panels<64, kColumns> narrow;
    } stages[kSlots];
    RingBarriers<kSlots> ring;
};

// Calls body(partial, tile, first step, end step) for each partial sum of this pair of blocks.
template <class Body>
LLMC_DEVICE void for_each_partial(const StreamKPlan& plan, Body body) {
    for (int c = 0; c < plan.count; c++) {
        const SplitK& region = plan.regions[c];
        const int rank = static_cast<int>(blockIdx.x / 2) - region.first_worker;
        for (int u = rank; rank >= 0 && rank < region.workers && u < region.partials(); u += region.workers) {
            const int split = u / region.tiles;
            body(region.first_partial + u, region.first_tile + u - split * region.tiles, region.split_start(split),
                 region.split_start(split + 1));
        }
    }
}

// The producer thread. In each step it loads this block's 128 columns of `wide`, and multicasts its share of the panels
// of `narrow`. TMA counts FP8 in pairs of bytes, which is why a coordinate along a row is halved.
template <class Wide, int kColumns>
LLMC_DEVICE void produce(const Job& job, Shared<kColumns>& shared) {
    constexpr bool kFp8 = sizeof(Wide) == 1;
    RingCursor<kSlots> cursor;
    for_each_partial(job.plan, [&](int, int tile, int first_step, int end_step) {
        const int row = tile / job.across * kSide + blockIdx.x % 2 * kTileRows, column = tile % job.across * kColumns;
        for (int step = first_step; step < end_step; step++) {
            const int slot = cursor.wait_empty(shared.ring), token = step * kStepTokens<Wide>;
            auto& stage = shared.stages[slot];
            Mbarrier& full = shared.ring.full[slot];
            full.arrive_expecting(sizeof stage);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int panel = blockIdx.x % 2 * 2 + half, first = column + panel * kPanelColumns;
                stage.wide[half].tma_load(job.wide, kFp8 ? row / 2 : row + 64 * half, kFp8 ? token + 64 * half : token,
                                          0, full);
                if (panel * kPanelColumns >= kColumns) continue;
                tma_multicast_panel(stage.narrow.at[panel], job.narrow, kFp8 ? token / 2 : first, kFp8 ? first : token,
                                    full);
            }
        }
    });
}

// A warp's 16 columns of 128 tokens, as a left operand. Its row g is column 2g, and its row g + 8 column 2g + 1.
// A transposing load moves pairs of bytes, so two loads hold what two words need. The second half of each quad takes
// them in the other order, which keeps a load's eight rows on different banks.
LLMC_DEVICE void load_transposed(Fragments<64>& transposed, Shared<kSide>::Stage& stage, int warp) {
    const int r = lane() % 8, token = lane() / 16 * 16 + r / 2 * 4 + ((lane() / 8 + r / 4) % 2) * 2 + r % 2;
    const uint32_t even = lane() % 4 < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        uint32_t m[4];
        load_matrices_transposed(m, packet_in(stage.wide[k / 2].at[0], k % 2 * 32 + token, warp));
#pragma unroll
        for (int i = 0; i < 4; i++)
            transposed.at[k][i] = __byte_perm(m[i / 2 * 2], m[i / 2 * 2 + 1], i % 2 == 0 ? even : odd);
    }
}

// FP8 wgmma keeps about 14 bits of its sums, so a large sum would lose small terms. The usual cure, promotion to a
// second fp32 accumulator, needs more registers than there are. So the leading bits are moved out to bf16 now and then,
// exactly, which leaves `sums` small: the whole sum is sums + leading.
LLMC_DEVICE void move_leading_bits(Accumulator<kSide>& sums, Fragments<kSide>& leading) {
#pragma unroll
    for (int i = 0; i < kSide / 4; i++) {
        float* pair = &sums.at[0][i / 2][i % 2 * 2];
        const float2 before = unpack_pair<bf16>(leading.at[i / 4][i % 4]),
                     whole = {pair[0] + before.x, pair[1] + before.y};
        const float2 after = unpack_pair<bf16>(leading.at[i / 4][i % 4] = pack_bf16x2(whole.x, whole.y));
        pair[0] = whole.x - after.x, pair[1] = whole.y - after.y;
    }
}

// The FP8 main loop. Its left operand is in registers, which the next step overwrites, so each step is waited for.
template <class Wide, class Narrow>
LLMC_DEVICE void add_fp8(Accumulator<kSide>& sums, int steps, Shared<kSide>& shared, RingCursor<kSlots>& cursor,
                         int warp) {
    constexpr int kRun = 16;  // steps: 2,048 tokens
    Fragments<kSide> leading = {};
    for (int first = 0; first < steps; first += kRun) {
        if (first > 0) move_leading_bits(sums, leading);
#pragma unroll 1
        for (int step = first; step < min(steps, first + kRun); step++) {
            const int slot = cursor.wait_full(shared.ring);
            Fragments<64> wide;
            load_transposed(wide, shared.stages[slot], warp);
            wide.pin_all();
            sums.pin_all();
            const auto& narrow = reinterpret_cast<const Panels<kSide, 64>&>(shared.stages[slot].narrow);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < 4; k++) wgmma_fp8<true, Wide, Narrow>(sums.at[0], wide.at[k], narrow.columns16(k));
            wgmma_commit();
            wgmma_wait<0>();
            sums.pin_all();
            release_in_pair(shared.ring, slot);
        }
    }
#pragma unroll
    for (int i = 0; i < kSide / 4; i++) {
        const float2 pair = unpack_pair<bf16>(leading.at[i / 4][i % 4]);
        sums.at[0][i / 2][i % 2 * 2] += pair.x, sums.at[0][i / 2][i % 2 * 2 + 1] += pair.y;
    }
}

// One step's wgmmas stay in flight while the next are issued, so a stage is released one step late.
template <int kColumns>
LLMC_DEVICE void add_bf16(Accumulator<kColumns>& sums, int steps, Shared<kColumns>& shared, RingCursor<kSlots>& cursor,
                          int warp) {
    int slot = -1;
    sums.pin_all();
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        const int previous = slot;
        slot = cursor.wait_full(shared.ring);
        wgmma_fence();
        sums.start_adding_transposed(shared.stages[slot].wide[warp / 4], shared.stages[slot].narrow);
        wgmma_commit();
        wgmma_wait<1>();
        if (previous >= 0) release_in_pair(shared.ring, previous);
    }
    wgmma_wait<0>();
    sums.pin_all();
    if (slot >= 0) release_in_pair(shared.ring, slot);
}

template <class Wide, class Narrow, int kColumns>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) stream_k_kernel(const __grid_constant__ Job job) {
    auto& shared = aligned_shared<Shared<kColumns>>();
    if (threadIdx.x == 0) shared.ring.init(2 * kConsumerWarps);
    sync_cluster();
    pdl_wait();
    pdl_launch_dependents();
    const int warp = warp_in_block() - 4;
    if (warp < 0) {
        shrink_registers<40>();
        if (threadIdx.x == 0) produce<Wide>(job, shared);
        __syncwarp();
        sync_cluster();
        return;
    }
    grow_registers<232>();
    RingCursor<kSlots> cursor;
    for_each_partial(job.plan, [&](int partial, int, int first_step, int end_step) {
        Accumulator<kColumns> sums;
        if constexpr (sizeof(Wide) == 1) {
            add_fp8<Wide, Narrow>(sums, end_step - first_step, shared, cursor, warp);
        } else {
            add_bf16(sums, end_step - first_step, shared, cursor, warp);
        }
        // Adjacent lanes store adjacent float4s, so this is coalesced without passing through shared memory.
        float4* to = job.partials + (int64_t{2} * partial + blockIdx.x % 2) * kBlockSums<kColumns> + 32 * warp + lane();
#pragma unroll
        for (int i = 0; i < kColumns / 8; i++) {
            to[i * kConsumerThreads] = {sums.at[0][i][0], sums.at[0][i][1], sums.at[0][i][2], sums.at[0][i][3]};
        }
    });
    sync_cluster();
}

// The fix-up: a thread for each float4 of each tile adds its partial sums, and works out where in the result they
// belong.
template <bool kFp8, int kColumns>
__global__ void reduce_partials_kernel(const __grid_constant__ Job job) {
    constexpr int kSums = kBlockSums<kColumns>;
    const int tile = global_thread() / (2 * kSums), at = global_thread() % (2 * kSums), g = lane() / 4;
    const int row =
        tile / job.across * kSide + at / kSums * kTileRows + at % kConsumerThreads / 32 * 16 + (kFp8 ? 2 * g : g);
    const int column = tile % job.across * kColumns + at % kSums / kConsumerThreads * 8 + lane() % 4 * 2;
    pdl_launch_dependents();
    pdl_wait();
    float sums[4] = {};
    for (int c = 0; c < job.plan.count; c++) {
        const SplitK& region = job.plan.regions[c];
        if (tile < region.first_tile || tile >= region.first_tile + region.tiles) continue;
#pragma unroll 4
        for (int split = 0; split < region.splits; split++) {
            const int64_t partial = region.first_partial + split * region.tiles + tile - region.first_tile;
            const float4 terms = job.partials[partial * 2 * kSums + at];
            sums[0] += terms.x, sums[1] += terms.y, sums[2] += terms.z, sums[3] += terms.w;
        }
    }
    // Both sides are even, so a pair of neighbours is inside or outside together.
    const auto store = [&](int r, int c, float first, float second) {
        if (r >= job.rows || c >= job.columns) return;
        float2* to = reinterpret_cast<float2*>(
            job.out + (job.out_transposed ? int64_t{c} * job.rows + r : int64_t{r} * job.columns + c));
        const float2 before = job.accumulate ? *to : float2{};
        *to = {fmaf(first, job.scale, before.x), fmaf(second, job.scale, before.y)};
    };
    if (kFp8 && job.out_transposed) {
        store(row, column, sums[0], sums[2]);
        store(row, column + 1, sums[1], sums[3]);
    } else if (job.out_transposed) {  // a lane's rows are 8 apart, so these go one by one
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int r = row + i / 2 * 8, c = column + i % 2;
            if (r >= job.rows || c >= job.columns) continue;
            float& to = job.out[int64_t{c} * job.rows + r];
            to = fmaf(sums[i], job.scale, job.accumulate ? to : 0.0f);
        }
    } else {
        store(row, column, sums[0], sums[1]);
        store(row + (kFp8 ? 1 : 8), column, sums[2], sums[3]);
    }
}

// out (rows,columns), or its transpose, = scale * wide^T * narrow. `wide` is (tokens,rows). `narrow` is
// (tokens,columns) in bf16 and (columns,tokens) in FP8. Rows are multiples of 16 bytes.
template <class Wide, class Narrow, int kColumns = kSide>
class Launcher {
  public:
    Launcher(int64_t tokens, int rows, int columns)
        : tokens_(tokens),
          rows_(rows),
          columns_(columns),
          across_(static_cast<int>(ceil_div(columns, kColumns))),
          tiles_(static_cast<int>(ceil_div(rows, kSide)) * across_),
          plan_(tiles_, static_cast<int>(ceil_div(tokens, kStepTokens<Wide>)), pairs()) {}

    size_t workspace_bytes() const { return sizeof(float4) * 2 * kBlockSums<kColumns> * plan_.partials; }

    void run(float* out, bool out_transposed, bool accumulate, float scale, const Wide* wide, const Narrow* narrow,
             void* workspace, cudaStream_t stream) const {
        constexpr bool kFp8 = sizeof(Wide) == 1;
        const Job job{
            make_tensor_map(wide, kFp8 ? rows_ / 2 : rows_, tokens_),
            kFp8 ? make_tensor_map(narrow, tokens_ / 2, columns_) : make_tensor_map(narrow, columns_, tokens_),
            plan_,
            rows_,
            columns_,
            across_,
            static_cast<float4*>(workspace),
            out,
            out_transposed,
            accumulate,
            scale};
        launch(stream_k_kernel<Wide, Narrow, kColumns>,
               {2u * pairs(), 3 * kWarpgroup, kSharedBytes<Shared<kColumns>>, stream, true, 2}, job);
        launch(reduce_partials_kernel<kFp8, kColumns>,
               with_pdl(thread_per_item(int64_t{tiles_} * 2 * kBlockSums<kColumns>, stream)), job);
    }

  private:
    // A worker's run of steps cannot be shared out later without changing the order of its sum.
    static int pairs() { return reliable_sms(device_limits().sm_count) / 2; }

    int64_t tokens_;
    int rows_, columns_, across_, tiles_;
    StreamKPlan plan_;
};

// Whether each pair of blocks gets enough of the sum to pay for the second kernel, and there are few enough tiles that
// whole ones would leave much of the GPU idle.
inline bool pays(int64_t tokens, int rows, int columns) {
    const int64_t tiles = ceil_div(rows, kSide) * ceil_div(columns, kSide), sm_count = device_limits().sm_count;
    return device_limits().arch == 90 && tokens < (1 << 24) && tiles <= sm_count / 2 && tokens >= 120 * sm_count;
}

}  // namespace llmc::cuda::sm90_gemm::weight_gradient
