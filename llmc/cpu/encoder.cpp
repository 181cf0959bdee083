// The token and position embeddings.
#include <algorithm>

#include "llmc/cpu/elementwise.h"
#include "llmc/ops.h"
#include "llmc/ops/profile.h"

namespace llmc {

using namespace cpu;

void encoder_forward(floatX* out, const int* tokens, const int* positions, const floatX* wte, const floatX* wpe, int B,
                     int T, int C) {
    profile::mark_pass("embedding", int64_t{2} * B * T * C);
    parallel_rows(int64_t{B} * T, C, [&](int64_t n) {
        const float* token = wte + int64_t{tokens[n]} * C;
        if (wpe) {
            LLMC_FOR_ISA(add)(out + n * C, token, wpe + (positions ? positions[n] : n % T) * C, C);
        } else {
            std::copy_n(token, C, out + n * C);
        }
    });
}

namespace {

// table[row_of(n)] += the C values at rows + n * stride. Each row of the table belongs to one task, which adds to it in
// the order of the batch.
template <class RowOf>
void scatter_add(float* table, const float* rows, int64_t stride, int64_t N, int C, RowOf row_of) {
    const int owners = thread_count();
    const auto add = LLMC_FOR_ISA(add);
    parallel_for(owners, [&](int64_t owner) {
        for (int64_t n = 0; n < N; n++) {
            const int64_t row = row_of(n);
            if (row % owners == owner) add(table + row * C, table + row * C, rows + n * stride, C);
        }
    });
}

}  // namespace

void encoder_backward(float* dwte, float* dwpe, const floatX* dout, const int* tokens, int B, int T, int C, int) {
    const int64_t N = int64_t{B} * T;
    profile::mark_pass("embedding backward", N * C);
    scatter_add(dwte, dout, C, N, C, [&](int64_t n) { return tokens[n]; });
    if (dwpe) scatter_add(dwpe, dout, C, N, C, [&](int64_t n) { return n % T; });
}

void add_value_embeddings(floatX* qkv, const floatX* table, const int* tokens, const Heads& heads, int64_t N) {
    const int width = heads.NKV * heads.HS;
    profile::mark_pass("value embeddings", 3 * N * width);
    parallel_rows(N, width, [&](int64_t n) {
        float* values = qkv + (n + 1) * heads.qkv_width() - width;
        LLMC_FOR_ISA(add)(values, values, table + int64_t{tokens[n]} * width, width);
    });
}

void value_embeddings_backward(float* dtable, const floatX* dqkv, Fp8Out<e5m2>, const int* tokens, const Heads& heads,
                               int64_t N) {
    const int width = heads.NKV * heads.HS;
    profile::mark_pass("value embeddings backward", N * width);
    scatter_add(dtable, dqkv + heads.qkv_width() - width, heads.qkv_width(), N, width,
                [&](int64_t n) { return tokens[n]; });
}

void add_rows(float* table, const float* rows, const int* ids, int count, int C) {
    profile::mark_pass<float>("add rows", int64_t{3} * count * C);
    parallel_rows(count, C, [&](int64_t i) {
        float* row = table + int64_t{ids[i]} * C;
        LLMC_FOR_ISA(add)(row, row, rows + i * C, C);
    });
}

}  // namespace llmc
