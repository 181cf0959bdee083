#include "llmc/train/pairing.h"

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/notice.h"

namespace llmc {
namespace {

std::string tokenizer_beside(const std::string& pattern) {
    const std::vector<std::string> shards = matching_files(pattern);
    if (shards.empty()) return "";
    const std::string folder = parent_directory(shards.front()), path = join_path(folder, "tokenizer.json");
    return path_exists(join_path(folder, "prepared.json")) && path_exists(path) ? path : "";
}

}  // namespace

std::optional<Tokenizer> agreed_tokenizer(const TrainFlags& flags, const std::string& models_tokenizer) {
    std::vector<std::string> paths = {flags.tokenizer_path, models_tokenizer};
    if (!flags.overfit) paths.push_back(tokenizer_beside(flags.train_data));
    if (flags.overfit || flags.val_every > 0) paths.push_back(tokenizer_beside(flags.val_data));
    std::optional<Tokenizer> agreed;
    for (auto path = paths.begin(); path != paths.end(); ++path) {
        if (path->empty() || std::find(paths.begin(), path, *path) != path) continue;
        const Tokenizer other = Tokenizer::load(*path);
        if (!agreed) agreed = other;
        if (other == *agreed) continue;
        fail(
            "%s (%d tokens) and %s (%d) are different tokenizers. The model and its data must share one: make the "
            "shards with `llmx prepare --tokenizer`",
            agreed->source().c_str(), agreed->vocab_size(), other.source().c_str(), other.vocab_size());
    }
    return agreed;
}

std::optional<Tokenizer> llmc_tokenizer(const ModelConfig& config) {
    const char* const path = "gpt2_tokenizer.bin";
    if (!path_exists(path)) return std::nullopt;
    Tokenizer tokenizer = Tokenizer::load(path);
    if (tokenizer.vocab_size() == config.vocab_size) return tokenizer;
    notice("not using %s: it has %d tokens, and the model %d", path, tokenizer.vocab_size(), config.vocab_size);
    return std::nullopt;
}

bool tokenizer_fits(const Tokenizer& tokenizer, const ModelConfig& config, bool trained) {
    // Published models round their vocabulary up: Qwen2 by a few hundred rows.
    const int spare = config.vocab_size - tokenizer.vocab_size(), most_spare = std::max(128, config.vocab_size / 100);
    return spare >= 0 && (!trained || spare <= most_spare);
}

void check_shard_fits(const Loader& loader, const ModelConfig& config, bool suspect_bytes) {
    // Even a page of text has merged tokens with ids far above the 256 bytes and a few special ones.
    constexpr int kLooked = 1 << 16, kEnough = 1000, kByteLevel = 512, kLargeVocabulary = 16000;
    const ShardReader shard(loader.shards().front().path);
    std::vector<int> ids(std::min<int64_t>(shard.size(), kLooked));
    shard.read(0, static_cast<int64_t>(ids.size()), ids.data(), config.vocab_size);
    const int highest = *std::max_element(ids.begin(), ids.end());
    if (suspect_bytes && ids.size() >= kEnough && highest < kByteLevel && config.vocab_size >= kLargeVocabulary) {
        fail(
            "%s looks byte-level (its first %zu ids are at most %d), but the model was trained with %d tokens. Make "
            "the shards with the model's tokenizer, or name theirs with --tokenizer",
            shard.path().c_str(), ids.size(), highest, config.vocab_size);
    }
}

}  // namespace llmc
