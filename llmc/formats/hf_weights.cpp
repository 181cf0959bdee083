#include "llmc/formats/hf_weights.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <set>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/formats/float_io.h"
#include "llmc/formats/hf_config.h"
#include "llmc/formats/tensor_parts.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

constexpr std::string_view kGpt2Prefix = "transformer.";  // the original published files lack it
constexpr std::string_view kLlamaPrefix = "model.";
constexpr const char* kHeadName = "lm_head.weight";

// In the spelling of tensor_parts.
struct HfNames {
    std::string gpt2, llama;
};

// Of Llama's family, only Apertus has an ungated MLP, and it has its own names for the norms.
HfNames hf_names(TensorId id, bool apertus) {
    const auto block = [](const char* gpt2, std::initializer_list<const char*> llama_parts, const char* kind) {
        return HfNames{format("h.{}.%s.%s", gpt2, kind), part_names("model.layers.{}.", llama_parts, kind)};
    };
    const auto qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    switch (id) {
        case WTE: return {"wte.weight", "model.embed_tokens.weight"};
        case WPE: return {"wpe.weight", ""};
        case LN1W: return block("ln_1", {apertus ? "attention_layernorm" : "input_layernorm"}, "weight");
        case LN1B: return block("ln_1", {}, "bias");
        case QKVW: return block("attn.c_attn", qkv, "weight");
        case QKVB: return block("attn.c_attn", qkv, "bias");
        case ATTPROJW: return block("attn.c_proj", {"self_attn.o_proj"}, "weight");
        case ATTPROJB: return block("attn.c_proj", {"self_attn.o_proj"}, "bias");
        case LN2W: return block("ln_2", {apertus ? "feedforward_layernorm" : "post_attention_layernorm"}, "weight");
        case LN2B: return block("ln_2", {}, "bias");
        case FCW:
            return apertus ? block("mlp.c_fc", {"mlp.up_proj"}, "weight")
                           : block("mlp.c_fc", {"mlp.gate_proj", "mlp.up_proj"}, "weight");
        case FCB: return block("mlp.c_fc", {"mlp.gate_proj", "mlp.up_proj"}, "bias");
        case FCPROJW: return block("mlp.c_proj", {"mlp.down_proj"}, "weight");
        case FCPROJB: return block("mlp.c_proj", {"mlp.down_proj"}, "bias");
        case LNFW: return {"ln_f.weight", "model.norm.weight"};
        case LNFB: return {"ln_f.bias", ""};
        case HEADW: return {kHeadName, kHeadName};
        case QKNORMW: return block("", {"self_attn.q_norm", "self_attn.k_norm"}, "weight");
        case VALUEW:  // no class has it
        case NUM_TENSORS: break;
    }
    return {};
}

// GPT-2's four matrices per layer are stored (in,out).
bool is_transposed(const ModelConfig& config, const TensorSpec& spec) {
    return family_of(config) == ModelFamily::Gpt2 && spec.is_block_matrix();
}

Shape stored_shape(const TensorPart& part, bool transposed) {
    return transposed ? Shape{part.cols, part.rows} : part.shape();
}

// from (rows,cols) to (cols,rows), in tiles of one cache line a side.
void transpose(float* to, const float* from, int64_t rows, int64_t cols) {
    constexpr int64_t kTile = 16;
    for (int64_t row0 = 0; row0 < rows; row0 += kTile) {
        for (int64_t col = 0; col < cols; col++) {
            const int64_t end = std::min(row0 + kTile, rows);
            for (int64_t row = row0; row < end; row++) to[col * rows + row] = from[row * cols + col];
        }
    }
}

// Constants that older versions of transformers saved with the weights.
bool is_buffer(const std::string& name) {
    for (const char* pattern : {"h.*.attn.bias", "h.*.attn.masked_bias", "*.rotary_emb.inv_freq"}) {
        if (fnmatch(pattern, name.c_str(), 0) == 0) return true;
    }
    return false;
}

// A model that was saved without its head, as GPT2Model or LlamaModel, has names without the prefix.
std::string without_prefix(const std::string& name) {
    for (const std::string_view prefix : {kGpt2Prefix, kLlamaPrefix}) {
        if (starts_with(name, prefix)) return name.substr(prefix.size());
    }
    return name;
}

// The tensors of all of a folder's files, by their names without the prefix.
class Shards {
  public:
    struct Place {
        const SafetensorsFile* file;
        std::string name;
    };

    explicit Shards(const std::string& folder) : folder_(folder) {
        for (const std::string& name : file_names()) {
            const SafetensorsFile& file = files_.emplace_back(join_path(folder, name));
            for (const std::string& stored : file.names()) {
                const std::string plain = without_prefix(stored);
                if (!places.emplace(plain, Place{&file, stored}).second) {
                    fail("%s holds the tensor %s twice", folder.c_str(), quote(plain).c_str());
                }
            }
        }
    }

    DType expect(const std::string& name, const Shape& shape) const {
        const auto found = places.find(without_prefix(name));
        if (found == places.end()) {
            fail("%s lacks the tensor %s, which its config.json calls for", folder_.c_str(), name.c_str());
        }
        return found->second.file->expect(found->second.name, shape);
    }
    void read(const std::string& name, int64_t first, int64_t count, float* values) const {
        const Place& place = places.at(without_prefix(name));
        place.file->read(place.name, first, count, values);
    }

    std::map<std::string, Place> places;

  private:
    std::vector<std::string> file_names() const {
        const auto has = [&](const char* name) { return path_exists(join_path(folder_, name)); };
        if (has(kHfWeightsFile)) return {kHfWeightsFile};
        if (has(kHfIndexFile)) return hf_shard_names(join_path(folder_, kHfIndexFile));
        const bool pickled = has("pytorch_model.bin") || has("pytorch_model.bin.index.json");
        fail("%s has neither %s nor %s%s", folder_.c_str(), kHfWeightsFile, kHfIndexFile,
             pickled ? ". llmx does not read PyTorch's pickles: save the model again with transformers" : "");
    }

    std::string folder_;
    std::list<SafetensorsFile> files_;
};

// A tied head may be stored under either name, or under both. False if the two differ, as after a merged LoRA.
bool merge_tied_head(Shards& shards, const TensorPart& embedding) {
    if (shards.places.count(kHeadName) == 0) return true;
    shards.places.emplace(without_prefix(embedding.name), shards.places.at(kHeadName));
    shards.expect(embedding.name, embedding.shape());
    shards.expect(kHeadName, embedding.shape());
    std::vector<float> head(std::min(embedding.size(), kFloatIoPiece)), table(head.size());
    for (int64_t done = 0; done < embedding.size(); done += kFloatIoPiece) {
        const int64_t piece = std::min(kFloatIoPiece, embedding.size() - done);
        shards.read(kHeadName, done, piece, head.data());
        shards.read(embedding.name, done, piece, table.data());
        if (std::memcmp(head.data(), table.data(), piece * sizeof(float)) != 0) return false;
    }
    shards.places.erase(kHeadName);
    return true;
}

// Returns the type that holds all of the tensors exactly.
DType check_tensors(const Shards& shards, const ModelConfig& config, const std::string& folder) {
    std::set<DType> dtypes;
    std::set<std::string> used;
    for (const TensorSpec& spec : tensor_table(config)) {
        for (int layer = 0; layer < spec.layers; layer++) {
            for (const TensorPart& part : hf_parts(config, spec, layer)) {
                dtypes.insert(shards.expect(part.name, stored_shape(part, is_transposed(config, spec))));
                used.insert(without_prefix(part.name));
            }
        }
    }
    for (const auto& [name, place] : shards.places) {
        if (used.count(name) > 0 || is_buffer(name)) continue;
        fail("%s holds the tensor %s, for which its config.json has no place", folder.c_str(),
             quote(place.name).c_str());
    }
    return dtypes.size() == 1 ? *dtypes.begin() : DType::FP32;
}

void read_layer(const Shards& shards, const ModelConfig& config, TensorId id, int layer, float* values) {
    const TensorSpec spec = tensor_table(config)[id];
    const std::vector<TensorPart> parts = hf_parts(config, spec, layer);
    for (const TensorPart& part : parts) {
        if (is_transposed(config, spec)) {
            std::vector<float> stored(part.size());
            shards.read(part.name, 0, part.size(), stored.data());
            transpose(values + part.offset(), stored.data(), part.cols, part.rows);
        } else {
            shards.read(part.name, 0, part.size(), values + part.offset());
        }
    }
    std::fill(values + parts.back().offset() + parts.back().size(), values + spec.layer_size(), 0.0f);
}

bool is_all_zero(const Weights& weights, const std::vector<TensorId>& ids) {
    const TensorTable table = tensor_table(weights.config);
    for (const TensorId id : ids) {
        std::vector<float> values(table[id].layer_size());
        for (int layer = 0; layer < table[id].layers; layer++) {
            weights.read(id, layer, values.data());
            if (std::any_of(values.begin(), values.end(), [](float value) { return value != 0; })) return false;
        }
    }
    return true;
}

// Drops the biases that our export added, unless they have been trained since.
void drop_added_biases(Weights& weights, const Json& config) {
    const Json* own = config.find(kOwnHfKey);
    if (own == nullptr || own->find("zero_biases") == nullptr) return;
    for (const Json& name : own->at("zero_biases").elements()) {
        for (const OptionalBias& bias : optional_biases()) {
            if (name.string() == bias.name && is_all_zero(weights, bias.tensors)) weights.config.*bias.present = false;
        }
    }
}

}  // namespace

std::vector<TensorPart> hf_parts(const ModelConfig& config, const TensorSpec& spec, int layer) {
    const HfNames names = hf_names(spec.id, !is_gated(config.activation));
    return tensor_parts(config, spec, family_of(config) == ModelFamily::Gpt2 ? names.gpt2 : names.llama, layer);
}

std::vector<std::string> hf_shard_names(const std::string& index_path) {
    const Json index = Json::load(index_path);
    std::set<std::string> names;
    for (const Json& entry : index.at("weight_map").members()) {
        const std::string& name = entry.string();
        const bool plain = std::none_of(name.begin(), name.end(), [](unsigned char c) { return c == '/' || c < ' '; });
        if (!plain || name.empty() || name[0] == '.') entry.refuse("a shard must be a file beside its index");
        names.insert(name);
    }
    return {names.begin(), names.end()};
}

Weights open_hf_weights(const std::string& folder, const Json& config_json) {
    ModelConfig config = config_from_hf(config_json);
    const auto shards = std::make_shared<Shards>(folder);
    if (config.tied_head && !merge_tied_head(*shards, hf_parts(config, tensor_table(config)[WTE], 0)[0])) {
        notice_once(
            format("%s: tie_word_embeddings is true, but %s differs from the embedding; using both, as "
                   "transformers does",
                   folder.c_str(), kHeadName));
        config.tied_head = false;
    }
    const DType dtype = check_tensors(*shards, config, folder);
    Weights weights{config, dtype, [shards, config](TensorId id, int layer, float* values) {
                        read_layer(*shards, config, id, layer, values);
                    }};
    drop_added_biases(weights, config_json);
    return weights;
}

void write_hf_weights(const std::string& path, const Weights& weights) {
    const ModelConfig& config = weights.config;
    const TensorTable table = tensor_table(config);
    std::vector<NamedShape> tensors;
    for (const TensorSpec& spec : table) {
        for (int layer = 0; layer < spec.layers; layer++) {
            for (const TensorPart& part : hf_parts(config, spec, layer)) {
                const bool prefixed = family_of(config) == ModelFamily::Gpt2 && part.name != kHeadName;
                tensors.push_back({std::string(prefixed ? kGpt2Prefix : "") + part.name,
                                   stored_shape(part, is_transposed(config, spec))});
            }
        }
    }
    OutputFile file(path);
    write_safetensors_header(file, tensors, weights.dtype, {{"format", "pt"}});
    for_each_layer(weights, [&](TensorId id, int layer, std::vector<float>& values) {
        const TensorSpec& spec = table[id];
        if (is_transposed(config, spec))
            transpose(values.data(), std::vector<float>(values).data(), spec.rows, spec.cols);
        for (const TensorPart& part : hf_parts(config, spec, layer)) {
            write_floats(file, weights.dtype, &values[part.offset()], part.size());
        }
    });
    file.commit();
}

}  // namespace llmc
