// QK-norm, RoPE, attention and the KV cache: shares the kernels' tasks among the threads.
#include "llmc/cpu/attention.h"

#include <algorithm>
#include <cmath>

#include "llmc/cpu/elementwise.h"
#include "llmc/ops/key_shift.h"
#include "llmc/ops/profile.h"

namespace llmc {

using namespace cpu;

namespace {

void rotate(float* qkv, const float* table, const int* positions, const Heads& heads, int64_t N, int T,
            float direction) {
    parallel_rows(N, heads.qkv_width(), [&](int64_t row) {
        const float* angles = table + (positions ? positions[row] : row % T) * heads.HS;
        LLMC_FOR_ISA(rotate_heads)(qkv + row * heads.qkv_width(), heads.NH + heads.NKV, heads.HS, angles, direction);
    });
}

// Calls body(offset in qkv, index in stats.rstd, offset in stats.normed, offset in the gains) for each query and key
// head.
template <class Body>
void for_each_qk_head(const Heads& heads, int64_t N, Body body) {
    const int count = heads.NH + heads.NKV, HS = heads.HS;
    parallel_rows(N, heads.qkv_width(), [&](int64_t n) {
        for (int h = 0; h < count; h++) {
            body(n * heads.qkv_width() + int64_t{h} * HS, n * count + h, heads.normed_row(N, n, h) * HS,
                 h < heads.NH ? 0 : HS);
        }
    });
}

// A rotation keeps lengths and dot products. So with one gain for all columns, the norm's gradient can be taken from
// the rotated heads, before it is turned back.
void fixed_qk_norm_backward(const AttentionBackward& job, int64_t N) {
    for_each_qk_head(job.heads, N, [&](int64_t at, int64_t index, int64_t, int) {
        const auto kernel = LLMC_FOR_ISA(normalise_head_backward);
        kernel(job.dqkv + at, job.qkv + at, 1 / kQkGain, kQkGain * job.stats.rstd[index], job.heads.HS);
    });
}

void learned_qk_norm_backward(const AttentionBackward& job, int64_t N) {
    const int HS = job.heads.HS;
    for_each_qk_head(job.heads, N, [&](int64_t at, int64_t index, int64_t normed_at, int gains_at) {
        float *grad = job.dqkv + at, *normed = job.stats.normed + normed_at;
        auto* before_gains = static_cast<float*>(thread_scratch(HS * sizeof(float)));
        std::copy_n(grad, HS, before_gains);
        LLMC_FOR_ISA(multiply_by)(grad, job.transform.gains + gains_at, HS);
        LLMC_FOR_ISA(normalise_head_backward)(grad, normed, 1, job.stats.rstd[index], HS);
        LLMC_FOR_ISA(multiply_by)(normed, before_gains, HS);  // this head's term of the gains' gradient
    });
    add_column_sums(job.dgains, job.stats.normed, N * job.heads.NH, HS);
    add_column_sums(job.dgains + HS, job.stats.normed + N * job.heads.out_width(), N * job.heads.NKV, HS);
}

void cache_token(const KvCache& cache, const Heads& heads, int slot, int position, const float* qkv) {
    for (int kv = 0; kv < heads.NKV; kv++) {
        const KvView head(cache, heads, slot, kv);
        std::copy_n(qkv + (heads.NH + kv) * heads.HS, heads.HS, head.key(position));
        std::copy_n(qkv + (heads.NH + heads.NKV + kv) * heads.HS, heads.HS, head.value(position));
    }
}

}  // namespace

void find_documents(Documents documents, const int* tokens, int opener, int B) {
    const int T = documents.length;
    for (int64_t row = 0; row < int64_t{B} * T; row += T) {
        for (int first = 0, end = 1; first < T; first = end++) {
            while (end < T && tokens[row + end] != opener) end++;
            std::fill(documents.spans + row + first, documents.spans + row + end, DocumentSpan{first, end - 1});
        }
    }
}

void extend_documents(const DecodeRows& rows, int opener) {
    for (int n = 0; n < rows.N; n++) rows.extend_document(n, opener);
}

void qk_norm_forward(floatX* qkv, QkStats stats, const QkTransform& transform, const int* positions, const Heads& heads,
                     int B, int T) {
    const int64_t N = int64_t{B} * T;
    const int HS = heads.HS;
    profile::mark_pass("QK-norm", 2 * N * (heads.NH + heads.NKV) * HS);
    for_each_qk_head(heads, N, [&](int64_t at, int64_t index, int64_t normed_at, int gains_at) {
        float* head = qkv + at;
        const float mean_square = LLMC_FOR_ISA(sum_of_squares)(head, HS) / static_cast<float>(HS);
        const float rstd = stats.rstd[index] = 1 / std::sqrt(mean_square + transform.eps);
        LLMC_FOR_ISA(scale_by)(head, transform.gains ? rstd : rstd * kQkGain, HS);
        if (transform.gains == nullptr) return;
        std::copy_n(head, HS, stats.normed + normed_at);
        LLMC_FOR_ISA(multiply_by)(head, transform.gains + gains_at, HS);
    });
    if (transform.rope_table) rotate(qkv, transform.rope_table, positions, heads, N, T, 1);
}

bool matmul_qk_forward(floatX*, QkStats, const floatX*, const Linear&, const QkTransform&, const Heads&, int, int) {
    return false;
}

void rope_forward(floatX* qkv, const float* table, const int* positions, const Heads& heads, int B, int T) {
    profile::mark_pass("rotary positions", int64_t{2} * B * T * (heads.NH + heads.NKV) * heads.HS);
    rotate(qkv, table, positions, heads, int64_t{B} * T, T, 1);
}

void attention_forward(floatX* out, float* lse, const floatX* qkv, const Heads& heads, int B, int T, e4m3*) {
    profile::mark_attention("attention", 2, heads, B, T);
    const int64_t blocks = ceil_div(T, kQueryBlock);
    parallel_for(blocks * B * heads.NH, [&](int64_t task) {
        const int64_t head = task / blocks, b = head / heads.NH, row = b * T;
        const int first = static_cast<int>(blocks - 1 - task % blocks) * kQueryBlock;  // the longest first
        const AttentionInputs inputs{qkv + row * heads.qkv_width(), heads, heads.mask(static_cast<int>(b)), T};
        const auto kernel = LLMC_FOR_ISA(attend);
        kernel(out + row * heads.out_width(), lse + row * heads.NH, inputs, static_cast<int>(head % heads.NH), first);
    });
}

void attention_backward(const AttentionBackward& job) {
    const Heads& heads = job.heads;
    const int T = job.T;
    profile::mark_attention("attention backward", 5, heads, job.B, T);
    parallel_for(int64_t{job.B} * heads.NKV, [&](int64_t task) {
        const int64_t b = task / heads.NKV, row = b * T, wide = row * heads.qkv_width(),
                      narrow = row * heads.out_width();
        const AttentionInputs inputs{job.qkv + wide, heads, heads.mask(static_cast<int>(b)), T};
        const auto kernel = LLMC_FOR_ISA(attend_backward);
        kernel(job.dqkv + wide, job.dout + narrow, job.out + narrow, job.lse + row * heads.NH, inputs,
               static_cast<int>(task % heads.NKV));
    });
    qk_transform_backward(job);
}

void qk_transform_backward(const AttentionBackward& job) {
    const Heads& heads = job.heads;
    const int64_t N = int64_t{job.B} * job.T;
    if (job.transform.norm == QkNorm::Fixed) fixed_qk_norm_backward(job, N);
    if (job.transform.rope_table) rotate(job.dqkv, job.transform.rope_table, nullptr, heads, N, job.T, -1);
    if (job.transform.norm == QkNorm::Learned) learned_qk_norm_backward(job, N);
    add_column_sums(job.dbias, job.dqkv, N, heads.qkv_width());
}

void run_key_shift(const KeyShift& job) {
    struct Four {
        float values[4];
    };
    profile::mark_pass("key shift", 2 * job.still.count());
    const int step = job.still.run() % 4 == 0 ? 4 : 1;
    parallel_chunks(job.still.count(), kTaskElements, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i += step) step == 4 ? job.move<Four>(i) : job.move<float>(i);
    });
}

void cache_prompt(const KvCache& cache, int slot, const floatX* qkv, const Heads& heads, int T) {
    parallel_rows(T, heads.qkv_width(), [&](int64_t t) {
        cache_token(cache, heads, slot, static_cast<int>(t), qkv + t * heads.qkv_width());
    });
}

void attention_decode(floatX* out, const floatX* qkv, const KvCache& cache, const DecodeRows& rows,
                      const Heads& heads) {
    const int64_t width = heads.qkv_width();
    parallel_rows(rows.N, width,
                  [&](int64_t n) { cache_token(cache, heads, rows.slots[n], rows.positions[n], qkv + n * width); });
    parallel_for(int64_t{rows.N} * heads.NH, [&](int64_t task) {
        const int n = static_cast<int>(task / heads.NH), h = static_cast<int>(task % heads.NH);
        const int position = rows.positions[n];
        const auto kernel = LLMC_FOR_ISA(attend_cached);
        kernel({out + task * heads.HS, qkv + n * width + h * heads.HS, cache, heads, rows.slots[n], h, position,
                position + 1});
    });
}

void attention_chunks(floatX* out, const floatX* qkv, const KvCache& cache, PromptChunks chunks, const Heads& heads) {
    constexpr int kRows = PromptChunk::kMaxRows, kBlocks = kRows / kQueryBlock + 1;  // that a chunk can touch
    const int64_t width = heads.qkv_width();
    parallel_rows(int64_t{chunks.count} * kRows, width, [&](int64_t i) {
        const PromptChunk& chunk = chunks.chunks[i / kRows];
        const int t = static_cast<int>(i % kRows);
        if (t < chunk.rows)
            cache_token(cache, heads, chunk.slot, chunk.position + t, qkv + (chunk.first_row + t) * width);
    });
    parallel_for(int64_t{chunks.count} * kBlocks * heads.NH, [&](int64_t task) {
        const int h = static_cast<int>(task % heads.NH), part = static_cast<int>(task / heads.NH);
        const PromptChunk& chunk = chunks.chunks[part / kBlocks];
        const int block = (chunk.position / kQueryBlock + part % kBlocks) * kQueryBlock;
        const int first = std::max(block, chunk.position),
                  end = std::min(block + kQueryBlock, chunk.position + chunk.rows);
        if (first >= end) return;
        const int64_t row = chunk.first_row + first - chunk.position;
        const auto kernel = LLMC_FOR_ISA(attend_chunk);
        kernel({out + (row * heads.NH + h) * heads.HS, qkv + row * width + h * heads.HS, cache, heads, chunk.slot, h,
                first, end});
    });
}

void scatter_entries(int* table, const TableEntry* entries, int count) {
    for (int i = 0; i < count; i++) table[entries[i].index] = entries[i].value;
}

// Threads hand over between ops in under a microsecond, so there are no gaps for a fused step to close.
std::unique_ptr<FusedDecoder> make_fused_decoder(const NetworkWeights&, const std::vector<KvCache>&) { return nullptr; }

}  // namespace llmc
