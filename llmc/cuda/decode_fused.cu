// The fused decoder of decode_ops.h.
#include "llmc/cuda/decode/persistent_decoder.cuh"

namespace llmc {

std::unique_ptr<FusedDecoder> make_fused_decoder(const NetworkWeights& network, const std::vector<KvCache>& caches) {
    if (!cuda::fusable(network, caches, cuda::device_limits())) return nullptr;
    auto decoder = std::make_unique<cuda::PersistentDecoder<>>(network, caches);
    if (decoder->max_rows() == 0) return nullptr;
    return decoder;
}

}  // namespace llmc
