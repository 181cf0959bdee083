// RoPE, attention and the KV cache: shares the kernels' tasks among the threads.
#include "llmc/cpu/attention.h"

#include <algorithm>

#include "llmc/cpu/elementwise.h"
#include "llmc/ops/decode.h"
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

void cache_token(const KvCache& cache, const Heads& heads, int slot, int position, const float* qkv) {
    for (int kv = 0; kv < heads.NKV; kv++) {
        const KvView head(cache, heads, slot, kv);
        std::copy_n(qkv + (heads.NH + kv) * heads.HS, heads.HS, head.key(position));
        std::copy_n(qkv + (heads.NH + heads.NKV + kv) * heads.HS, heads.HS, head.value(position));
    }
}

}  // namespace

void rope_forward(floatX* qkv, const float* table, const int* positions, const Heads& heads, int B, int T) {
    profile::mark_pass("rotary positions", int64_t{2} * B * T * (heads.NH + heads.NKV) * heads.HS);
    rotate(qkv, table, positions, heads, int64_t{B} * T, T, 1);
}

void attention_forward(floatX* out, float* lse, const floatX* qkv, const Heads& heads, int B, int T) {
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

void attention_backward(floatX* dqkv, float* dbias, const floatX* dout, const floatX* qkv, const floatX* out,
                        const float* lse, const float* rope_table, const Heads& heads, int B, int T, Fp8Out<e5m2>) {
    profile::mark_attention("attention backward", 5, heads, B, T);
    parallel_for(int64_t{B} * heads.NKV, [&](int64_t task) {
        const int64_t b = task / heads.NKV, row = b * T, wide = row * heads.qkv_width(),
                      narrow = row * heads.out_width();
        const AttentionInputs inputs{qkv + wide, heads, heads.mask(static_cast<int>(b)), T};
        const auto kernel = LLMC_FOR_ISA(attend_backward);
        kernel(dqkv + wide, dout + narrow, out + narrow, lse + row * heads.NH, inputs,
               static_cast<int>(task % heads.NKV));
    });
    if (rope_table) rotate(dqkv, rope_table, nullptr, heads, int64_t{B} * T, T, -1);
    add_column_sums(dbias, dqkv, int64_t{B} * T, heads.qkv_width());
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
        const KvView head(cache, heads, rows.slots[n], h / heads.group());
        const int position = rows.positions[n], first = heads.mask(rows.slots[n]).first_key(position);
        const auto kernel = LLMC_FOR_ISA(attend_cached);
        kernel(out + task * heads.HS, qkv + n * width + h * heads.HS, head.key(first), head.value(first),
               position + 1 - first, heads.HS, heads.alibi ? heads.alibi[h] : 0);
    });
}

// Threads hand over between ops in under a microsecond, so there are no gaps for a fused step to close.
std::unique_ptr<FusedDecoder> make_fused_decoder(const NetworkWeights&, const std::vector<KvCache>&) { return nullptr; }

}  // namespace llmc
