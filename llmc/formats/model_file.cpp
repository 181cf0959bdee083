#include "llmc/formats/model_file.h"

#include <algorithm>
#include <cinttypes>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/model/config.h"

namespace llmc {
namespace {

constexpr int kFp32Version = 3, kBf16Version = 5;

void read_values(const InputFile& file, DType type, int64_t first, int64_t count, float* values) {
    const uint64_t offset = kHeaderBytes + first * size_of(type);
    if (type == DType::FP32) return file.read_at(offset, values, count * sizeof(float));
    std::vector<bf16> stored(count);
    file.read_at(offset, stored.data(), count * sizeof(bf16));
    convert(values, DType::FP32, stored.data(), type, count);
}

}  // namespace

Weights open_model_file(const std::string& path) {
    const auto file = std::make_shared<const InputFile>(path);
    const Header header = read_header(*file, FileKind::kModel, {kFp32Version, kBf16Version});
    const DType type = header[1] == kFp32Version ? DType::FP32 : DType::BF16;
    ModelConfig config = gpt2_config(header[2], header[3], header[4], header[5], header[6]);
    config.padded_vocab_size = header[7];
    validate_config(config, path);

    const TensorTable table = tensor_table(config);
    const uint64_t bytes = kHeaderBytes + parameter_count(table) * size_of(type);
    if (file->size() != bytes) {
        fail("%s has %" PRIu64
             " bytes, but its header (num_layers %d, channels %d, max_seq_len %d, "
             "padded_vocab_size %d, %s) implies %" PRIu64 ": it is %s",
             path.c_str(), file->size(), config.num_layers, config.channels, config.max_seq_len,
             config.padded_vocab_size, name_of(type), bytes, file->size() < bytes ? "cut short or damaged" : "damaged");
    }
    const auto read = [file, type, table, V = config.vocab_size](TensorId id, int layer, float* values) {
        const TensorSpec& tensor = table[id];
        const int64_t real = tensor.role == TensorRole::Vocabulary ? V * tensor.cols : tensor.layer_size();
        read_values(*file, type, tensor.offset + layer * tensor.layer_size(), real, values);
        std::fill(values + real, values + tensor.layer_size(), 0.0f);
    };
    return {config, type, read};
}

std::unique_ptr<Model> load_model_file(const std::string& path) {
    const Weights weights = open_model_file(path);
    auto model = std::make_unique<Model>(weights.config);
    load_weights(*model, weights);
    return model;
}

std::string beyond_model_file(const ModelConfig& config) {
    // What open_model_file would make of the header.
    ModelConfig held =
        gpt2_config(config.max_seq_len, config.vocab_size, config.num_layers, config.num_heads, config.channels);
    held.padded_vocab_size = config.padded_vocab_size;
    return inexpressible_part(config, held);
}

void write_model_file(const std::string& path, const Weights& weights, DType precision) {
    const ModelConfig& config = weights.config;
    const std::string beyond = beyond_model_file(config);
    if (!beyond.empty()) fail("cannot write %s: llm.c's format cannot hold %s", path.c_str(), beyond.c_str());
    if (precision == DType::FP16) fail("cannot write %s: llm.c's format holds FP32 or BF16, not FP16", path.c_str());

    OutputFile file(path);
    const Header header = make_header(FileKind::kModel, precision == DType::FP32 ? kFp32Version : kBf16Version,
                                      {config.max_seq_len, config.vocab_size, config.num_layers, config.num_heads,
                                       config.channels, config.padded_vocab_size});
    file.write(header.data(), kHeaderBytes);
    std::vector<bf16> narrowed;
    for_each_layer(weights, [&](TensorId, int, std::vector<float>& values) {
        if (precision == DType::FP32) return file.write(values.data(), values.size() * sizeof(float));
        narrowed.resize(values.size());
        convert(narrowed.data(), precision, values.data(), DType::FP32, values.size());
        file.write(narrowed.data(), narrowed.size() * sizeof(bf16));
    });
    file.commit();
}

}  // namespace llmc
