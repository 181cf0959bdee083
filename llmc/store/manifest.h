// A checkpoint's manifest: what llm.c's files lack, as versioned JSON. Every later version of llmx must read it.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

inline constexpr size_t kOutlierWindow = 128;  // how many recent steps a z-score is taken over

// What a run knows besides its weights, optimizer and loader.
struct RunRecord {
    std::map<std::string, std::string> settings;     // flags by long name, as they would be typed
    std::vector<int64_t> shard_tokens;               // of each training shard, to notice changed data
    std::vector<float> recent_losses, recent_norms;  // the outlier windows, oldest first
    std::vector<uint32_t> shard_samples{};           // Loader::Shard's, to notice changed data of the same size
    std::string tokenizer_fingerprint{};             // empty if the run has no tokenizer
    std::vector<Fp8Scales> fp8_scales{};             // for each block; empty if none were measured
};

struct FileDigest {
    std::string name;  // relative to the run's folder
    uint64_t bytes = 0;
    uint32_t crc32 = 0;
};

struct Manifest {
    int step = 0;
    ModelConfig config;
    std::vector<FileDigest> files;
    RunRecord record;
    int ranks = 1;      // not stored: the state files tell
    LoraConfig lora{};  // nor this: the model's file tells
};

// A manifest from a later llmx is not a damaged one: resuming must stop at it, not fall back past it.
class NewerFormat : public std::runtime_error {
    using std::runtime_error::runtime_error;
};

void write_manifest(const std::string& path, const Manifest& manifest);
Manifest read_manifest(const std::string& path);

}  // namespace llmc
