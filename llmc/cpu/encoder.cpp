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

// Each row of a table belongs to one task, which adds to it in the order of the batch.
void encoder_backward(float* dwte, float* dwpe, const floatX* dout, const int* tokens, int B, int T, int C, int) {
    profile::mark_pass("embedding backward", int64_t{B} * T * C);
    const int64_t N = int64_t{B} * T;
    const int owners = thread_count();
    const auto add = LLMC_FOR_ISA(add);
    parallel_for(owners, [&](int64_t owner) {
        const auto add_if_owned = [&](float* table, int64_t row, int64_t n) {
            if (row % owners == owner) add(table + row * C, table + row * C, dout + n * C, C);
        };
        for (int64_t n = 0; n < N; n++) {
            add_if_owned(dwte, tokens[n], n);
            if (dwpe) add_if_owned(dwpe, n % T, n);
        }
    });
}

}  // namespace llmc
