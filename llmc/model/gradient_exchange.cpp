#include "llmc/model/gradient_exchange.h"

#include <zlib.h>

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/ops/cast.h"

namespace llmc {

GradientExchange::GradientExchange(const ModelConfig& config, const BatchPlan& plan)
    : tensors_(trained_table(config, plan.lora)),
      ranks_(plan.ranks),
      shards_(plan_shards(tensors_, plan.optimizer, ranks_)),
      own_(plan_update(config, plan)) {}

void GradientExchange::lay_out(Arena& arena) {
    if (ranks_.bf16_gradients && ranks_.count > 1) rounded_ = arena.take<bf16>(parameter_count(tensors_));
}

void GradientExchange::add_buffers(std::vector<comm::Buffer>& buffers, void* flat, DType dtype, int64_t first,
                                   int64_t size) const {
    const auto width = static_cast<int64_t>(size_of(dtype));
    for (const ParamShard& shard : shards_) {
        const int64_t begin = std::max(first, shard.first), end = std::min(first + size, shard.first + shard.size);
        const int owner = ranks_.sharded ? shard.owner : comm::kEveryRank;
        if (begin < end)
            buffers.push_back({static_cast<char*>(flat) + begin * width, (end - begin) * width, owner, dtype});
    }
}

void GradientExchange::add_gradients(std::vector<comm::Buffer>& bucket, const DeviceVector& grads, int64_t first,
                                     int64_t size) const {
    if (rounded_ == nullptr) return add_buffers(bucket, grads.as<float>(), DType::FP32, first, size);
    if (size > 0) cast(rounded_ + first, grads.as<float>() + first, size);
    add_buffers(bucket, rounded_, DType::BF16, first, size);
}

void GradientExchange::reduce_head(const DeviceVector& grads) const {
    std::vector<comm::Buffer> buffers;
    add_gradients(buffers, grads, tensors_[HEADW].offset, tensors_[HEADW].size());
    if (!buffers.empty()) comm::begin_reduce(buffers);
}

void GradientExchange::reduce_block(const DeviceVector& grads, int layer) const {
    std::vector<comm::Buffer> buffers;
    for (const TensorSpec& tensor : tensors_) {
        if (!tensor.is_block_matrix() || tensor.layers == 0) continue;
        add_gradients(buffers, grads, tensor.offset + layer * tensor.layer_size(), tensor.layer_size());
    }
    comm::begin_reduce(buffers);
}

void GradientExchange::reduce_rest(const DeviceVector& grads, float* loss) const {
    std::vector<comm::Buffer> buffers = {{loss, sizeof *loss, comm::kEveryRank}};
    for (int id = 0; id < NUM_TENSORS; id++) {
        const TensorSpec& tensor = tensors_[id];
        if (!tensor.is_block_matrix() && id != HEADW) add_gradients(buffers, grads, tensor.offset, tensor.size());
    }
    comm::begin_reduce(buffers);
    comm::finish_reduce();
    if (rounded_ == nullptr) return;
    for (const UpdatePlan& run : own_) cast(grads.as<float>() + run.first, rounded_ + run.first, run.size);
}

void GradientExchange::all_gather(const DeviceVector& flat) const {
    if (!ranks_.sharded) return;
    std::vector<comm::Buffer> buffers;
    add_buffers(buffers, flat.as<char>(), flat.dtype(), 0, flat.size());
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
