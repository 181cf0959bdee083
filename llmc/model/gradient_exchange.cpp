#include "llmc/model/gradient_exchange.h"

#include <zlib.h>

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/model/update_plan.h"

namespace llmc {

GradientExchange::GradientExchange(const ModelConfig& config, const BatchPlan& plan)
    : tensors_(trained_table(config, plan.lora)),
      ranks_(plan.ranks),
      cuts_(ownership_cuts(tensors_, plan.optimizer, ranks_.sharded ? ranks_.count : 1)) {}

void GradientExchange::add_buffers(std::vector<comm::Buffer>& buffers, const DeviceVector& flat, int64_t first,
                                   int64_t size) const {
    const auto width = static_cast<int64_t>(size_of(flat.dtype()));
    for (int part = 0; part + 1 < static_cast<int>(cuts_.size()); part++) {
        const int64_t begin = std::max(first, cuts_[part]), end = std::min(first + size, cuts_[part + 1]);
        const int owner = ranks_.sharded ? part : comm::kEveryRank;
        if (begin < end) buffers.push_back({flat.as<char>() + begin * width, (end - begin) * width, owner});
    }
}

void GradientExchange::reduce_head(const DeviceVector& grads) const {
    std::vector<comm::Buffer> buffers;
    add_buffers(buffers, grads, tensors_[HEADW].offset, tensors_[HEADW].size());
    if (!buffers.empty()) comm::begin_reduce(buffers);
}

void GradientExchange::reduce_block(const DeviceVector& grads, int layer) const {
    std::vector<comm::Buffer> buffers;
    for (const TensorSpec& tensor : tensors_) {
        if (!tensor.is_block_matrix() || tensor.layers == 0) continue;
        add_buffers(buffers, grads, tensor.offset + layer * tensor.layer_size(), tensor.layer_size());
    }
    comm::begin_reduce(buffers);
}

void GradientExchange::reduce_rest(const DeviceVector& grads, float* loss) const {
    std::vector<comm::Buffer> buffers = {{loss, sizeof *loss, comm::kEveryRank}};
    for (int id = 0; id < NUM_TENSORS; id++) {
        const TensorSpec& tensor = tensors_[id];
        if (!tensor.is_block_matrix() && id != HEADW) add_buffers(buffers, grads, tensor.offset, tensor.size());
    }
    comm::begin_reduce(buffers);
    comm::finish_reduce();
}

void GradientExchange::all_gather(const DeviceVector& flat) const {
    if (!ranks_.sharded) return;
    std::vector<comm::Buffer> buffers;
    add_buffers(buffers, flat, 0, flat.size());
    comm::all_gather(buffers);
}

void GradientExchange::all_gather_scalars(float* values) const {
    std::vector<comm::Buffer> buffers;
    for (int rank = 0; rank < ranks_.count; rank++) buffers.push_back({values + rank, sizeof *values, rank});
    comm::all_gather(buffers);
}

void require_equal_replicas(const Model& model, const char* cause) {
    if (comm::place().count == 1) return;
    uLong crc = 0;
    for (const DeviceVector* vector : {&model.params, &model.adapter}) {
        const size_t bytes = vector->size() * size_of(vector->dtype());
        std::vector<unsigned char> piece(std::min<size_t>(bytes, 16 << 20));
        for (size_t done = 0; done < bytes; done += piece.size()) {
            const size_t taken = std::min(piece.size(), bytes - done);
            device::download(piece.data(), vector->as<char>() + done, taken);
            crc = ::crc32(crc, piece.data(), static_cast<uInt>(taken));
        }
    }
    const std::vector<int64_t> crcs = comm::gather(static_cast<int64_t>(crc));
    for (size_t rank = 1; rank < crcs.size(); rank++) {
        if (crcs[rank] != crcs[0]) fail("rank %zu's weights are not rank 0's: %s", rank, cause);
    }
}

}  // namespace llmc
