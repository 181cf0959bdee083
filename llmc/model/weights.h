// A model's weights wherever they are kept. Every format reads into this and writes from it, with no device involved.
#pragma once

#include <functional>
#include <string>

#include "llmc/base/noise.h"
#include "llmc/gpt2.h"

namespace llmc {

struct Weights {
    ModelConfig config;
    DType dtype = DType::FP32;  // holds every value exactly
    // Fills `values` with one layer of a tensor: (rows,cols) as the tensor table has it, padding rows included.
    std::function<void(TensorId id, int layer, float* values)> read;
    bool has_adapter = false;  // merged into the blocks' matrices
};

// The weights as they are to be stored in `dtype`. Much of an adapter's change to a 16-bit weight is below half of
// its last bit, so rounding to nearest would give back the base model. Merged matrices are therefore rounded
// stochastically, with the seeds that training used. All others are left for whoever stores them to round.
Weights stored_as(Weights weights, DType dtype);
inline uint32_t merge_seed(TensorId id, int layer) { return hash_noise(id, layer); }

// A view of the model's current weights, valid while it lives.
Weights weights_of(const Model& model);
// The model must have been made from weights.config. For quantised LoRA, each matrix is quantised as it is read.
void load_weights(Model& model, const Weights& weights);
// A model for inference, with its matrices in `format`. A back end that packs matrices gets them one at a time, as they
// are read, so the model never has to fit at its full size.
std::unique_ptr<Model> load_packed(const Weights& weights, WeightFormat format);
// The bytes that such a model takes beyond those that memory_needed counts. It is negative for a narrow format.
// For a pass of more than kMostRowsPacked rows, a GPU may unpack one matrix at a time.
inline constexpr int kMostRowsPacked = 64;
int64_t bytes_added_by_packing(const ModelConfig& config, WeightFormat format, int pass_rows = INT32_MAX);

// The same weights, but reading a NaN or an infinity is an Error that names `path` and the tensor.
Weights requiring_finite(Weights weights, const std::string& path);
// Likewise for a value that is too large for `dtype`, as only fp16 has. The Error ends with `remedy`, a literal.
Weights requiring_range(Weights weights, DType dtype, const char* remedy);

// Calls visit(id, layer, values) for each layer of each tensor, in the order of the flat parameter vector.
void for_each_layer(const Weights& weights, const std::function<void(TensorId, int, std::vector<float>&)>& visit);

}  // namespace llmc
