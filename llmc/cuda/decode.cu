// The ops of llmc/ops/decode.h for floatX.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/decode/attention.cuh"
#include "llmc/cuda/decode/persistent_decoder.cuh"
#include "llmc/sampler.cuh"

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

void attention_decode(floatX* out, const floatX* qkv, const KvCache& cache, const DecodeRows& rows,
                      const Heads& heads) {
    void* workspace = scratch(attention_decode_workspace(rows.N, heads, cache.capacity));
    launch_attention_decode<FastDiv>(out, qkv, cache, rows, heads, workspace, stream());
}

void sample_next(const DecodeRows& rows, const float* logits, int V, int Vp) {
    using Threads = ThreadGroup<512>;
    launch(sample_kernel<Threads>, {dim3(rows.N), dim3(Threads::kThreads), 0, stream(), true}, rows, logits, V, Vp);
}

std::unique_ptr<FusedDecoder> make_fused_decoder(const NetworkWeights& network, const std::vector<KvCache>& caches) {
    if (!fusable(network, caches, device_limits())) return nullptr;
    auto decoder = std::make_unique<PersistentDecoder<>>(network, caches);
    if (decoder->max_rows() == 0) return nullptr;
    return decoder;
}

}  // namespace llmc
