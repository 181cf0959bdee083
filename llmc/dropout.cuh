// Dropout, as a source of values for add_column_sums, so that its backward pass also gives the bias gradient.
#pragma once

#include "llmc/cuda/common/column_sums.cuh"
#include "llmc/ops/dropout.h"

namespace llmc::cuda {

template <class E>
struct Dropped {
    E* out;
    const E* inp;
    DropoutMask mask;

    template <int W>
    LLMC_DEVICE Span<W> at(int64_t index) const {
        const uint32_t seed = mask.own_seed();
        Span<W> values = load_span<W>(inp + index);
#pragma unroll
        for (int i = 0; i < W; i++) values[i] *= mask.factor(seed, index + i);
        store_span(out + index, values);
        return values;
    }
};

// `workspace` has column_sums_workspace(N, C) bytes.
template <class E>
void dropout(E* out, float* dbias, const E* inp, const DropoutMask& mask, int64_t N, int C, void* workspace,
             cudaStream_t stream) {
    const auto run = [&](auto W) { add_column_sums<W()>(dbias, Dropped<E>{out, inp, mask}, N, C, workspace, stream); };
    with_span_width<E>(run, C, out, inp);
}

}  // namespace llmc::cuda
