// The ops of llmc/ops/decode.h for floatX, but for the fused decoder.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/decode/attention.cuh"
#include "llmc/cuda/decode/chunk_attention.cuh"
#include "llmc/cuda/decode/mma_attention.cuh"
#include "llmc/cuda/decode/split_sampler.cuh"
#include "llmc/ops/kernel_choice.h"

namespace llmc {

using namespace cuda;

namespace {

__global__ void extend_documents_kernel(DecodeRows rows, int opener) {
    if (global_thread() < rows.N) rows.extend_document(static_cast<int>(global_thread()), opener);
}

__global__ void cap_logits_kernel(float* logits, float cap, int64_t count) {
    if (global_thread() < count) logits[global_thread()] = cap * tanhf(logits[global_thread()] / cap);
}

__global__ void gather_drawn_kernel(int* out, DecodeRows rows, int steps) {
    const int i = static_cast<int>(global_thread());
    if (i < rows.N * steps) out[i] = rows.drawn_lately(i, steps);
}

__global__ void scatter_entries_kernel(int* table, const TableEntry* entries, int count) {
    if (global_thread() < count) table[entries[global_thread()].index] = entries[global_thread()].value;
}

// A template, so that only a 16-bit build compiles the kernel. If it returns false it has done nothing.
template <class E>
bool decode_by_mma([[maybe_unused]] E* out, [[maybe_unused]] const E* qkv, [[maybe_unused]] const KvCache& cache,
                   [[maybe_unused]] const DecodeRows& rows, [[maybe_unused]] const Heads& heads) {
    if constexpr (sizeof(E) == 2) {
        if (!has_16bit_mma() || (heads.HS != 64 && heads.HS != 128) || !aligned16(qkv, cache.keys, cache.values))
            return false;
        if (int64_t{rows.N} * heads.NKV * mma_decode::sets_per_group(heads) > kCounters) return false;
        mma_decode::run(out, qkv, cache, rows, heads, scratch(mma_decode::workspace_bytes(rows.N, heads, cache)),
                        counters(), stream());
    }
    return sizeof(E) == 2;
}

void check_head_size(const Heads& heads) {
    if (heads.HS <= kMaxDecodeHeadSize) return;
    fail("decoding on a GPU takes head sizes up to %d, not %d; use the CPU", kMaxDecodeHeadSize, heads.HS);
}

}  // namespace

void gather_drawn(int* out, const DecodeRows& rows, int steps) {
    launch(gather_drawn_kernel, thread_per_item(int64_t{rows.N} * steps, stream()), out, rows, steps);
}

void scatter_entries(int* table, const TableEntry* entries, int count) {
    launch(scatter_entries_kernel, thread_per_item(count, stream()), table, entries, count);
}

void extend_documents(const DecodeRows& rows, int opener) {
    launch(extend_documents_kernel, thread_per_item(rows.N, stream()), rows, opener);
}

void cap_logits(float* logits, float cap, int64_t count) {
    launch(cap_logits_kernel, thread_per_item(count, stream()), logits, cap, count);
}

void cache_prompt(const KvCache& cache, int slot, const floatX* qkv, const Heads& heads, int T) {
    const bool packed = heads.HS % x128::size == 0 && aligned16(qkv, cache.keys, cache.values);
    const int64_t pieces = int64_t{T} * heads.NKV * heads.HS / (packed ? x128::size : 1);
    launch(packed ? cache_prompt_kernel<uint4> : cache_prompt_kernel<floatX>, thread_per_item(pieces, stream()), cache,
           slot, qkv, heads, T);
}

void attention_chunks(floatX* out, const floatX* qkv, const KvCache& cache, PromptChunks chunks, const Heads& heads) {
    check_head_size(heads);
    const bool by_mma = chunk_attention::run(out, qkv, cache, chunks, heads, has_16bit_mma(), stream());
    note_kernel("attention of prompts' chunks", by_mma ? "mma.sync" : "SIMT");
}

void attention_decode(floatX* out, const floatX* qkv, const KvCache& cache, const DecodeRows& rows,
                      const Heads& heads) {
    check_head_size(heads);
    const bool by_mma = decode_by_mma(out, qkv, cache, rows, heads);
    note_kernel("decoding attention", by_mma ? "mma.sync" : "SIMT");
    if (by_mma) return;
    void* workspace = scratch(attention_decode_workspace(rows.N, heads, cache.capacity));
    launch_attention_decode<FastDiv>(out, qkv, cache, rows, heads, workspace, stream());
}

void sample_next(const DecodeRows& rows, const float* logits, int V, int Vp) {
    if (V <= kMaxRun * kMaxRun) {
        return launch_split_sampler(rows, logits, V, Vp,
                                    static_cast<SplitSamplerState*>(scratch(rows.N * sizeof(SplitSamplerState))),
                                    stream());
    }
    using Threads = ThreadGroup<512>;
    launch(sample_kernel<Threads>, {dim3(rows.N), dim3(Threads::kThreads), 0, stream(), true}, rows, logits, V, Vp);
}

}  // namespace llmc
