#include "llmc/formats/native_model.h"

#include <algorithm>
#include <set>

#include "llmc/base/error.h"
#include "llmc/formats/float_io.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

constexpr const char* kConfigKey = "llmx.config";

std::vector<NamedShape> stored_tensors(const TensorTable& table) {
    std::vector<NamedShape> tensors;
    for (const TensorSpec& spec : table) {
        if (spec.layers > 0) tensors.push_back({spec.name, {spec.layers, spec.rows, spec.cols}});
    }
    return tensors;
}

}  // namespace

void write_native_model(OutputFile& file, const Weights& weights, Metadata metadata) {
    metadata[kConfigKey] = config_to_json(weights.config);
    write_safetensors_header(file, stored_tensors(tensor_table(weights.config)), weights.dtype, metadata);
    for_each_layer(weights, [&](TensorId, int, std::vector<float>& values) {
        write_floats(file, weights.dtype, values.data(), values.size());
    });
}

Weights open_native_model(const std::string& path) {
    const auto file = std::make_shared<const SafetensorsFile>(path);
    const auto stored_config = file->metadata().find(kConfigKey);
    if (stored_config == file->metadata().end()) {
        fail("%s holds no llmx configuration. For a Hugging Face model, name its folder", path.c_str());
    }
    const ModelConfig config = config_from_json(stored_config->second, path);
    const TensorTable table = tensor_table(config);

    std::set<DType> dtypes;
    std::set<std::string> used;
    for (const auto& [name, shape] : stored_tensors(table)) {
        dtypes.insert(file->expect(name, shape));
        used.insert(name);
    }
    for (const std::string& name : file->names()) {
        if (used.count(name) == 0) fail("%s: its configuration has no tensor %s", path.c_str(), quote(name).c_str());
    }
    return {config, dtypes.size() == 1 ? *dtypes.begin() : DType::FP32,
            [file, table, V = config.vocab_size](TensorId id, int layer, float* values) {
                const TensorSpec& spec = table[id];
                const int64_t real = (spec.role == TensorRole::Vocabulary ? V : spec.rows) * spec.cols;
                file->read(spec.name, layer * spec.layer_size(), real, values);
                std::fill(values + real, values + spec.layer_size(), 0.0f);
            }};
}

}  // namespace llmc
