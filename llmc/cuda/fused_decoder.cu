// make_fused_decoder for floatX. Its kernels take long to compile, so it has a file to itself.
#include "llmc/cuda/decode/persistent_decoder.cuh"

namespace llmc {

using namespace cuda;

std::unique_ptr<FusedDecoder> make_fused_decoder(const NetworkWeights& network, const std::vector<KvCache>& caches) {
    if (!fusable(network, caches, device_limits())) return nullptr;
    auto decoder = std::make_unique<PersistentDecoder<>>(network, caches);
    if (decoder->max_rows() == 0) return nullptr;
    return decoder;
}

}  // namespace llmc
