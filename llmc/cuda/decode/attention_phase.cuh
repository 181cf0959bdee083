// Split-KV attention within the fused decoder, with QK-norm and RoPE before it. A task is one split of one query head
// of one sequence, and takes a whole block, whose warps share its keys. A head's last split also takes the new token,
// and merges the others. Tasks are dealt to the blocks in order, so a task waits only for earlier ones, and none can
// deadlock.
#pragma once

#include "llmc/cuda/common/row_ptx.cuh"
#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

// Without kPaged, the caches have no page table.
template <bool kPaged>
class AttentionTask {
    static constexpr int kEarlyLoads = 2 * kKeyLoads;  // of keys that are fetched before the query comes

  public:
    LLMC_DEVICE AttentionTask(const FusedJob& job, const SequenceStates& states, int row, KeySplits splits, int task)
        : job_(job),
          HS_(job.heads.HS),
          row_(row),
          position_(states.positions[row]),
          slot_(states.slots[row]),
          token_id_(states.tokens[row]),
          split_(job.head_count.quotient(task)),
          head_(task - split_ * job.heads.NH),
          kv_head_(job.group.quotient(head_)),
          last_(split_ + 1 == splits.count),
          first_key_(splits.start(split_)),
          end_key_(min(first_key_ + splits.length, position_)) {}

    // Receives values tagged tag - 1, and sends with `tag`.
    template <class Stopwatch>
    LLMC_DEVICE void run(int layer, uint32_t tag, Stopwatch& stopwatch) const {
        const KvView cache = own_head(layer);
        const HeadShape& shape = job_.head_shape;
        const int stride = Workers::kWarps * shape.keys_per_load();
        const int first = first_key_ + warp_index() * shape.keys_per_load();
        WarpAttention<true> attention(shape, position_, job_.heads.alibi ? job_.heads.alibi[head_] : 0.0f);
        // The cache's latency is hidden behind the wait for the query.
        const auto early = attention.template fetch<kEarlyLoads>(cache, first, stride, end_key_);
        receive_token(tag - 1);
        stopwatch.lap(kAttention, Stage::Wait);
        if (job_.qk_norm) normalise_token(job_.layers ? job_.layers[layer].qk_gains : nullptr);
        if (job_.rope_table) rotate_token();
        if (job_.layers && last_) finish_token(job_.layers[layer], cache);

        // Each warp takes its share of the split's keys, and leaves a partial result in shared memory.
        attention.set_query(token());
        if (first < end_key_) attention.absorb(early);
        attention.absorb_run(cache, first + kEarlyLoads * stride, stride, end_key_);
        if (last_ && warp_index() == Workers::kWarps - 1) attention.absorb_newest(token() + HS_, token() + 2 * HS_);
        attention.store_partial(partial(warp_index()));
        if (last_ && split_ > 0) receive_partials(tag);
        Workers::sync();
        stopwatch.lap(kAttention, Stage::Compute);

        if (Workers::rank() < HS_) send_column(Workers::rank(), tag);
        stopwatch.lap(kAttention, Stage::Finish);
        if (head_ == kv_head_ * static_cast<int>(job_.group.divisor)) store_and_prefetch(cache, layer);
        Workers::sync();
    }

  private:
    // The workspace holds the token's query, key and value, then partial results: the warps', then earlier splits'.
    LLMC_DEVICE floatX* token() const { return shared_at<floatX>(job_.plan.workspace_at); }
    LLMC_DEVICE float* partial(int index) const {
        return reinterpret_cast<float*>(token() + 3 * HS_) + index * job_.head_shape.partial_floats();
    }

    LLMC_DEVICE KvView own_head(int layer) const {
        KvCache cache = job_.caches[layer];
        if (!kPaged) cache.page_table = nullptr;
        return {cache, job_.heads, slot_, kv_head_};
    }

    // Where an earlier split of this head leaves its partial result for the last.
    LLMC_DEVICE LLBuffer<float> split_buffer(int split) const {
        const int index = (row_ * job_.heads.NH + head_) * job_.plan.max_splits + split;
        return job_.split_partials.from(index * job_.head_shape.partial_floats());
    }

    // Picks this head's query, key and value out of the QKV GEMV's output.
    LLMC_DEVICE void receive_token(uint32_t tag) const {
        const int payloads = HS_ / Payload<floatX>::size;
        const auto locate = [&](int p) {
            const int part = (p >= payloads) + (p >= 2 * payloads);
            return p + ((part == 0 ? head_ : job_.heads.NH + (part - 1) * job_.heads.NKV + kv_head_) - part) * payloads;
        };
        job_.outputs[kQkv]
            .from(row_ * job_.heads.qkv_width())
            .receive(3 * payloads, Workers::rank(), Workers::kThreads, tag, locate,
                     [&](int p, Payload<floatX> payload) { reinterpret_cast<Payload<floatX>*>(token())[p] = payload; });
        Workers::sync();
    }

    // QK-norm. The first warp takes the query, and the second the key.
    LLMC_DEVICE void normalise_token(const floatX* gains) const {
        if (warp_index() < 2) {
            const int first = warp_index() * HS_, end = first + HS_;
            float squares = 0.0f;
            for (int c = first + lane_index(); c < end; c += kWarpSize) {
                squares = fmaf(to_float(token()[c]), to_float(token()[c]), squares);
            }
            const float rstd = rsqrtf(__fdividef(warp_sum(squares), static_cast<float>(HS_)) + job_.norm.eps);
            for (int c = first + lane_index(); c < end; c += kWarpSize) {
                token()[c] = from_float<floatX>(to_float(token()[c]) * rstd * (gains ? to_float(gains[c]) : kQkGain));
            }
        }
        Workers::sync();
    }

    // RoPE, with a worker for each pair of the query, and then of the key.
    LLMC_DEVICE void rotate_token() const {
        if (Workers::rank() < HS_) {
            const int half = HS_ / 2, of_key = Workers::rank() >= half, i = Workers::rank() - of_key * half;
            const float* angles = job_.rope_table + int64_t{position_} * HS_;
            floatX* pair = token() + of_key * HS_ + i;
            const float x = to_float(pair[0]), y = to_float(pair[half]), cosine = angles[i], sine = angles[half + i];
            pair[0] = from_float<floatX>(x * cosine - y * sine);
            pair[half] = from_float<floatX>(y * cosine + x * sine);
        }
        Workers::sync();
    }

    // Value embeddings and key shift, as llmc/ops/key_shift.h decodes, with a worker for each column. Every task that
    // needs the new key does this for itself, and they all write the same bits.
    LLMC_DEVICE void finish_token(const LayerAttention& layer, const KvView& cache) const {
        const int c = Workers::rank();
        floatX *key = token() + HS_ + c, *value = key + HS_;
        if (c < HS_ && layer.value_table) {
            const floatX own = layer.value_table[(int64_t{token_id_} * job_.heads.NKV + kv_head_) * HS_ + c];
            *value = from_float<floatX>(to_float(*value) + to_float(own));
        }
        if (c < HS_ && layer.shifts_keys && c / (HS_ / 4) % 2 == 1) {
            if (position_ + 1 < job_.rows.capacity) *cache.key(position_ + 1, c) = *key;
            *key = position_ > 0 ? *cache.key(position_, c) : floatX{};
        }
        Workers::sync();
    }

    LLMC_DEVICE void receive_partials(uint32_t tag) const {
        auto* to = reinterpret_cast<Payload<float>*>(partial(Workers::kWarps));
        split_buffer(0).receive(split_ * job_.head_shape.partial_floats() / Payload<float>::size, Workers::rank(),
                                Workers::kThreads, tag, [&](int p, Payload<float> payload) { to[p] = payload; });
    }

    // Merges one column of the partial results. The last split sends the head's output on to the projection, and any
    // other sends a partial result to the last.
    LLMC_DEVICE void send_column(int column, uint32_t tag) const {
        const MergedColumn merged(partial(0), Workers::kWarps + (last_ ? split_ : 0), job_.head_shape, column);
        if (last_)
            return job_.inputs[kAttProj].send((row_ * job_.heads.NH + head_) * HS_ + column, merged.output(), tag);
        const LLBuffer<float> buffer = split_buffer(split_);
        buffer.send(column, merged.weighted[0], tag);
        if (column < 2) buffer.send(HS_ + column, column == 0 ? merged.row_max : merged.sum, tag);
    }

    // The last warp, which merges nothing, stores the new key and value. It then prefetches the next layer's keys and
    // values of this split into L2.
    LLMC_DEVICE void store_and_prefetch(const KvView& cache, int layer) const {
        constexpr int kMaxBytes = 64 << 10;
        if (warp_index() != Workers::kWarps - 1) return;
        for (int c = lane_index() * x128::size; last_ && c < HS_; c += kWarpSize * x128::size) {
            store128(cache.key(position_, c), load128(token() + HS_ + c));
            store128(cache.value(position_, c), load128(token() + 2 * HS_ + c));
        }
        const KvView next = own_head(layer + 1 < job_.L ? layer + 1 : 0);
        if (kPaged && job_.paged) {  // a lane for each page
            const int first = (first_key_ / kPagePositions + lane_index()) * kPagePositions;
            const int bytes = min(+kPagePositions, end_key_ - first) * HS_ * static_cast<int>(sizeof(floatX));
            if (bytes > 0) prefetch_l2(next.key(first), bytes), prefetch_l2(next.value(first), bytes);
            return;
        }
        const int bytes = min((end_key_ - first_key_) * HS_ * static_cast<int>(sizeof(floatX)), kMaxBytes);
        prefetch_to_l2(next.key(first_key_), bytes);
        prefetch_to_l2(next.value(first_key_), bytes);
    }

    const FusedJob& job_;
    const int HS_, row_, position_, slot_, token_id_, split_, head_, kv_head_;
    const bool last_;
    const int first_key_, end_key_;
};

// Runs this block's tasks. Those of all the sequences are numbered in one row, and dealt round the blocks.
template <bool kPaged, class Stopwatch>
LLMC_DEVICE void attend(const FusedJob& job, const SequenceStates& states, int layer, uint32_t tag,
                        Stopwatch& stopwatch) {
    int task = static_cast<int>(blockIdx.x);
    const AttentionMask window{job.layers ? job.layers[layer].window : kNoWindow};
    for (int row = 0; row < job.rows.N; row++) {
        const int position = states.positions[row],
                  first_key = max(window.first_key(position), states.document_starts[row]);
        const KeySplits splits(first_key, position, job.plan.keys_per_split, job.plan.max_splits);
        const int tasks = splits.count * job.heads.NH;
        for (; task < tasks; task += static_cast<int>(gridDim.x)) {
            AttentionTask<kPaged>(job, states, row, splits, task).run(layer, tag, stopwatch);
        }
        task -= tasks;
    }
}

}  // namespace llmc::cuda
