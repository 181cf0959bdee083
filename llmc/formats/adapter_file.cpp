#include "llmc/formats/adapter_file.h"

#include <set>

#include "llmc/base/error.h"
#include "llmc/formats/float_io.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8.h"
#include "llmc/model/config_fields.h"

namespace llmc {
namespace {

constexpr const char* kAdapterKey = "llmx.adapter";
constexpr int kVersion = 1;

// The As or the Bs of one tensor: `size` values at `first` in each of its layers.
struct Stored {
    NamedShape named;
    int64_t first, size, stride;

    int64_t layers() const { return named.shape[0]; }
};

std::vector<Stored> stored_tensors(const ModelConfig& config, const LoraConfig& lora) {
    std::vector<Stored> stored;
    for (const TensorSpec& tensor : trained_table(config, lora)) {
        if (tensor.layers == 0) continue;
        const LoraShape shape = lora_shape(config, lora, tensor.id);
        const int64_t a_size = shape.b_offset(0), b_size = shape.size() - a_size;
        const NamedShape a{format("%s.lora_a", tensor.name), {tensor.layers, shape.width(), shape.C}};
        const NamedShape b{format("%s.lora_b", tensor.name), {tensor.layers, b_size / lora.rank, lora.rank}};
        stored.push_back({a, tensor.offset, a_size, shape.size()});
        stored.push_back({b, tensor.offset + a_size, b_size, shape.size()});
    }
    return stored;
}

}  // namespace

void write_adapter_file(OutputFile& file, const Adapter& adapter, Metadata metadata) {
    const LoraConfig& lora = adapter.lora;
    metadata[kAdapterKey] = Json::object()
                                .set("version", kVersion)
                                .set("base", lora.base)
                                .set("base_fingerprint", lora.base_fingerprint)
                                .set("rank", lora.rank)
                                .set("alpha", lora.alpha)
                                .set("targets", lora_targets_text(lora.targets))
                                .set("model", Json::parse(config_to_json(adapter.config), file.path()))
                                .dump();
    const std::vector<Stored> stored = stored_tensors(adapter.config, lora);
    std::vector<NamedShape> shapes(stored.size());
    std::transform(stored.begin(), stored.end(), shapes.begin(), [](const Stored& tensor) { return tensor.named; });
    write_safetensors_header(file, shapes, adapter.dtype, metadata);
    for (const Stored& tensor : stored) {
        for (int64_t l = 0; l < tensor.layers(); l++)
            write_floats(file, adapter.dtype, &adapter.values[tensor.first + l * tensor.stride], tensor.size);
    }
}

std::optional<Adapter> read_adapter_file(const std::string& path) {
    if (!ends_with(path, ".safetensors")) return std::nullopt;
    const SafetensorsFile file(path);
    if (file.metadata().count(kAdapterKey) == 0) return std::nullopt;
    const Json json = Json::parse(file.metadata().at(kAdapterKey), path);
    if (json.at("version").integer() != kVersion) json.at("version").refuse("use a newer llmx");
    const ModelConfig config = config_from_json(json.at("model").dump(), path);
    const LoraConfig lora{static_cast<int>(json.at("rank").integer(1, LoraConfig::kMaxRank)),
                          static_cast<float>(json.at("alpha").number()),
                          parse_lora_targets(path, json.at("targets").string()), json.at("base").string(),
                          json.at("base_fingerprint").string()};
    check_lora_targets(config, lora.targets, path);

    const std::vector<Stored> stored = stored_tensors(config, lora);
    std::set<DType> dtypes;
    for (const Stored& tensor : stored) dtypes.insert(file.expect(tensor.named.name, tensor.named.shape));
    if (file.names().size() != stored.size()) fail("%s has tensors that its targets do not call for", path.c_str());
    Adapter adapter{config, lora, dtypes.size() == 1 ? *dtypes.begin() : DType::FP32,
                    std::vector<float>(parameter_count(trained_table(config, lora)))};
    for (const Stored& tensor : stored) {
        for (int64_t l = 0; l < tensor.layers(); l++)
            file.read(tensor.named.name, l * tensor.size, tensor.size,
                      &adapter.values[tensor.first + l * tensor.stride]);
    }
    return adapter;
}

}  // namespace llmc
