#include "llmc/store/manifest.h"

#include <zlib.h>

#include <cmath>

#include "llmc/base/error.h"
#include "llmc/formats/native_model.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr const char* kFormat = "llmx-checkpoint";
// Raise it only for a change that an older reader would misread. Readers ignore keys that they do not know.
constexpr int kVersion = 1;
constexpr uint64_t kMaxBytes = 16 << 20;

// The last member holds the checksum of the text before its own name.
constexpr const char* kChecksumKey = "crc32_of_the_above";

int64_t checksum_above(const std::string& text) {
    const size_t bytes = std::min(text.size(), text.rfind(kChecksumKey));
    return static_cast<int64_t>(::crc32(0, reinterpret_cast<const Bytef*>(text.data()), static_cast<uInt>(bytes)));
}

// As doubles, whose decimals read back to the same fp32 bits.
Json window_to_json(const std::vector<float>& window) {
    return Json::array(std::vector<double>(window.begin(), window.end()));
}

std::vector<float> window_from_json(const Json& json) {
    if (json.elements().size() > kOutlierWindow) json.refuse("it is longer than an outlier window");
    std::vector<float> window;
    for (const Json& value : json.elements()) {
        window.push_back(static_cast<float>(value.number()));
        if (!std::isfinite(window.back())) value.refuse("it is beyond fp32");
    }
    return window;
}

// A path or a prompt may hold any bytes, and a JSON string only UTF-8.
Json setting_to_json(const std::string& value) {
    if (valid_utf8_length(value) == value.size()) return value;
    std::vector<int64_t> bytes;
    for (const char byte : value) bytes.push_back(static_cast<unsigned char>(byte));
    return Json::array(bytes);
}

std::string setting_from_json(const Json& json) {
    if (!json.is_array()) return json.string();
    std::string value;
    for (const Json& byte : json.elements()) value += static_cast<char>(byte.integer(1, UINT8_MAX));
    return value;
}

Json scales_to_json(const std::vector<Fp8Scales>& blocks) {
    Json json = Json::array();
    for (const Fp8Scales& block : blocks)
        json.push(Json::object().set("qkv", block.qkv).set("attproj", block.attproj).set("mlp", double{block.mlp}));
    return json;
}

std::vector<Fp8Scales> scales_from_json(const Json& json, int layers) {
    if (static_cast<int64_t>(json.elements().size()) != layers) json.refuse("it must have one entry for each block");
    std::vector<Fp8Scales> blocks;
    for (const Json& block : json.elements()) {
        const double mlp = block.at("mlp").number();
        const bool is_scale = mlp >= 0x1p-64 && mlp <= 0x1p64 && std::ldexp(1.0, std::ilogb(mlp)) == mlp;
        if (mlp != 0 && !is_scale) block.at("mlp").refuse("it must be 0 or a power of two");
        blocks.push_back({block.at("qkv").boolean(), block.at("attproj").boolean(), static_cast<float>(mlp)});
    }
    return blocks;
}

}  // namespace

void write_manifest(const std::string& path, const Manifest& manifest) {
    const RunRecord& record = manifest.record;
    Json files = Json::array(), settings = Json::object();
    for (const FileDigest& file : manifest.files) {
        files.push(Json::object().set("name", file.name).set("bytes", file.bytes).set("crc32", file.crc32));
    }
    for (const auto& [flag, value] : record.settings) settings.set(flag, setting_to_json(value));
    Json json = Json::object();
    json.set("format", kFormat)
        .set("version", kVersion)
        .set("step", manifest.step)
        .set("model", Json::parse(config_to_json(manifest.config), path))
        .set("files", files)
        .set("settings", settings)
        .set("data", Json::object()
                         .set("shard_tokens", Json::array(record.shard_tokens))
                         .set("shard_samples", Json::array(record.shard_samples)))
        .set("outliers", Json::object()
                             .set("loss", window_to_json(record.recent_losses))
                             .set("grad_norm", window_to_json(record.recent_norms)))
        .set("tokenizer_fingerprint", record.tokenizer_fingerprint.empty() ? Json() : record.tokenizer_fingerprint);
    if (!record.fp8_scales.empty()) json.set("fp8_scales", scales_to_json(record.fp8_scales));
    json.set(kChecksumKey, 0);
    write_file(path, json.set(kChecksumKey, checksum_above(json.dump(2))).dump(2) + "\n");
}

Manifest read_manifest(const std::string& path) {
    const std::string text = read_file(path, kMaxBytes);
    const Json json = Json::parse(text, path);
    if (json.at("format").string() != kFormat) json.at("format").refuse("this is not a checkpoint's manifest");
    const int64_t version = json.at("version").integer(1, INT32_MAX);
    if (version > kVersion) {
        throw NewerFormat(format("%s has format version %d, and this llmx reads up to %d; use a newer llmx",
                                 path.c_str(), static_cast<int>(version), kVersion));
    }
    const Json* checksum = json.find(kChecksumKey);
    if (checksum && checksum->integer() != checksum_above(text)) fail("%s does not match its checksum", path.c_str());
    Manifest manifest;
    manifest.step = static_cast<int>(json.at("step").integer(0, INT32_MAX));
    manifest.config = config_from_json(json.at("model").dump(), path);
    for (const Json& file : json.at("files").elements()) {
        const Json& name = file.at("name");
        if (name.string().find('/') != std::string::npos) name.refuse("it must be in the run's own folder");
        manifest.files.push_back({name.string(), static_cast<uint64_t>(file.at("bytes").integer(0)),
                                  static_cast<uint32_t>(file.at("crc32").integer(0, UINT32_MAX))});
    }
    RunRecord& record = manifest.record;
    for (const Json& setting : json.at("settings").members())
        record.settings[setting.key()] = setting_from_json(setting);
    for (const Json& tokens : json.at("data").at("shard_tokens").elements()) {
        record.shard_tokens.push_back(tokens.integer(0));
    }
    if (const Json* samples = json.at("data").find("shard_samples")) {
        for (const Json& sample : samples->elements()) {
            record.shard_samples.push_back(static_cast<uint32_t>(sample.integer(0, UINT32_MAX)));
        }
    }
    record.tokenizer_fingerprint = json.string_or("tokenizer_fingerprint", "");
    if (const Json* scales = json.find("fp8_scales"))
        record.fp8_scales = scales_from_json(*scales, manifest.config.num_layers);
    record.recent_losses = window_from_json(json.at("outliers").at("loss"));
    record.recent_norms = window_from_json(json.at("outliers").at("grad_norm"));
    return manifest;
}

}  // namespace llmc
