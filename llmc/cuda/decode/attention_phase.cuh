// Attention within the fused decoder. A task is one split of one query head of one sequence, and takes a whole block.
// A head's last split also takes the new token, and merges the others. Tasks are dealt to the blocks in order, so a
// task waits only for earlier ones.
#pragma once

#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

class AttentionTask {
    static constexpr int kEarlyLoads = 2 * kKeyLoads;  // of keys that are fetched before the query comes

  public:
    LLMC_DEVICE AttentionTask(const FusedJob& job, const StepPlaces& places, int row, KeySplits splits, int task)
        : job_(job),
          HS_(job.heads.HS),
          row_(row),
          position_(places.positions[row]),
          slot_(places.slots[row]),
          split_(job.head_count.quotient(task)),
          head_(task - split_ * job.heads.NH),
          kv_head_(job.group.quotient(head_)),
          last_(split_ + 1 == splits.count),
          first_key_(split_ * splits.length),
          end_key_(min(first_key_ + splits.length, position_)) {}

    // Reads mail tagged tag - 1, and posts with `tag`.
    template <class Stopwatch>
    LLMC_DEVICE void run(int layer, uint32_t tag, Stopwatch& stopwatch) const {
        const KvCache cache = own_head(layer);
        const HeadShape& shape = job_.head_shape;
        const int stride = Workers::kWarps * shape.keys_per_load();
        const int first = first_key_ + warp_index() * shape.keys_per_load();
        WarpAttention<true> attention(shape, position_, job_.heads.alibi ? job_.heads.alibi[head_] : 0.0f);
        const auto early = attention.fetch<kEarlyLoads>(cache.keys, cache.values, first, stride, end_key_);
        receive_token(tag - 1);
        stopwatch.lap(kAttention, Stage::Wait);
        if (job_.rope_table) rotate_token();

        attention.set_query(token());
        if (first < end_key_) attention.absorb(early);
        attention.absorb_run(cache.keys, cache.values, first + kEarlyLoads * stride, stride, end_key_);
        if (last_ && warp_index() == Workers::kWarps - 1) attention.absorb_newest(token() + HS_, token() + 2 * HS_);
        attention.store_partial(partial(warp_index()));
        if (last_ && split_ > 0) receive_partials(tag);
        Workers::sync();
        stopwatch.lap(kAttention, Stage::Compute);

        if (Workers::rank() < HS_) post_column(Workers::rank(), tag);
        stopwatch.lap(kAttention, Stage::Finish);
        if (head_ == kv_head_ * static_cast<int>(job_.group.divisor)) tend_cache(cache, layer);
        Workers::sync();
    }

  private:
    // The workspace holds the token's query, key and value, then partial results: the warps', then earlier splits'.
    LLMC_DEVICE floatX* token() const { return shared_at<floatX>(job_.plan.workspace_at); }
    LLMC_DEVICE float* partial(int index) const {
        return reinterpret_cast<float*>(token() + 3 * HS_) + index * job_.head_shape.partial_floats();
    }

    LLMC_DEVICE KvCache own_head(int layer) const {
        const KvCache cache = job_.caches[layer];
        const int64_t start = cache_offset(cache, job_.heads, slot_, kv_head_);
        return {cache.keys + start, cache.values + start, cache.capacity};
    }

    LLMC_DEVICE Mailbox<float> split_mail(int split) const {
        const int index = (row_ * job_.heads.NH + head_) * job_.plan.max_splits + split;
        return job_.split_partials.from(index * job_.head_shape.partial_floats());
    }

    LLMC_DEVICE void receive_token(uint32_t tag) const {
        const int pieces = HS_ / Piece<floatX>::size;
        const auto locate = [&](int p) {
            const int part = (p >= pieces) + (p >= 2 * pieces);
            return p + ((part == 0 ? head_ : job_.heads.NH + (part - 1) * job_.heads.NKV + kv_head_) - part) * pieces;
        };
        job_.outputs[kQkv]
            .from(row_ * job_.heads.qkv_width())
            .collect(3 * pieces, Workers::rank(), Workers::kThreads, tag, locate,
                     [&](int p, Piece<floatX> piece) { reinterpret_cast<Piece<floatX>*>(token())[p] = piece; });
        Workers::sync();
    }

    // A worker for each pair of the query, and then of the key.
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

    LLMC_DEVICE void receive_partials(uint32_t tag) const {
        auto* to = reinterpret_cast<Piece<float>*>(partial(Workers::kWarps));
        split_mail(0).collect(split_ * job_.head_shape.partial_floats() / Piece<float>::size, Workers::rank(),
                              Workers::kThreads, tag, [&](int p, Piece<float> piece) { to[p] = piece; });
    }

    LLMC_DEVICE void post_column(int column, uint32_t tag) const {
        const MergedColumn merged(partial(0), Workers::kWarps + (last_ ? split_ : 0), job_.head_shape, column);
        if (last_)
            return job_.inputs[kAttProj].post((row_ * job_.heads.NH + head_) * HS_ + column, merged.output(), tag);
        const Mailbox<float> mail = split_mail(split_);
        mail.post(column, merged.blend, tag);
        if (column < 2) mail.post(HS_ + column, column == 0 ? merged.top : merged.mass, tag);
    }

    // The last warp, which merges nothing, stores the new key and value, and sends for the next layer's earlier ones.
    LLMC_DEVICE void tend_cache(const KvCache& cache, int layer) const {
        constexpr int kMaxBytes = 64 << 10;
        if (warp_index() != Workers::kWarps - 1) return;
        for (int c = lane_index() * x128::size; last_ && c < HS_; c += kWarpSize * x128::size) {
            store128(cache.keys + int64_t{position_} * HS_ + c, load128(token() + HS_ + c));
            store128(cache.values + int64_t{position_} * HS_ + c, load128(token() + 2 * HS_ + c));
        }
        const KvCache next = own_head(layer + 1 < job_.L ? layer + 1 : 0);
        const int bytes = min((end_key_ - first_key_) * HS_ * static_cast<int>(sizeof(floatX)), kMaxBytes);
        prefetch_to_l2(next.keys + int64_t{first_key_} * HS_, bytes);
        prefetch_to_l2(next.values + int64_t{first_key_} * HS_, bytes);
    }

    const FusedJob& job_;
    const int HS_, row_, position_, slot_, split_, head_, kv_head_;
    const bool last_;
    const int first_key_, end_key_;
};

template <class Stopwatch>
LLMC_DEVICE void attend(const FusedJob& job, const StepPlaces& places, int layer, uint32_t tag, Stopwatch& stopwatch) {
    int task = static_cast<int>(blockIdx.x);
    for (int row = 0; row < job.rows.N; row++) {
        const KeySplits splits(places.positions[row], job.plan.keys_per_split, job.plan.max_splits);
        const int tasks = splits.count * job.heads.NH;
        for (; task < tasks; task += static_cast<int>(gridDim.x)) {
            AttentionTask(job, places, row, splits, task).run(layer, tag, stopwatch);
        }
        task -= tasks;
    }
}

}  // namespace llmc::cuda
