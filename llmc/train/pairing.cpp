#include "llmc/train/pairing.h"

#include <algorithm>
#include <set>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/data/prepared_folder.h"

namespace llmc {
namespace {

constexpr const char* kShareOne =
    "The model and its data must share one: make the shards with `llmx prepare --tokenizer`";

// What `prepare` recorded about the shards that the run reads.
struct Origins {
    std::vector<PreparedRecord> records;  // one for each folder
    std::string unknown;                  // a shard that has none
};

Origins origins_of_data(const TrainFlags& flags) {
    std::vector<std::string> patterns = flags.overfit ? flags.val_data : flags.train_data;
    if (!flags.overfit && flags.val_every > 0)
        patterns.insert(patterns.end(), flags.val_data.begin(), flags.val_data.end());
    Origins origins;
    std::set<std::string> seen;
    for (const std::string& pattern : patterns) {
        for (const std::string& shard : matching_files(pattern)) {
            const std::string folder = prepared_folder_of(shard);
            if (folder.empty() && origins.unknown.empty()) origins.unknown = shard;
            if (!folder.empty() && seen.insert(folder).second) origins.records.push_back(read_prepared_record(folder));
        }
    }
    return origins;
}

void check_start_of(const std::string& path, const ModelConfig& config, bool suspect_bytes) {
    // Even a page of text has merged tokens with ids far above the 256 bytes and a few special ones.
    constexpr int kLooked = 1 << 16, kEnough = 1000, kByteLevel = 512, kLargeVocabulary = 16000;
    const ShardReader shard(path);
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

}  // namespace

std::optional<Tokenizer> agreed_tokenizer(const TrainFlags& flags, const std::string& models_tokenizer) {
    std::vector<std::string> paths = {flags.tokenizer_path, models_tokenizer};
    // A large tokenizer takes most of a second to load, so one folder stands for all that have its fingerprint.
    std::set<std::string> fingerprints;
    for (const PreparedRecord& record : origins_of_data(flags).records) {
        const std::string path = join_path(record.folder, "tokenizer.json");
        if (path_exists(path) && fingerprints.insert(record.fingerprint).second) paths.push_back(path);
    }
    std::optional<Tokenizer> agreed;
    for (auto path = paths.begin(); path != paths.end(); ++path) {
        if (path->empty() || std::find(paths.begin(), path, *path) != path) continue;
        const Tokenizer other = Tokenizer::load(*path);
        if (!agreed) agreed = other;
        // A resumed run goes on with the shards that it began with, however they were split.
        if (other == *agreed && (flags.resume || other.encoding_fingerprint() == agreed->encoding_fingerprint()))
            continue;
        if (other == *agreed) {
            fail("%s and %s have the same tokens, but give a text other ids. %s", agreed->source().c_str(),
                 other.source().c_str(), kShareOne);
        }
        fail("%s (%d tokens) and %s (%d) are different tokenizers. %s", agreed->source().c_str(), agreed->vocab_size(),
             other.source().c_str(), other.vocab_size(), kShareOne);
    }
    return agreed;
}

int check_data_origins(const TrainFlags& flags, const std::optional<Tokenizer>& tokenizer, bool resumed) {
    const auto [records, unknown] = origins_of_data(flags);
    const int end_of_text = tokenizer ? tokenizer->end_of_text() : -1;
    if (records.empty()) return end_of_text;
    const PreparedRecord& first = records.front();
    bool same_start = unknown.empty();
    for (const PreparedRecord& record : records) {
        if (record.fingerprint != first.fingerprint) {
            fail("the shards in %s and those in %s were made with different tokenizers. %s", first.folder.c_str(),
                 record.folder.c_str(), kShareOne);
        }
        same_start = same_start && record.document_start == first.document_start;
    }
    // A resumed run has checked that its shards are the ones it began with.
    if (tokenizer && !resumed && first.fingerprint != tokenizer->fingerprint_text()) {
        fail("the shards in %s were made with a different tokenizer than %s. %s", first.folder.c_str(),
             tokenizer->source().c_str(), kShareOne);
    }
    if (!unknown.empty()) {
        notice("%s has no %s beside it, so nothing shows that it has the tokenizer of %s", unknown.c_str(),
               kPreparedManifest, first.folder.c_str());
    }
    return same_start && first.document_start >= 0 ? first.document_start : end_of_text;
}

std::vector<PreparedRecord> prepared_records(const TrainFlags& flags) { return origins_of_data(flags).records; }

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
    return trained ? tokenizer.needed_vocab_size() <= config.vocab_size && spare <= most_spare : spare >= 0;
}

void check_shards_fit(const Loader& loader, const ModelConfig& config, bool suspect_bytes) {
    std::set<size_t> sources;
    for (const Shard& shard : loader.shards()) {
        if (sources.insert(shard.source).second) check_start_of(shard.path, config, suspect_bytes);
    }
}

}  // namespace llmc
