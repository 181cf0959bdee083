#include "llmc/model/adapter.h"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <sstream>
#include <thread>

#include "llmc/base/error.h"
#include "llmc/base/rand.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

// The bits of LoraConfig::targets, and their names in the same order.
constexpr unsigned kQ = 1, kK = 2, kV = 4, kO = 8, kGate = 16, kUp = 32, kDown = 64;
constexpr const char* kTargetNames[] = {"q", "k", "v", "o", "gate", "up", "down"};
constexpr unsigned kQkv = kQ | kK | kV, kAttention = kQkv | kO, kMlp = kGate | kUp | kDown;

// In GPT-2's family, other programs too hold Q, K and V as one matrix, which then has one adapter.
bool has_joint_qkv(const ModelConfig& config) { return config.positions == Positions::Learned; }

// The matrices that are stacked in one layer of a tensor: each one's target and height.
std::vector<std::pair<unsigned, int>> stacked_targets(const ModelConfig& config, TensorId id) {
    const int KV = config.num_kv_heads * config.head_size, H = config.hidden;
    if (id == QKVW && has_joint_qkv(config)) return {{kQkv, config.heads().qkv_width()}};
    if (id == QKVW) return {{kQ, config.heads().out_width()}, {kK, KV}, {kV, KV}};
    if (id == ATTPROJW) return {{kO, config.channels}};
    if (id == FCW && is_gated(config.activation)) return {{kGate, H}, {kUp, H}};
    if (id == FCW) return {{kUp, H}};
    if (id == FCPROJW) return {{kDown, config.channels}};
    return {};
}

// The fixed width lets the compiler keep the sums in vector registers.
void add_update(float* matrix, const LowRankUpdate& update, int64_t first, int64_t end) {
    constexpr int64_t kWidth = 32;
    const auto cols = static_cast<int64_t>(update.a.size()) / update.rank;
    for (int64_t row = first; row < end; row++) {
        float* const out = matrix + (update.first_row + row) * cols;
        const float* const b = &update.b[row * update.rank];
        const auto add = [&](int64_t col, auto width) {
            float sums[kWidth] = {};
            for (int k = 0; k < update.rank; k++) {
                for (int64_t i = 0; i < width; i++) sums[i] += b[k] * update.a[k * cols + col + i];
            }
            for (int64_t i = 0; i < width; i++) out[col + i] += update.scale * sums[i];
        };
        int64_t col = 0;
        for (; col + kWidth <= cols; col += kWidth) add(col, std::integral_constant<int64_t, kWidth>());
        add(col, cols - col);
    }
}

}  // namespace

unsigned parse_lora_targets(const std::string& where, const std::string& text) {
    unsigned targets = 0;
    std::istringstream list(text + ",");
    for (std::string word; std::getline(list, word, ',');) {
        unsigned named = word == "all"         ? kAttention | kMlp
                         : word == "attention" ? kAttention
                         : word == "mlp"       ? kMlp
                                               : 0;
        for (size_t bit = 0; bit < std::size(kTargetNames); bit++) {
            if (word == kTargetNames[bit] || word == std::string(kTargetNames[bit]) + "_proj") named = 1u << bit;
        }
        if (named == 0) {
            fail("%s: %s is not one of all, attention, mlp, q, k, v, o, gate, up and down", where.c_str(),
                 quote(word).c_str());
        }
        targets |= named;
    }
    return targets;
}

std::string lora_targets_text(unsigned targets) {
    if (targets == (kAttention | kMlp)) return "all";
    std::string text;
    for (size_t bit = 0; bit < std::size(kTargetNames); bit++) {
        if (targets >> bit & 1) text += (text.empty() ? "" : ",") + std::string(kTargetNames[bit]);
    }
    return text;
}

void check_lora_targets(const ModelConfig& config, unsigned targets, const std::string& where) {
    if (has_joint_qkv(config) && (targets & kQkv) != 0 && (targets & kQkv) != kQkv)
        fail("%s: this model has one matrix for q, k and v; name all three or none", where.c_str());
    if (!is_gated(config.activation) && (targets & (kGate | kUp)) == kGate)
        fail("%s: this model's MLP has no gate; name up", where.c_str());
}

LoraShape lora_shape(const ModelConfig& config, const LoraConfig& lora, TensorId id) {
    const int C = id == ATTPROJW ? config.heads().out_width() : id == FCPROJW ? config.hidden : config.channels;
    LoraShape shape{0, C, lora.rank, lora.scale()};
    for (const auto& [target, rows] : stacked_targets(config, id)) {
        if (lora.targets & target) shape.part[shape.parts++] = {shape.OC, rows};
        shape.OC += rows;
    }
    return shape;
}

TensorTable trained_table(const ModelConfig& config, const LoraConfig& lora) {
    TensorTable table = tensor_table(config);
    if (lora.rank == 0) return table;
    int64_t offset = 0;
    for (TensorSpec& tensor : table) {
        const LoraShape shape = lora_shape(config, lora, tensor.id);
        if (shape.parts == 0) tensor.layers = 0;
        tensor.rows = shape.size() / lora.rank, tensor.cols = lora.rank, tensor.offset = offset;
        offset += tensor.size();
    }
    return table;
}

int64_t bytes_added_by_lora(const ModelConfig& config, const LoraConfig& lora) {
    if (lora.rank == 0) return 0;
    const auto native = static_cast<double>(size_of(device::info().precision));
    double bytes = static_cast<double>(parameter_count(trained_table(config, lora))) * native;
    for (const TensorSpec& tensor : tensor_table(config)) {
        if (tensor.is_block_matrix())
            bytes += static_cast<double>(tensor.size()) * (bytes_per_weight(lora.frozen_format, native) - native);
    }
    return static_cast<int64_t>(bytes);
}

void initialize_adapter(Model& model, uint32_t seed) {
    Mt19937 rng(seed);
    for (const TensorSpec& tensor : model.trained_tensors) {
        const LoraShape shape = lora_shape(model.config, model.lora, tensor.id);
        const float bound = 1 / std::sqrt(static_cast<float>(shape.C));
        for (int layer = 0; layer < tensor.layers; layer++) {
            std::vector<float> values(tensor.layer_size());
            rng.fill_uniform(values.data(), shape.b_offset(0));
            for (int64_t i = 0; i < shape.b_offset(0); i++) values[i] = (2 * values[i] - 1) * bound;
            model.adapter.write(tensor.offset + layer * tensor.layer_size(), values.data(), tensor.layer_size());
        }
    }
}

Adapter adapter_of(const Model& model) {
    return {model.config, model.lora, model.adapter.dtype(), model.adapter.read()};
}

std::vector<LowRankUpdate> updates_of(const Adapter& adapter) {
    std::vector<LowRankUpdate> updates;
    for (const TensorSpec& tensor : trained_table(adapter.config, adapter.lora)) {
        const LoraShape shape = lora_shape(adapter.config, adapter.lora, tensor.id);
        for (int layer = 0; layer < tensor.layers; layer++) {
            const auto own = adapter.values.begin() + tensor.offset + layer * tensor.layer_size();
            for (int p = 0; p < shape.parts; p++) {
                updates.push_back({tensor.id, layer, shape.part[p].first_row, shape.part[p].rows, shape.rank,
                                   shape.scale,
                                   std::vector<float>(own + shape.a_offset(p), own + shape.a_offset(p + 1)),
                                   std::vector<float>(own + shape.b_offset(p), own + shape.b_offset(p + 1))});
            }
        }
    }
    return updates;
}

Weights merged(Weights base, std::vector<LowRankUpdate> updates) {
    const auto all = std::make_shared<const std::vector<LowRankUpdate>>(std::move(updates));
    base.dtype = DType::FP32, base.has_adapter = true;
    base.read = [read = base.read, all](TensorId id, int layer, float* values) {
        read(id, layer, values);
        for (const LowRankUpdate& update : *all) {
            if (update.id != id || update.layer != layer) continue;
            constexpr int64_t kMinRows = 256;  // that are worth a thread
            const int64_t share =
                std::max(kMinRows, ceil_div(update.rows, std::max(1u, std::thread::hardware_concurrency())));
            std::vector<std::future<void>> helpers;
            for (int64_t first = share; first < update.rows; first += share) {
                helpers.push_back(std::async(std::launch::async, add_update, values, std::cref(update), first,
                                             std::min(first + share, update.rows)));
            }
            add_update(values, update, 0, std::min(share, update.rows));
            for (auto& helper : helpers) helper.get();
        }
    };
    return base;
}

std::string weights_fingerprint(const Weights& weights) {
    uLong crc = 0;
    for (const TensorSpec& tensor : tensor_table(weights.config)) {
        if (!tensor.is_block_matrix()) continue;
        std::vector<float> values(tensor.layer_size());
        weights.read(tensor.id, weights.config.num_layers - 1, values.data());
        crc = ::crc32_z(crc, reinterpret_cast<const Bytef*>(values.data()), values.size() * sizeof(float));
    }
    return format("%08lx", crc);
}

}  // namespace llmc
