#include "llmc/formats/peft.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "llmc/base/error.h"
#include "llmc/formats/float_io.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

// The name of the module whose weight is this part, as in "model.layers.0.mlp.up_proj".
std::string module_of(const ModelConfig& config, const TensorPart& part) {
    return (family_of(config) == ModelFamily::Gpt2 ? "transformer." : "") + part.name.substr(0, part.name.rfind('.'));
}

std::string tensor_name(const std::string& module, char matrix) {
    return format("base_model.model.%s.lora_%c.weight", module.c_str(), matrix);
}

// The settings that we read, and those that change nothing once the tensors are known.
bool is_understood(const Json& setting) {
    static const std::set<std::string> keys = {"peft_type",      "task_type",       "r",
                                               "lora_alpha",     "use_rslora",      "base_model_name_or_path",
                                               "revision",       "auto_mapping",    "peft_version",
                                               "inference_mode", "lora_dropout",    "fan_in_fan_out",
                                               "target_modules", "exclude_modules", "layers_to_transform",
                                               "layers_pattern", "megatron_core",   "qalora_group_size",
                                               "eva_config",     "runtime_config"};
    if (keys.count(setting.key()) > 0) return true;
    const std::string value = setting.dump();
    // The other ways to start an adapter, such as PiSSA, also change the base model.
    if (setting.key() == "init_lora_weights" &&
        (value == "true" || value == "\"gaussian\"" || value == "\"eva\"" || value == "\"orthogonal\""))
        return true;
    return value == "null" || value == "false" || value == "{}" || value == "[]" || value == "\"none\"";
}

}  // namespace

Json load_peft_config(const std::string& folder) {
    Json peft = Json::load(join_path(folder, kPeftConfigFile));
    if (peft.at("peft_type").string() != "LORA") peft.at("peft_type").refuse("llmx reads only LORA");
    for (const Json& setting : peft.members()) {
        if (!is_understood(setting)) setting.refuse("llmx reads only plain LoRA; merge this adapter in peft to use it");
    }
    return peft;
}

std::vector<LowRankUpdate> read_peft_updates(const std::string& folder, const Json& peft, const ModelConfig& config) {
    const auto rank = static_cast<int>(peft.at("r").integer(1, LoraConfig::kMaxRank));
    const auto scale = static_cast<float>(peft.at("lora_alpha").number() /
                                          (peft.boolean_or("use_rslora", false) ? std::sqrt(rank) : rank));
    const std::string path = join_path(folder, kPeftWeightsFile);
    if (!path_exists(path) && path_exists(join_path(folder, "adapter_model.bin")))
        fail("%s has no %s. llmx does not read PyTorch's pickles: save it again with peft", folder.c_str(),
             kPeftWeightsFile);
    const SafetensorsFile file(path);
    const std::vector<std::string> names = file.names();
    std::set<std::string> unread(names.begin(), names.end());
    const auto read = [&](const std::string& name, const Shape& shape) {
        file.expect(name, shape);
        std::vector<float> values(shape[0] * shape[1]);
        file.read(name, 0, shape[0] * shape[1], values.data());
        unread.erase(name);
        return values;
    };
    std::vector<LowRankUpdate> updates;
    for (const TensorSpec& tensor : tensor_table(config)) {
        for (int layer = 0; layer < tensor.layers && tensor.is_block_matrix(); layer++) {
            for (const TensorPart& part : hf_parts(config, tensor, layer)) {
                const std::string module = module_of(config, part);
                if (unread.count(tensor_name(module, 'A')) == 0) continue;
                updates.push_back({tensor.id, layer, part.first_row, part.rows, rank, scale,
                                   read(tensor_name(module, 'A'), {rank, part.cols}),
                                   read(tensor_name(module, 'B'), {part.rows, rank})});
            }
        }
    }
    if (!unread.empty()) {
        fail(
            "%s holds the tensor %s, which is not LoRA on a block's matrix of its base model; merge it in peft to use "
            "it",
            path.c_str(), quote(*unread.begin()).c_str());
    }
    if (updates.empty()) fail("%s holds no tensors", path.c_str());
    return updates;
}

void write_peft(const std::string& folder, const Adapter& adapter) {
    const ModelConfig& config = adapter.config;
    const TensorTable table = tensor_table(config);
    const std::vector<LowRankUpdate> updates = updates_of(adapter);
    const bool is_gpt2 = family_of(config) == ModelFamily::Gpt2;
    std::vector<NamedShape> tensors;
    std::set<std::string> targets;
    for (const LowRankUpdate& update : updates) {
        for (const TensorPart& part : hf_parts(config, table[update.id], update.layer)) {
            if (part.first_row != update.first_row) continue;
            const std::string module = module_of(config, part);
            tensors.push_back({tensor_name(module, 'A'), {update.rank, part.cols}});
            tensors.push_back({tensor_name(module, 'B'), {part.rows, update.rank}});
            const size_t last_dot = module.rfind('.');  // GPT-2 has a c_proj in both its attention and its MLP
            targets.insert(module.substr((is_gpt2 ? module.rfind('.', last_dot - 1) : last_dot) + 1));
        }
    }
    OutputFile file(join_path(folder, kPeftWeightsFile));
    write_safetensors_header(file, tensors, adapter.dtype, {{"format", "pt"}});
    for (const LowRankUpdate& update : updates) {
        for (const auto* values : {&update.a, &update.b})
            write_floats(file, adapter.dtype, values->data(), static_cast<int64_t>(values->size()));
    }
    file.commit();

    // A hub name may end in @REVISION, and a path begins with a slash.
    const std::string& base = adapter.lora.base;
    const size_t at = base[0] == '/' ? std::string::npos : base.find('@');
    const float alpha = adapter.lora.alpha;
    Json::object()
        .set("peft_type", "LORA")
        .set("task_type", "CAUSAL_LM")
        .set("base_model_name_or_path", base.substr(0, at))
        .set("revision", at == std::string::npos ? Json() : Json(base.substr(at + 1)))
        .set("r", adapter.lora.rank)
        .set("lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha))
        .set("lora_dropout", 0.0)
        .set("target_modules", Json::array(std::vector<std::string>(targets.begin(), targets.end())))
        .set("fan_in_fan_out", is_gpt2)
        .set("bias", "none")
        .set("inference_mode", true)
        .save(join_path(folder, kPeftConfigFile));
}

}  // namespace llmc
