// FlashAttention for a CPU: blocks of 64 queries against blocks of keys, with an online softmax and no T x T buffer.
// Scores are held as (keys, queries), so a lane is one query: the softmax never sums across lanes, and keys and values
// of any size are read where they lie.
#include "llmc/cpu/attention.h"

#include "llmc/cpu/elementwise.h"
#include "llmc/cpu/simd/subnormals.h"
#include "llmc/cpu/simd/tile.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

constexpr int kKeyBlock = 64;
constexpr int kDiagonalKeys = 32;  // smaller steps along the diagonal skip more of what is masked
constexpr float kMasked = -__builtin_inff();
constexpr Rows<const float> kNoAddend{nullptr, 0};

// Hands out pieces of the thread's scratch.
class Scratch {
  public:
    explicit Scratch(int64_t floats) : next_(static_cast<float*>(thread_scratch(floats * sizeof(float)))) {}

    Rows<float> take(int64_t rows, int64_t width) {
        next_ += rows * width;
        return {next_ - rows * width, width};
    }

  private:
    float* next_;
};

// A run of keys, and the columns [col, col + cols) of a block of queries that can see any of them.
struct Step {
    int key, keys, col, cols;
};

// One query head of one sequence, at one block of queries.
struct QueryBlock {
    Rows<const float> q, k, v;  // from position 0, but k and v from `origin`
    AttentionMask mask;
    int HS, first, count;
    int origin = 0, skipped = 0;  // the results of the first `skipped` queries are not wanted
    float scale, slope;

    QueryBlock(const AttentionInputs& inputs, int h, int first_query)
        : mask(inputs.mask), HS(inputs.heads.HS), first(first_query), count(min(kQueryBlock, inputs.T - first)) {
        const Heads& heads = inputs.heads;
        q = {inputs.qkv + h * HS, heads.qkv_width()};
        k = {inputs.qkv + (heads.NH + h / heads.group()) * HS, heads.qkv_width()};
        v = k.from(0, heads.NKV * HS);
        scale = 1 / __builtin_sqrtf(static_cast<float>(HS));
        slope = heads.alibi ? heads.alibi[h] : 0;
    }

    int padded_count() const { return static_cast<int>(round_up(count, kLanes)); }

    // Whole blocks of keys from the first that these queries see, and then the diagonal.
    template <class Body>
    void for_each_step(Body body) const {
        const int lowest = skipped / kLanes * kLanes;
        for (int key = mask.first_key(first + skipped) / kKeyBlock * kKeyBlock; key < first; key += kKeyBlock)
            body(Step{key, kKeyBlock, lowest, padded_count() - lowest});
        for (int key = 0; key < count; key += kDiagonalKeys) {
            const int col = max(key, lowest);
            body(Step{first + key, min(kDiagonalKeys, count - key), col, padded_count() - col});
        }
    }

    // out (keys, queries) = the step's rows of `rows` * transposed (HS, queries).
    void dot(Rows<float> out, Rows<const float> rows, Rows<const float> transposed, const Step& step) const {
        multiply({out.from(0, step.col), kNoAddend, rows.from(step.key - origin, 0), 1, transposed.from(0, step.col),
                  step.keys, step.cols, HS});
    }

    // The step's keys . queries. Those that are too far back are masked here, and `score` masks the future.
    void dot_keys(Rows<float> out, Rows<const float> transposed_queries, const Step& step) const {
        dot(out, k, transposed_queries, step);
        for (int key = 0; key < step.keys && mask.too_far_back(first + count - 1, step.key + key); key++) {
            for (int col = step.col; col < count; col++) {
                if (mask.too_far_back(first + col, step.key + key)) out[key][col] = kMasked;
            }
        }
    }

    // sums (HS, queries) += the step's rows of `rows`, transposed, * weights (keys, queries). They go through `dense`,
    // as walking down the columns of qkv would keep hitting the same cache sets.
    void add_weighted(Rows<float> sums, Rows<const float> rows, Rows<const float> weights, Rows<float> dense,
                      const Step& step) const {
        copy_rows(dense, rows.from(step.key - origin, 0), step.keys, HS);
        const Rows<float> c = sums.from(0, step.col);
        multiply({c, c, {dense.data, 1}, dense.stride, weights.from(0, step.col), HS, step.cols, step.keys});
    }

    // Key position minus query position, for the step's first key.
    Vec distance(const Step& step, int col) const { return to_float(step.key - first - col - lane_index()); }

    Vec score(Vec dot, Vec distance) const {
        return AttentionMask::in_future(Vec{}, distance) ? splat(kMasked) : fma(dot, splat(scale), distance * slope);
    }
};

void clear(Rows<float> rows, int count, int width) {
    for (int r = 0; r < count; r++) memset(rows[r], 0, width * sizeof(float));
}

// to (count,HS) = from (HS,count) transposed, touching nothing beside it.
void store_transposed(Rows<float> to, Rows<const float> from, Rows<float> dense, int count, int HS) {
    transpose(dense, from, HS, count);
    for (int r = 0; r < count; r++) {
        for_each_vector(HS, [&](int64_t i, int n) { store(to[r] + i, load(dense[r] + i), n); });
    }
}

// Each query's largest score so far, and its sums of exp(score - that) alone and times the values.
struct OnlineSoftmax {
    Rows<float> weighted;
    float row_max[kQueryBlock], total[kQueryBlock];

    OnlineSoftmax(Rows<float> room, int HS) : weighted(room), total{} {
        for (float& most : row_max) most = AttentionMask::kInitialMax;
        clear(weighted, 1, HS * kQueryBlock);
    }

    // `dots` (keys, queries) and `dense` (keys, HS) are overwritten.
    void add(const QueryBlock& block, Rows<const float> transposed_queries, Rows<float> dots, Rows<float> dense,
             const Step& step) {
        block.dot_keys(dots, transposed_queries, step);
        for (int col = step.col; col < step.col + step.cols; col += kLanes) absorb(block, dots, step, col);
        block.add_weighted(weighted, block.v, dots, dense, step);
    }

    void normalise(const QueryBlock& block) const {
        for (int col = 0; col < block.count; col += kLanes) rescale(col, 1.0f / load(total + col), block.HS);
    }

    // Turns one vector of queries' dot products into weights.
    void absorb(const QueryBlock block, Rows<float> dots, const Step step, int col) {
        const Vec old_max = load(row_max + col);
        Vec new_max = old_max, distance = block.distance(step, col), sum{};
        for (int key = 0; key < step.keys; key++, distance += 1.0f) {
            const Vec score = block.score(load(dots[key] + col), distance);
            store(dots[key] + col, score);
            new_max = max(score, new_max);
        }
        for (int key = 0; key < step.keys; key++) {
            const Vec weight = exp(load(dots[key] + col) - new_max);
            store(dots[key] + col, weight);
            sum += weight;
        }
        const Vec factor = exp(old_max - new_max);
        store(row_max + col, new_max);
        store(total + col, fma(load(total + col), factor, sum));
        rescale(col, factor, block.HS);
    }

    void rescale(int col, Vec factor, int HS) const {
        for (int d = 0; d < HS; d++) store(weighted[d] + col, load(weighted[d] + col) * factor);
    }
};

LLMC_INLINE float dot_product(const float* a, const float* b, int count) {
    Vec total{};
    for_each_vector(count, [&](int64_t i, int n) { total = fma(load(a + i, n), load(b + i, n), total); });
    return sum(total);
}

// The processor's own prefetching stops where a page of the KV cache ends. Not tuned: at a head size of 64 this is
// 4 KB, about as far as a GEMM fetches its weights ahead.
constexpr int kPrefetchPositions = 16;

LLMC_INLINE void prefetch_row(const float* row, int count) {
    for (int i = 0; i < count; i += kLineFloats) __builtin_prefetch(row + i);
}

// Turns dot products into probabilities, and the probabilities' gradients into those of the dot products.
void softmax_backward(const QueryBlock block, Rows<float> dots, Rows<float> grads, const float* lse,
                      const float* expected, const Step step) {
    for (int col = step.col; col < step.col + step.cols; col += kLanes) {
        const int n = min(kLanes, block.count - col);
        const Vec log_total = load(lse + col, n), mean = load(expected + col, n);
        Vec distance = block.distance(step, col);
        for (int key = 0; key < step.keys; key++, distance += 1.0f) {
            const Vec probability = exp(block.score(load(dots[key] + col), distance) - log_total);
            store(dots[key] + col, probability);
            store(grads[key] + col, probability * (load(grads[key] + col) - mean) * block.scale);
        }
    }
}

struct HeadGradients {
    Rows<float> q, k, v;  // from position 0
};

// dout, out and lse begin at the block's first query.
void block_backward(const HeadGradients& d, const QueryBlock& block, Rows<const float> dout, Rows<const float> out,
                    const float* lse) {
    const int HS = block.HS, count = block.count;
    const int64_t width = round_up(HS, kLanes);
    Scratch scratch((6 * width + 2 * kKeyBlock) * kQueryBlock);
    const Rows<float> q_t = scratch.take(HS, kQueryBlock), dout_t = scratch.take(HS, kQueryBlock),
                      dq_t = scratch.take(HS, kQueryBlock), q_dense = scratch.take(kQueryBlock, width),
                      dout_dense = scratch.take(kQueryBlock, width), dense = scratch.take(kQueryBlock, width),
                      probabilities = scratch.take(kKeyBlock, kQueryBlock),
                      grads = scratch.take(kKeyBlock, kQueryBlock);
    copy_rows(q_dense, block.q.from(block.first, 0), count, HS);
    copy_rows(dout_dense, dout, count, HS);
    transpose(q_t, q_dense, count, HS);
    transpose(dout_t, dout_dense, count, HS);
    clear(dq_t, 1, HS * kQueryBlock);
    float expected[kQueryBlock];  // the probabilities' gradients, averaged by the probabilities
    for (int i = 0; i < count; i++) expected[i] = dot_product(dout_dense[i], out[i], HS);

    block.for_each_step([&](const Step& step) {
        block.dot_keys(probabilities, q_t, step);
        block.dot(grads, block.v, dout_t, step);
        softmax_backward(block, probabilities, grads, lse, expected, step);
        const Rows<float> dk = d.k.from(step.key, 0), dv = d.v.from(step.key, 0);
        const int queries = count - step.col;
        multiply({dv, dv, probabilities.from(0, step.col), 1, dout_dense.from(step.col, 0), step.keys, HS, queries});
        multiply({dk, dk, grads.from(0, step.col), 1, q_dense.from(step.col, 0), step.keys, HS, queries});
        block.add_weighted(dq_t, block.k, grads, dense, step);
    });
    store_transposed(d.q.from(block.first, 0), dq_t, dense, count, HS);
}

}  // namespace

void attend(float* out, float* lse, const AttentionInputs& inputs, int h, int first) {
    static_assert(kKeyBlock == kQueryBlock, "`dense` holds either");
    const FlushSubnormals flush;
    const QueryBlock block(inputs, h, first);
    const int HS = block.HS;
    const int64_t width = round_up(HS, kLanes);
    Scratch scratch((3 * width + kKeyBlock) * kQueryBlock);
    const Rows<float> q_t = scratch.take(HS, kQueryBlock), dense = scratch.take(kKeyBlock, width),
                      dots = scratch.take(kKeyBlock, kQueryBlock);
    OnlineSoftmax softmax(scratch.take(HS, kQueryBlock), HS);
    transpose(q_t, block.q.from(first, 0), block.count, HS);

    block.for_each_step([&](const Step& step) { softmax.add(block, q_t, dots, dense, step); });
    softmax.normalise(block);
    const Rows<float> rows{out + h * HS, inputs.heads.out_width()};
    store_transposed(rows.from(first, 0), softmax.weighted, dense, block.count, HS);
    lse += int64_t{h} * inputs.T + first;
    for (int i = 0; i < block.count; i++) lse[i] = softmax.row_max[i] + __builtin_logf(softmax.total[i]);
}

void attend_backward(float* dqkv, const float* dout, const float* out, const float* lse, const AttentionInputs& inputs,
                     int kv) {
    const FlushSubnormals flush;
    const Heads& heads = inputs.heads;
    const int HS = heads.HS, T = inputs.T;
    const Rows<float> all{dqkv, heads.qkv_width()}, dk = all.from(0, (heads.NH + kv) * HS),
                                                    dv = dk.from(0, heads.NKV * HS);
    const Rows<const float> douts{dout, heads.out_width()}, outs{out, heads.out_width()};
    clear(dk, T, HS);
    clear(dv, T, HS);
    for (int h = kv * heads.group(); h < (kv + 1) * heads.group(); h++) {
        for (int first = 0; first < T; first += kQueryBlock) {
            block_backward({all.from(0, h * HS), dk, dv}, QueryBlock(inputs, h, first), douts.from(first, h * HS),
                           outs.from(first, h * HS), lse + int64_t{h} * T + first);
        }
    }
}

// The queries keep the lanes and the steps that they have in `attend`, which is why a chunk's bounds change no bit.
void attend_chunk(const CachedQueries& queries) {
    const FlushSubnormals flush;
    const Heads& heads = queries.heads;
    const KvView head(queries.cache, heads, queries.slot, queries.h / heads.group());
    const int HS = heads.HS, skipped = queries.first % kQueryBlock, wanted = queries.end - queries.first;
    const int64_t width = round_up(HS, kLanes);
    Scratch scratch((5 * width + kKeyBlock) * kQueryBlock);
    const Rows<float> q_t = scratch.take(HS, kQueryBlock), dense = scratch.take(kKeyBlock, width),
                      dots = scratch.take(kKeyBlock, kQueryBlock), keys = scratch.take(kKeyBlock, width),
                      values = scratch.take(kKeyBlock, width);
    QueryBlock block({queries.query - queries.h * HS, heads, heads.mask(queries.slot), queries.end}, queries.h,
                     queries.first - skipped);
    block.k = keys, block.v = values, block.skipped = skipped;
    OnlineSoftmax softmax(scratch.take(HS, kQueryBlock), HS);
    clear(dense, skipped, HS);
    copy_rows(dense.from(skipped, 0), block.q, wanted, HS);
    transpose(q_t, dense, block.count, HS);

    block.for_each_step([&](const Step& step) {
        static_assert(kDiagonalKeys % kPagePositions == 0, "a step starts where a page does");
        for (int key = 0; key < step.keys; key += kPagePositions) {
            const int run = min(kPagePositions, step.keys - key);
            copy_rows(keys.from(key, 0), {head.key(step.key + key), HS}, run, HS);
            copy_rows(values.from(key, 0), {head.value(step.key + key), HS}, run, HS);
        }
        block.origin = step.key;
        softmax.add(block, q_t, dots, dense, step);
    });
    softmax.normalise(block);
    store_transposed(values, softmax.weighted, dense, block.count, HS);
    for (int i = 0; i < wanted; i++) {
        memcpy(queries.out + int64_t{i} * heads.out_width(), values[skipped + i], HS * sizeof(float));
    }
}

void attend_cached(const CachedQueries& queries) {
    const FlushSubnormals flush;
    const Heads& heads = queries.heads;
    const KvView head(queries.cache, heads, queries.slot, queries.h / heads.group());
    const int HS = heads.HS, first = heads.mask(queries.slot).first_key(queries.first), count = queries.end - first;
    const int64_t width = round_up(HS, kLanes);
    Scratch scratch(count + width);
    const Rows<float> spare = scratch.take(1, width), weights = scratch.take(1, count), result{queries.out, 0};
    const float scale = 1 / __builtin_sqrtf(static_cast<float>(HS)), slope = heads.alibi ? heads.alibi[queries.h] : 0;
    for (int t = 0; t < count; t++) {
        prefetch_row(head.key(first + min(t + kPrefetchPositions, count - 1)), HS);
        weights.data[t] =
            dot_product(queries.query, head.key(first + t), HS) * scale + slope * static_cast<float>(t + 1 - count);
    }
    const float total = sum_of_exp(weights.data, weights.data, max_of(weights.data, count), 1, count);
    // The tile reads whole vectors, so the rows whose last vector would pass the end go through a padded copy.
    const int in_place = max(0, count - static_cast<int>(ceil_div(width - HS, HS)));
    if (queries.cache.page_table) {  // the tile's sum, in its order, over rows that are not evenly spaced
        clear(spare, 1, static_cast<int>(width));
        for (int t = 0; t < in_place; t++) {
            prefetch_row(head.value(first + min(t + kPrefetchPositions, count - 1)), HS);
            const float* value = head.value(first + t);
            const Vec weight = splat(weights.data[t]);
            for_each_vector(HS, [&](int64_t i, int n) {
                store(spare.data + i, fma(weight, load(value + i, n), load(spare.data + i)));
            });
        }
        memcpy(queries.out, spare.data, HS * sizeof(float));
    } else {
        multiply({result, kNoAddend, weights, 1, {head.value(first), HS}, 1, HS, in_place});
    }
    for (int t = in_place; t < count; t++) {
        copy_rows(spare, {head.value(first + t), HS}, 1, HS);
        multiply({result, result, weights.from(0, t), 1, spare, 1, HS, 1});
    }
    scale_by(queries.out, 1 / total, HS);
}

}  // namespace llmc::cpu::LLMC_ISA
