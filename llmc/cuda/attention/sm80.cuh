// Attention in the manner of FlashAttention-2, on mma.sync, for arch 80 and later, and in fp16 for arch 75 too.
//
// Tiles. Each warp holds 16 or 32 positions of one side, so no sum crosses warps. The other side streams past in shared
// memory. scores.cuh shows how the dot products lie in a warp's registers, which they never leave: they become
// probabilities there, and are the next multiplication's left operand.
//
//                    held                 streamed               result, in registers
//   forward          Q                    K, V                   out
//   query_backward   Q, dout              K, V                   dQ
//   key_backward     K, V                 Q, dout, lse, delta    dK, dV
//
// Both backward kernels compute the probabilities, but every gradient is then summed by one thread in one order, with
// no atomics. simt.cuh has the same mathematics in fewer lines.
//
// Pipeline. The stream is double-buffered by cp.async: while one tile is multiplied, the next is on its way. One
// __syncthreads a tile both publishes the tile that has landed and frees the other buffer. Arch 75 has no cp.async, so
// there a thread waits for its loads, while the SM's other blocks multiply.
//
// Shared memory is what limits these kernels, in its bandwidth and on most cards in its size. So what is held stays in
// registers where it fits, and shares its shared memory with the stream.
#pragma once

#include "llmc/cuda/attention/scores.cuh"

namespace llmc::cuda::sm80_attention {

// How a kernel is cut up. A warp holds kBands bands of 16 rows, and takes a streamed tile of kStreamed rows in steps of
// kStep. More bands read the stream less often, and smaller steps leave registers for them.
template <int kWarps_, int kBands_, int kStreamed_, int kStep_, bool kInRegisters_>
struct Tiling {
    static constexpr int kBands = kBands_, kStreamed = kStreamed_, kStep = kStep_;
    static constexpr int kThreads = 32 * kWarps_, kWarpRows = 16 * kBands, kRows = kWarps_ * kWarpRows;
    static constexpr bool kInRegisters = kInRegisters_;
};

// Each kernel's tiling, by the bytes in a head. Those for 128 and 256 bytes are the fastest of 33 on an H200, among the
// tilings that let an SM hold two blocks. That takes 160 KB with kRoomy, as an A100 has, and otherwise 100 KB.
template <int kBytes, bool kRoomy>
struct Tilings {
    using Forward = Tiling<4, 1, 16, 16, false>;
    using Queries = Tiling<2, 1, 16, 16, false>;
    using Keys = Queries;
};
template <bool kRoomy>
struct Tilings<128, kRoomy> {
    using Forward = Tiling<4, 2, 64, 64, true>;
    using Queries = std::conditional_t<kRoomy, Tiling<4, 2, 64, 64, false>, Tiling<4, 2, 64, 32, true>>;
    using Keys = std::conditional_t<kRoomy, Tiling<4, 2, 32, 32, false>, Tiling<4, 1, 64, 64, true>>;
};
template <bool kRoomy>
struct Tilings<256, kRoomy> {
    using Keys = Tiling<4, 1, 32, 32, true>;
    using Forward = Tiling<4, 2, 32, 32, !kRoomy>;
    using Queries = std::conditional_t<kRoomy, Tiling<4, 1, 64, 64, true>, Keys>;
};

// fp16 is for the T4. Its SM has 64 KB, and must hold two blocks or more to hide their loads, so each of these takes at
// most half. They follow from that and from the registers, and have not been timed on a T4.
template <int kBytes>
struct TuringTilings {
    using Forward = Tiling<4, 2, 32, 32, true>;
    using Queries = Tiling<4, 1, 32, 32, true>;
    using Keys = Queries;
};
template <>
struct TuringTilings<256> {
    using Forward = Tiling<4, 1, 16, 16, true>;
    using Queries = Tiling<3, 1, 16, 16, true>;
    using Keys = Queries;
};

// fp16 has no room for scores.cuh's scale of the probabilities. Its gradients have the loss scale instead.
template <class E>
inline constexpr float kScaleLog2 = dtype_of<E> == DType::FP16 ? 0.0f : kProbabilityScaleLog2;
template <class E>
inline constexpr float kUnscale = dtype_of<E> == DType::FP16 ? 1.0f : kProbabilityUnscale;

// A streamed tile: keys and values, or queries and dout.
template <class E, int HS, int kRows>
struct Streamed {
    SharedTile<E, kRows, HS> first, second;
    float lse_log2[kRows], delta[kRows];  // of queries; lse * log2(e) - kScaleLog2
};

// A block's kHeld held operands and its stream, and where they lie in shared memory.
template <class E, int HS, class Tiles, int kHeld>
class Block {
  public:
    using HeldTile = SharedTile<E, Tiles::kRows, HS>;
    using Stream = Streamed<E, HS, Tiles::kStreamed>;
    static constexpr size_t kStreamAt = Tiles::kInRegisters ? 0 : kHeld * sizeof(HeldTile);
    static constexpr size_t kSharedBytes = std::max(kHeld * sizeof(HeldTile), kStreamAt + 2 * sizeof(Stream));

    static LLMC_DEVICE int warp_row() { return threadIdx.x / 32 * Tiles::kWarpRows; }
    static LLMC_DEVICE Stream& stream(int slot) {
        return reinterpret_cast<Stream*>(dynamic_shared<char>() + kStreamAt)[slot];
    }

    // Starts to copy one operand's first `rows` rows.
    static LLMC_DEVICE void fetch(int operand, const E* from, int stride, int rows) {
        tile(operand).template fetch<Tiles::kThreads>(from, stride, rows);
    }

    // Once all are fetched, and before the stream starts.
    LLMC_DEVICE void hold() {
        if constexpr (Tiles::kInRegisters) {
            await_copies();
#pragma unroll
            for (int i = 0; i < kHeld; i++) registers_[i].load(in_shared(i));
            __syncthreads();
        }
    }

    LLMC_DEVICE auto held(int operand) const {
        if constexpr (Tiles::kInRegisters) {
            return registers_[operand];
        } else {
            return in_shared(operand);
        }
    }

    // The barrier also means that every warp is done with the stream's other buffer.
    static LLMC_DEVICE void await_copies() {
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
    }

    // Stores a warp's result through the operand's tile. A barrier must have ended the stream.
    template <class Scale>
    static LLMC_DEVICE void store(int operand, WarpTile<Tiles::kBands, HS>& result, E* to, int stride, int rows,
                                  Scale scale) {
        result.store(tile(operand), warp_row(), to, stride, rows, scale);
    }

  private:
    static LLMC_DEVICE HeldTile& tile(int operand) { return dynamic_shared<HeldTile>()[operand]; }
    static LLMC_DEVICE auto in_shared(int operand) {
        return SharedRows<E, Tiles::kBands, HS>(tile(operand), warp_row());
    }

    RegisterRows<E, Tiles::kBands, HS> registers_[kHeld];
};

// The block's rows, counted from the end of the sequence so that the most work goes first.
template <class Tiles>
LLMC_DEVICE int first_query_of(const Schedule& schedule, const Item& item) {
    return (schedule.per_head - 1 - item.index) * Tiles::kRows;
}

// Streams the keys and values that the block's queries see. For each step of them that this warp's queries see, it
// calls use(its first key, keys, values).
template <class Tiles, class Memory, class E, class Use>
LLMC_DEVICE void for_each_key_step(const Attention<E>& job, const Item& item, int first_query, Use use) {
    constexpr int kKeys = Tiles::kStreamed;
    const int kv = job.group.quotient(item.head), width = job.heads.qkv_width();
    const int begin = first_key_tile(job, item.b, first_query, kKeys) * kKeys,
              end = min(job.T, first_query + Tiles::kRows);
    const int end_of_warp = first_query + Memory::warp_row() + Tiles::kWarpRows;
    const E *keys = job.qkv + job.key_at(item.b, 0, kv), *values = job.qkv + job.value_at(item.b, 0, kv);
    const auto fetch = [&](int slot, int first) {
        Memory::stream(slot).first.template fetch<Tiles::kThreads>(keys + int64_t{first} * width, width, job.T - first);
        Memory::stream(slot).second.template fetch<Tiles::kThreads>(values + int64_t{first} * width, width,
                                                                    job.T - first);
    };
    fetch(0, begin);
    for (int first = begin, slot = 0; first < end; first += kKeys, slot ^= 1) {
        Memory::await_copies();
        if (first + kKeys < end) fetch(slot ^ 1, first + kKeys);
        const auto& tile = Memory::stream(slot);
#pragma unroll 1
        for (int step = 0; step < kKeys && first + step < end_of_warp; step += Tiles::kStep) {
            use(first + step, tile.first.template rows<Tiles::kStep>(step),
                tile.second.template rows<Tiles::kStep>(step));
        }
    }
    __syncthreads();
}

// out = softmax(Q K^T) V and lse, for the block's queries of one head.
template <class E, int HS, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads) forward_kernel(Attention<E> job, Schedule schedule) {
    using Scores = WarpTile<Tiles::kBands, Tiles::kStep>;
    using Memory = Block<E, HS, Tiles, 1>;
    const Item item = schedule.item(blockIdx.x);
    const int b = item.b, h = item.head, first = first_query_of<Tiles>(schedule, item);
    const int first_query = first + Memory::warp_row();
    const float slope = slope_per_scale(job, h);
    Memory block;
    block.fetch(0, job.qkv + job.query_at(b, first, h), job.heads.qkv_width(), job.T - first);
    block.hold();

    WarpTile<Tiles::kBands, HS> out;
    OnlineSoftmax<Scores::kOwnRows> softmax;
    for_each_key_step<Tiles, Memory>(job, item, first, [&](int first_key, const auto& keys, const auto& values) {
        const int ahead = first_key - first_query;
        Scores p;
        p.add_dots(block.held(0), keys);  // Q K^T
        add_alibi<RowsAre::Queries>(p, slope, ahead);
        apply_mask<RowsAre::Queries>(p, job.heads.mask(b), -INFINITY, ahead + Tiles::kStep > 0, first_query, ahead);
        softmax.absorb_lazily(p, job.scale_log2(), out);
        out.add_weighted(p, values);  // += P V
    });

    float inverse_sum[Scores::kOwnRows];
#pragma unroll
    for (int r = 0; r < Scores::kOwnRows; r++) {
        const float total = warp_reduce<Scores::kLanesPerRow>(softmax.sum[r], Sum{});
        const int query = first_query + Scores::row(r);
        if (Scores::column(0) == 0 && query < job.T)
            job.lse[job.row_at(b, query, h)] = fmaf(softmax.row_max[r], job.scale, logf(total));
        inverse_sum[r] = 1.0f / total;
    }
    block.store(0, out, job.out + job.out_at(b, first_query, h), job.heads.out_width(), job.T - first_query,
                [&](int r) { return inverse_sum[r]; });
}

// Past the end of the sequence, an infinite lse makes every probability 0.
template <class E>
LLMC_DEVICE float lse_at(const Attention<E>& job, int b, int query, int h) {
    return query < job.T ? job.lse[job.row_at(b, query, h)] : INFINITY;
}
template <class E>
LLMC_DEVICE float delta_at(const Attention<E>& job, int b, int query, int h) {
    return query < job.T ? job.delta[job.row_at(b, query, h)] : 0.0f;
}
template <class E>
LLMC_DEVICE float to_lse_log2(float lse) {
    return fmaf(lse, kLog2E, -kScaleLog2<E>);
}

// For each step of keys: P = exp(Q K^T - lse), dP = dout V^T, dS = P * (dP - delta), and dQ += dS K.
template <class E, int HS, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads) query_backward_kernel(Attention<E> job, Schedule schedule) {
    using Scores = WarpTile<Tiles::kBands, Tiles::kStep>;
    using Memory = Block<E, HS, Tiles, 2>;
    const Item item = schedule.item(blockIdx.x);
    const int b = item.b, h = item.head, first = first_query_of<Tiles>(schedule, item);
    const int first_query = first + Memory::warp_row();
    const float slope = slope_per_scale(job, h), scale = job.scale_log2();
    Memory block;
    block.fetch(0, job.qkv + job.query_at(b, first, h), job.heads.qkv_width(), job.T - first);
    block.fetch(1, job.dout + job.out_at(b, first, h), job.heads.out_width(), job.T - first);
    float lse_log2[Scores::kOwnRows], delta[Scores::kOwnRows];
#pragma unroll
    for (int r = 0; r < Scores::kOwnRows; r++) {
        lse_log2[r] = to_lse_log2<E>(lse_at(job, b, first_query + Scores::row(r), h));
        delta[r] = delta_at(job, b, first_query + Scores::row(r), h);
    }
    block.hold();

    WarpTile<Tiles::kBands, HS> dq;
    for_each_key_step<Tiles, Memory>(job, item, first, [&](int first_key, const auto& keys, const auto& values) {
        const int ahead = first_key - first_query;
        Scores s, ds;
        s.add_dots(block.held(0), keys);
        add_alibi<RowsAre::Queries>(s, slope, ahead);
        apply_mask<RowsAre::Queries>(s, job.heads.mask(b), -INFINITY, ahead + Tiles::kStep > 0, first_query, ahead);
        // With no branch between them, these exponentials can overlap the second GEMM.
        ds.add_dots(block.held(1), values);
        Scores::each(
            [&](int r, int c) { ds(r, c) = exp2_approx(fmaf(s(r, c), scale, -lse_log2[r])) * (ds(r, c) - delta[r]); });
        dq.add_weighted(ds, keys);
    });
    block.store(0, dq, job.dqkv + job.query_at(b, first_query, h), job.heads.qkv_width(), job.T - first_query,
                [&](int) { return job.scale * kUnscale<E>; });
}

// dV += P^T dout and dK += dS^T Q. Scores are transposed here, with a key as a row, so that P^T and dS^T come out as
// left operands. The block visits the queries of every head of its group.
template <class E, int HS, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads) key_backward_kernel(Attention<E> job, Schedule schedule) {
    using Scores = WarpTile<Tiles::kBands, Tiles::kStep>;
    using Memory = Block<E, HS, Tiles, 2>;
    constexpr int kQueries = Tiles::kStreamed;
    static_assert(2 * kQueries <= Tiles::kThreads);
    const Item item = schedule.item(blockIdx.x);
    const int b = item.b, kv = item.head, first = item.index * Tiles::kRows, first_key = first + Memory::warp_row();
    const int width = job.heads.qkv_width(), end_head = (kv + 1) * job.group.divisor;
    const float scale = job.scale_log2();
    Memory block;
    block.fetch(0, job.qkv + job.key_at(b, first, kv), width, job.T - first);
    block.fetch(1, job.qkv + job.value_at(b, first, kv), width, job.T - first);
    block.hold();

    // A thread loads one of the next tile's statistics, and stores it only after this tile, which hides the latency.
    const bool loads_lse = threadIdx.x < kQueries, loads_delta = !loads_lse && threadIdx.x < 2 * kQueries;
    const int own_query = threadIdx.x % kQueries;
    float statistic = 0;
    const auto fetch = [&](int slot, int h, int query) {
        auto& tile = Memory::stream(slot);
        tile.first.template fetch<Tiles::kThreads>(job.qkv + job.query_at(b, query, h), width, job.T - query);
        tile.second.template fetch<Tiles::kThreads>(job.dout + job.out_at(b, query, h), job.heads.out_width(),
                                                    job.T - query);
        if (loads_lse) statistic = lse_at(job, b, query + own_query, h);
        if (loads_delta) statistic = delta_at(job, b, query + own_query, h);
    };

    // One loop over (head, tile of queries), so that the double buffering carries on from one head to the next.
    WarpTile<Tiles::kBands, HS> dk, dv;
    const int end_query = job.heads.mask(b).end_query(first + Tiles::kRows - 1, job.T);
    int h = kv * job.group.divisor, query = first;
    fetch(0, h, query);
    for (int slot = 0; h < end_head; slot ^= 1) {
        auto& tile = Memory::stream(slot);
        if (loads_lse) tile.lse_log2[own_query] = to_lse_log2<E>(statistic);
        if (loads_delta) tile.delta[own_query] = statistic;
        block.await_copies();
        const bool last_of_head = query + kQueries >= end_query;
        const int next_head = h + last_of_head, next_query = last_of_head ? first : query + kQueries;
        if (next_head < end_head) fetch(slot ^ 1, next_head, next_query);

        const float slope = slope_per_scale(job, h);
#pragma unroll 1
        for (int step = 0; step < kQueries; step += Tiles::kStep) {
            const int first_query = query + step, ahead = first_key - first_query;
            if (ahead >= Tiles::kStep) continue;  // these queries are for the block's earlier warps
            const auto &queries = tile.first.template rows<Tiles::kStep>(step),
                       &dout = tile.second.template rows<Tiles::kStep>(step);
            Scores p, ds;
            p.add_dots(block.held(0), queries);
            add_alibi<RowsAre::Keys>(p, slope, ahead);
            apply_mask<RowsAre::Keys>(p, job.heads.mask(b), -INFINITY, ahead + Tiles::kWarpRows > 0, first_query,
                                      ahead);
            ds.add_dots(block.held(1), dout);
            Scores::each([&](int r, int c) {
                p(r, c) = exp2_approx(fmaf(p(r, c), scale, -tile.lse_log2[step + Scores::column(c)]));
                ds(r, c) = p(r, c) * (ds(r, c) - tile.delta[step + Scores::column(c)]);
            });
            dv.add_weighted(p, dout);
            dk.add_weighted(ds, queries);
        }
        h = next_head;
        query = next_query;
    }
    __syncthreads();
    block.store(0, dk, job.dqkv + job.key_at(b, first_key, kv), width, job.T - first_key,
                [&](int) { return job.scale * kUnscale<E>; });
    block.store(1, dv, job.dqkv + job.value_at(b, first_key, kv), width, job.T - first_key,
                [](int) { return kUnscale<E>; });
}

template <class E>
inline constexpr int kLeastArch = dtype_of<E> == DType::FP16 ? 75 : 80;
// Half of a T4's SM, or else the least that a GPU from arch 80 on gives a block.
template <class E>
inline constexpr size_t kMostSharedBytes = (dtype_of<E> == DType::FP16 ? 32 : 99) << 10;

// A block for each tile of rows of each of a sequence's `heads`.
template <class E, int HS, class Tiles, int kHeld>
void launch_over_tiles(void (*kernel)(Attention<E>, Schedule), const Attention<E>& job, int heads,
                       cudaStream_t stream) {
    constexpr size_t kBytes = Block<E, HS, Tiles, kHeld>::kSharedBytes;
    static_assert(kBytes <= kMostSharedBytes<E>);
    const Schedule schedule{heads, job.B * heads, static_cast<int>(ceil_div(job.T, Tiles::kRows))};
    launch(kernel, {static_cast<unsigned>(schedule.count()), Tiles::kThreads, kBytes, stream}, job, schedule);
}

// Calls body with the head size as a constant, and its Tilings, if these kernels can do the job on this GPU. It must be
// a constant because it sizes the accumulators, which are in registers.
template <class E, class Body>
bool with_tilings(const Attention<E>& job, Body body) {
    if (device_limits().arch < kLeastArch<E> || !aligned16(job.qkv, job.out, job.dout, job.dqkv)) return false;
    const auto attempt = [&](auto HS) {
        constexpr int kBytes = HS() * sizeof(E), kClass = kBytes <= 128 ? 128 : kBytes <= 256 ? 256 : 512;
        if (job.heads.HS != HS()) return false;
        if constexpr (dtype_of<E> == DType::BF16 && kBytes == kClass) {  // the usual sizes are worth a second set
            if (device_limits().shared_per_sm >= 160 << 10) return body(HS, Tilings<kClass, true>{}), true;
        }
        using Tight = std::conditional_t<dtype_of<E> == DType::FP16, TuringTilings<kClass>, Tilings<kClass, false>>;
        return body(HS, Tight{}), true;
    };
    using std::integral_constant;
    return attempt(integral_constant<int, 32>{}) || attempt(integral_constant<int, 64>{}) ||
           attempt(integral_constant<int, 80>{}) || attempt(integral_constant<int, 96>{}) ||
           attempt(integral_constant<int, 128>{});
}

template <class E>
bool supports(const Attention<E>& job) {
    return with_tilings(job, [](auto, auto) {});
}

template <class E>
void forward(const Attention<E>& job, cudaStream_t stream) {
    with_tilings(job, [&](auto HS, auto tilings) {
        using Tiles = typename decltype(tilings)::Forward;
        launch_over_tiles<E, HS(), Tiles, 1>(forward_kernel<E, HS(), Tiles>, job, job.heads.NH, stream);
    });
}

// Needs job.delta filled.
template <class E>
void backward(const Attention<E>& job, cudaStream_t stream) {
    with_tilings(job, [&](auto HS, auto tilings) {
        using Queries = typename decltype(tilings)::Queries;
        using Keys = typename decltype(tilings)::Keys;
        launch_over_tiles<E, HS(), Queries, 2>(query_backward_kernel<E, HS(), Queries>, job, job.heads.NH, stream);
        launch_over_tiles<E, HS(), Keys, 2>(key_backward_kernel<E, HS(), Keys>, job, job.heads.NKV, stream);
    });
}

}  // namespace llmc::cuda::sm80_attention
