#include "llmc/store/checkpoint.h"

#include <zlib.h>

#include <algorithm>
#include <cinttypes>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/formats/adapter_file.h"
#include "llmc/formats/model_file.h"
#include "llmc/formats/native_model.h"
#include "llmc/store/optimizer_files.h"

namespace llmc {
namespace {

std::string done_name(int step) { return format("DONE_%08d", step); }
std::string llmc_model_name(int step) { return format("model_%08d.bin", step); }
std::string native_model_name(int step) { return format("model_%08d.safetensors", step); }
std::string manifest_name(int step) { return format("manifest_%08d.json", step); }

FileDigest digest(const std::string& directory, const std::string& name) {
    const InputFile file(join_path(directory, name));
    std::vector<unsigned char> piece(1 << 20);
    uLong crc = 0;
    for (uint64_t done = 0; done < file.size(); done += piece.size()) {
        const auto bytes = static_cast<uInt>(std::min<uint64_t>(piece.size(), file.size() - done));
        file.read_at(done, piece.data(), bytes);
        crc = ::crc32(crc, piece.data(), bytes);
    }
    return {name, file.size(), static_cast<uint32_t>(crc)};
}

void verify(const std::string& directory, const FileDigest& saved) {
    const std::string path = join_path(directory, saved.name);
    const uint64_t bytes = InputFile(path).size();
    if (bytes != saved.bytes)
        fail("%s has %" PRIu64 " bytes of the %" PRIu64 " saved", path.c_str(), bytes, saved.bytes);
    if (digest(directory, saved.name).crc32 != saved.crc32) fail("%s does not match its checksum", path.c_str());
}

Weights open_weights(const std::string& directory, int step) {
    const std::string native = join_path(directory, native_model_name(step));
    return path_exists(native) ? open_native_model(native)
                               : open_model_file(join_path(directory, llmc_model_name(step)));
}

std::optional<Adapter> read_adapter(const std::string& directory, int step) {
    const std::string path = join_path(directory, native_model_name(step));
    return path_exists(path) ? read_adapter_file(path) : std::nullopt;
}

// Returns the type that they were stored in.
DType load_trained_weights(const std::string& directory, int step, Model& model) {
    const auto require = [&](bool fits) {
        if (!fits) fail("step %d in %s holds a model of another shape", step, directory.c_str());
    };
    if (const std::optional<Adapter> adapter = read_adapter(directory, step)) {
        require(static_cast<int64_t>(adapter->values.size()) == model.adapter.size());
        model.adapter.write(0, adapter->values.data(), model.adapter.size());
        return adapter->dtype;
    }
    const Weights weights = open_weights(directory, step);
    require(config_to_json(weights.config) == config_to_json(model.config) && model.adapter.empty());
    load_weights(model, weights);
    return weights.dtype;
}

// The files that hold the optimizer's state between them: without ZeRO-1, rank 0's has it all.
std::vector<std::string> optimizer_paths(const std::string& directory, int step, const StateFileInfo& first) {
    std::vector<std::string> paths;
    for (int rank = 0; rank < (first.sharded ? first.processes : 1); rank++) {
        paths.push_back(join_path(directory, state_name(step, rank)));
    }
    return paths;
}

// Returns how many ranks wrote them.
int inspect_state_files(const std::string& directory, int step, const TensorTable& tensors) {
    const StateFileInfo first = inspect_state_file(join_path(directory, state_name(step, 0)), tensors);
    for (int rank = 0; rank < first.processes; rank++) {
        const std::string path = join_path(directory, state_name(step, rank));
        const StateFileInfo info = rank == 0 ? first : inspect_state_file(path, tensors);
        if (info.step != step) fail("%s holds step %d, not %d", path.c_str(), info.step, step);
        if (info.rank != rank || info.processes != first.processes || info.sharded != first.sharded ||
            info.has_master_weights != first.has_master_weights) {
            fail("%s is not rank %d's part of this checkpoint", path.c_str(), rank);
        }
    }
    return first.processes;
}

}  // namespace

FileDigest write_checkpoint_weights(const std::string& directory, int step, const Weights& weights) {
    if (beyond_model_file(weights.config).empty()) {
        // llm.c has no fp16 files, and fp32 holds those values exactly.
        const DType dtype = weights.dtype == DType::FP16 ? DType::FP32 : weights.dtype;
        write_model_file(join_path(directory, llmc_model_name(step)), weights, dtype);
        return digest(directory, llmc_model_name(step));
    }
    OutputFile file(join_path(directory, native_model_name(step)));
    write_native_model(file, weights);
    file.commit();
    return digest(directory, native_model_name(step));
}

FileDigest write_checkpoint_weights(const std::string& directory, int step, const Adapter& adapter) {
    OutputFile file(join_path(directory, native_model_name(step)));
    write_adapter_file(file, adapter);
    file.commit();
    return digest(directory, native_model_name(step));
}

FileDigest write_checkpoint_state(const std::string& directory, const StateFileInfo& info,
                                  const std::function<void(OutputFile&)>& write_vectors) {
    write_state_file(join_path(directory, state_name(info.step, info.rank)), info, write_vectors);
    return digest(directory, state_name(info.step, info.rank));
}

void commit_checkpoint(const std::string& directory, const Manifest& manifest) {
    write_manifest(manifest_path(directory, manifest.step), manifest);
    write_file(join_path(directory, done_name(manifest.step)), "");
}

void load_checkpoint(const std::string& directory, int step, Model& model, Runner& runner) {
    const DType stored = load_trained_weights(directory, step, model);
    const StateFileInfo first = inspect_state_file(join_path(directory, state_name(step, 0)), model.trained_tensors);
    const DType trained_in = first.loss_scale.value > 0 ? DType::FP16 : stored;
    load_optimizer(optimizer_paths(directory, step, first), model, runner, trained_in != model.params.dtype());
}

void restore_loader(const std::string& directory, int step, const Model& model, int rank, Loader& loader) {
    const std::string path = join_path(directory, state_name(step, rank));
    loader.restore(inspect_state_file(path, model.trained_tensors).loader, path);
}

std::string state_name(int step, int rank) { return format("state_%08d_%05d.bin", step, rank); }
std::string manifest_path(const std::string& directory, int step) { return join_path(directory, manifest_name(step)); }

std::string verified_model_path(const std::string& directory, int step) {
    const bool native = path_exists(join_path(directory, native_model_name(step)));
    const std::string name = native ? native_model_name(step) : llmc_model_name(step);
    if (path_exists(manifest_path(directory, step))) {
        for (const FileDigest& file : read_manifest(manifest_path(directory, step)).files) {
            if (file.name == name) verify(directory, file);
        }
    }
    return join_path(directory, name);
}

Manifest inspect_checkpoint(const std::string& directory, int step, const Ranks& checkers) {
    Manifest manifest;
    if (path_exists(manifest_path(directory, step))) manifest = read_manifest(manifest_path(directory, step));
    for (size_t i = checkers.own; i < manifest.files.size(); i += checkers.count) verify(directory, manifest.files[i]);
    manifest.step = step;
    const std::optional<Adapter> adapter = read_adapter(directory, step);
    manifest.config = adapter ? adapter->config : open_weights(directory, step).config;
    if (adapter) manifest.lora = adapter->lora;
    manifest.ranks = inspect_state_files(directory, step, trained_table(manifest.config, manifest.lora));
    return manifest;
}

std::vector<int> checkpoint_steps(const std::string& directory) {
    std::vector<int> steps;
    if (!is_directory(directory)) return steps;
    for (const auto& entry : std::filesystem::directory_iterator(directory)) {
        const std::string name = entry.path().filename().string();
        const long step = name.size() > 5 ? std::strtol(name.c_str() + 5, nullptr, 10) : -1;
        if (step >= 0 && step <= INT32_MAX && name == done_name(static_cast<int>(step))) {
            steps.push_back(static_cast<int>(step));
        }
    }
    std::sort(steps.begin(), steps.end());
    return steps;
}

std::vector<std::string> checkpoint_files(const std::string& directory, int step) {
    std::vector<std::string> names;
    for (const auto name_of_step : {done_name, llmc_model_name, native_model_name, manifest_name}) {
        if (path_exists(join_path(directory, name_of_step(step)))) names.push_back(name_of_step(step));
    }
    for (const std::string& path :
         matching_files(join_path(glob_literal(directory), format("state_%08d_[0-9][0-9][0-9][0-9][0-9].bin", step)))) {
        names.push_back(std::filesystem::path(path).filename().string());
    }
    return names;
}

bool is_checkpoint_file(const std::string& name) {
    int step = 0, rank = 0;
    if (std::sscanf(name.c_str(), "%*[a-zA-Z]_%9d_%5d", &step, &rank) < 1) return false;
    return name == done_name(step) || name == llmc_model_name(step) || name == native_model_name(step) ||
           name == manifest_name(step) || name == state_name(step, rank);
}

void remove_checkpoint(const std::string& directory, int step) {
    std::vector<FileDigest> written;
    try {
        written = read_manifest(manifest_path(directory, step)).files;
    } catch (const std::runtime_error&) {  // llm.c's checkpoints have none
    }
    for (const std::string& name : checkpoint_files(directory, step)) {
        const bool is_model = name == llmc_model_name(step) || name == native_model_name(step);
        const auto is_it = [&](const FileDigest& file) { return file.name == name; };
        if (is_model && !written.empty() && std::none_of(written.begin(), written.end(), is_it)) continue;
        const std::string path = join_path(directory, name);
        std::error_code problem;
        std::filesystem::remove(path, problem);
        if (problem) fail("cannot delete %s: %s", path.c_str(), problem.message().c_str());
    }
}

}  // namespace llmc
