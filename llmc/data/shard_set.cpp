#include "llmc/data/shard_set.h"

#include <sys/resource.h>
#include <zlib.h>

#include <algorithm>
#include <cinttypes>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/data/ordered_jobs.h"

namespace llmc {
namespace {

// Both ends and two places between: all of a small shard, and little enough of ten thousand large ones.
uint32_t sample_of(const ShardReader& reader) {
    constexpr int64_t kPlaces = 4, kMaxTokens = 4096;
    const int64_t count = std::min(kMaxTokens, reader.size());
    std::vector<int> ids(kPlaces * count);
    for (int64_t place = 0; place < kPlaces && count > 0; place++) {
        reader.read((reader.size() - count) * place / (kPlaces - 1), count, &ids[place * count]);
    }
    return ::crc32(0, reinterpret_cast<const Bytef*>(ids.data()), static_cast<uInt>(ids.size() * sizeof(int)));
}

Shard open_shard(const std::string& path, size_t source, int T, bool pack) {
    const ShardReader reader(path);
    if (reader.has_conversations() || (pack && reader.has_prompts())) {
        const auto packed = std::make_shared<PackedRows>(reader, T);
        return {path, source, reader.size(), packed->size(), sample_of(reader), nullptr, packed};
    }
    const auto examples = reader.has_prompts() ? std::make_shared<ExampleRows>(reader, T) : nullptr;
    const int64_t rows = examples ? examples->size() : std::max<int64_t>(reader.size() - 1, 0) / T;
    return {path, source, reader.size(), rows, sample_of(reader), examples};
}

void note_long_examples(const std::vector<Shard>& shards, int T) {
    std::vector<std::string> paths;
    int64_t count = 0, longest = 0;
    bool preferences = false;
    for (const Shard& shard : shards) {
        PackedRows::Counts own = shard.packed ? shard.packed->counts() : PackedRows::Counts();
        if (shard.examples)
            own.too_long = shard.examples->spread_examples(), own.longest = shard.examples->longest_example();
        if (own.too_long == 0) continue;
        paths.push_back(shard.path);
        count += own.too_long;
        longest = std::max(longest, own.longest);
        preferences |= own.preferences > 0;
    }
    if (paths.empty()) return;
    notice("%s%s: %" PRId64 " examples are longer than -t %d, and are %s; the longest has %" PRId64 " tokens",
           paths[0].c_str(), paths.size() > 1 ? format(" and %zu more", paths.size() - 1).c_str() : "", count, T,
           preferences ? "left out" : "learned in pieces", longest);
}

// Half of the process's limit, which leaves the rest to sockets and checkpoints. The usual soft limit of 1,024 is there
// for programs that call select(), and any other may raise it.
size_t files_to_keep_open(size_t wanted) {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    const rlimit raised{std::min<rlim_t>(2 * wanted, limit.rlim_max), limit.rlim_max};
    if (raised.rlim_cur > limit.rlim_cur && ::setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
    return std::min<size_t>(wanted, limit.rlim_cur / 2);
}

}  // namespace

std::vector<Shard> open_shards(const std::vector<std::string>& patterns, int T, bool pack) {
    constexpr int kAtOnce = 16;  // opening mostly waits for the disk, so it does not go by the cores
    constexpr int64_t kMaxRowsInMemory = 1 << 20;
    std::vector<Shard> shards;
    std::shared_ptr<ExampleRows::SpillFile> spill;
    int64_t example_rows = 0;
    OrderedJobs<Shard> jobs(kAtOnce, [&](Shard shard) {
        if (shard.examples) example_rows += shard.rows;
        if (shard.examples && example_rows > kMaxRowsInMemory) shard.examples->spill_to(spill);
        shards.push_back(std::move(shard));
    });
    for (size_t source = 0; source < patterns.size(); source++) {
        const std::vector<std::string> paths = matching_files(patterns[source]);
        if (paths.empty()) fail("no file matches %s", patterns[source].c_str());
        for (const std::string& path : paths) jobs.submit(0, [=](int) { return open_shard(path, source, T, pack); });
    }
    jobs.finish();
    note_long_examples(shards, T);
    return shards;
}

std::string list_patterns(const std::vector<std::string>& patterns) {
    std::string list;
    for (const std::string& pattern : patterns) list += (list.empty() ? "" : ", ") + pattern;
    return list;
}

ShardSet::ShardSet(std::vector<Shard> shards, int T, int vocab_size, bool random_access)
    : shards_(std::move(shards)),
      T_(T),
      vocab_size_(vocab_size),
      readers_(1 + (random_access ? files_to_keep_open(shards_.size()) : 0)) {}

const ShardReader& ShardSet::reader(size_t shard) {
    const std::string& path = shards_[shard].path;
    std::unique_ptr<ShardReader>& slot = readers_[std::min(shard, readers_.size() - 1)];
    if (slot && slot->path() == path) return *slot;
    slot = std::make_unique<ShardReader>(path);
    if (slot->size() != shards_[shard].tokens) fail("%s has changed since this run began", path.c_str());
    return *slot;
}

int64_t ShardSet::read_row(size_t shard, int64_t row, int* inputs, int* targets, int* positions) {
    if (const auto& packed = shards_[shard].packed)
        return packed->read(reader(shard), row, vocab_size_, inputs, targets, positions);
    if (const auto& examples = shards_[shard].examples) {
        examples->read(reader(shard), row, vocab_size_, inputs, targets);
        return std::count_if(targets, targets + T_, [](int id) { return id >= 0; });
    }
    reader(shard).read(row * T_, T_ + 1, inputs, vocab_size_);
    std::copy_n(inputs + 1, T_, targets);
    return T_;
}

void ShardSet::prefetch_row(size_t shard, int64_t row) {
    if (shard + 1 >= readers_.size() || shards_[shard].packed) return;
    const auto& examples = shards_[shard].examples;
    reader(shard).prefetch(examples ? examples->start_of(row) : row * T_, T_ + 1);
}

}  // namespace llmc
