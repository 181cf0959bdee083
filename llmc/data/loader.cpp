#include "llmc/data/loader.h"

#include <zlib.h>

#include <algorithm>
#include <cinttypes>
#include <numeric>

#include "llmc/base/error.h"
#include "llmc/io/notice.h"

namespace llmc {
namespace {

std::vector<int> identity(int64_t count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    return order;
}

// Both ends and two places between: all of a small shard, and little enough of a thousand large ones.
uint32_t sample_of(const ShardReader& reader) {
    constexpr int64_t kPlaces = 4, kMaxTokens = 4096;
    const int64_t count = std::min(kMaxTokens, reader.size());
    std::vector<int> ids(kPlaces * count);
    for (int64_t place = 0; place < kPlaces && count > 0; place++) {
        reader.read((reader.size() - count) * place / (kPlaces - 1), count, &ids[place * count]);
    }
    return ::crc32(0, reinterpret_cast<const Bytef*>(ids.data()), static_cast<uInt>(ids.size() * sizeof(int)));
}

Loader::Shard open_shard(const std::string& path, int T) {
    const ShardReader reader(path);
    if (!reader.has_prompts()) return {path, reader.size(), sample_of(reader), nullptr};
    const auto examples = std::make_shared<const ExampleRows>(reader, T);
    if (examples->spread_examples() > 0) {
        notice("%s: %" PRId64 " examples are longer than -t %d, and are learned in pieces; the longest has %" PRId64
               " tokens",
               path.c_str(), examples->spread_examples(), T, examples->longest_example());
    }
    return {path, reader.size(), sample_of(reader), examples};
}

}  // namespace

Loader::Loader(LoaderOptions options) : options_(std::move(options)) {
    const std::vector<std::string> paths = matching_files(options_.pattern);
    if (paths.empty()) fail("no file matches %s", options_.pattern.c_str());
    std::vector<Shard> too_short;
    for (const std::string& path : paths) {
        const Shard shard = open_shard(path, options_.T);
        ((options_.global_order ? rows_in(shard) : blocks_in(shard)) > 0 ? shards_ : too_short).push_back(shard);
    }
    const int64_t least_rows = options_.global_order ? 1 : int64_t{options_.B} * options_.processes;
    for (const Shard& shard : too_short) {
        const std::string problem =
            format("%s has %" PRId64 " tokens, and a batch of %" PRId64 " x %d needs %" PRId64, shard.path.c_str(),
                   shard.tokens, least_rows, options_.T, least_rows * options_.T + 1);
        if (shards_.empty()) fail("%s; lower %s", problem.c_str(), options_.global_order ? "-t" : "-b or -t");
        notice("%s: left out", problem.c_str());
    }
    tokens_.resize(int64_t{options_.B} * options_.T + 1);
    if (options_.global_order) {
        std::vector<int64_t> rows;
        for (const Shard& shard : shards_) rows.push_back(rows_in(shard));
        global_order_.emplace(rows, options_.seed);
        state_.global = true;
        return;
    }
    state_.shuffles = options_.shuffle;
    if (state_.shuffles) {
        state_.rng = Mt19937(options_.seed + options_.rank);
        state_.shard_order = identity(static_cast<int64_t>(shards_.size()));
    }
    rewind();
}

int64_t Loader::rows_in(const Shard& shard) const {
    return shard.examples ? shard.examples->size() : std::max<int64_t>(shard.tokens - 1, 0) / options_.T;
}

int64_t Loader::blocks_in(const Shard& shard) const {
    const int64_t block_rows = int64_t{options_.processes} * options_.B;
    return shard.examples ? ceil_div(rows_in(shard), block_rows) : rows_in(shard) / block_rows;
}

int64_t Loader::padded_tokens(const Shard& shard) const {
    if (!shard.examples) return shard.tokens;
    return (options_.global_order ? rows_in(shard) : blocks_in(shard) * options_.processes * options_.B) * options_.T;
}

int64_t Loader::total_tokens() const {
    int64_t total = 0;
    for (const Shard& shard : shards_) total += padded_tokens(shard);
    return total;
}

float Loader::target_share() const {
    int64_t targets = 0;
    for (const Shard& shard : shards_) targets += shard.examples ? shard.examples->targets() : shard.tokens;
    return static_cast<float>(static_cast<double>(targets) / static_cast<double>(total_tokens()));
}

double Loader::batch_share() const {
    if (targets_.empty()) return 1;
    const auto counted = std::count_if(targets_.begin(), targets_.end(), [](int id) { return id >= 0; });
    return static_cast<double>(counted) / static_cast<double>(targets_.size());
}

const Loader::Shard& Loader::shard_of(const LoaderState& state) const {
    return shards_[state.shuffles ? state.shard_order[state.shard_position] : state.shard_position];
}

void Loader::rewind() {
    state_.shard_position = state_.rows_taken = 0;
    state_.rng.shuffle(state_.shard_order);
    enter_shard();
}

void Loader::enter_shard() {
    state_.blocks_taken = 0;
    if (!state_.shuffles) return;
    state_.block_order = identity(blocks_in(shard_of(state_)));
    state_.rng.shuffle(state_.block_order);
}

void Loader::leave_used_up_shard() {
    if (static_cast<int64_t>(state_.blocks_taken) < blocks_in(shard_of(state_))) return;
    ++state_.shard_position == shards_.size() ? rewind() : enter_shard();
}

void Loader::skip(int64_t batches) {
    while (batches > 0) {
        leave_used_up_shard();
        const int64_t taken =
            std::min(batches, blocks_in(shard_of(state_)) - static_cast<int64_t>(state_.blocks_taken));
        state_.blocks_taken += taken;
        batches -= taken;
    }
}

const ShardReader& Loader::reader_of(const Shard& shard) {
    if (!reader_ || reader_->path() != shard.path) reader_ = std::make_unique<ShardReader>(shard.path);
    return *reader_;
}

void Loader::read_global_rows() {
    const int64_t B = options_.B, T = options_.T;
    targets_.resize(B * T);
    for (int64_t b = 0; b < B; b++) {
        const auto [index, row] = global_order_->at(state_.rows_taken + options_.rank * B + b);
        const Shard& shard = shards_[index];
        int *inputs = &tokens_[b * T], *targets = &targets_[b * T];
        if (shard.examples) {
            shard.examples->read(reader_of(shard), row, options_.vocab_size, inputs, targets);
        } else {
            reader_of(shard).read(row * T, T + 1, inputs, options_.vocab_size);  // the next row overwrites the last
            std::copy_n(inputs + 1, T, targets);
        }
    }
    state_.rows_taken += B * options_.processes;
}

void Loader::next() {
    if (global_order_) return read_global_rows();
    leave_used_up_shard();
    const Shard& shard = shard_of(state_);
    const int64_t block = state_.shuffles ? state_.block_order[state_.blocks_taken] : state_.blocks_taken;
    const int64_t batch = int64_t{options_.B} * options_.T;
    targets_.resize(shard.examples ? batch : 0);
    if (shard.examples) {
        read_examples(shard, block);
    } else {
        const int64_t first = (block * options_.processes + options_.rank) * batch;
        reader_of(shard).read(first, batch + 1, tokens_.data(), options_.vocab_size);
    }
    state_.blocks_taken++;
}

// A batch takes its rows from all over the shard, since files of examples are often sorted.
void Loader::read_examples(const Shard& shard, int64_t block) {
    for (int64_t b = 0; b < options_.B; b++) {
        const int64_t row = block + blocks_in(shard) * (b * options_.processes + options_.rank);
        shard.examples->read(reader_of(shard), row, options_.vocab_size, &tokens_[b * options_.T],
                             &targets_[b * options_.T]);
    }
}

void Loader::restore(const LoaderState& state, const std::string& source) {
    const char* where = source.c_str();
    if (state.global != state_.global) {
        fail("%s was saved with --data-order %s; resume with that", where, state.global ? "global" : "llmc");
    }
    if (state.shuffles != state_.shuffles) fail("%s was saved with -a %d; resume with that", where, !state.shuffles);
    if (state.shard_position >= shards_.size() || (state.shuffles && state.shard_order.size() != shards_.size())) {
        fail("%s was saved with other data: %s matches %zu shards now", where, options_.pattern.c_str(),
             shards_.size());
    }
    const Shard& shard = shard_of(state);
    const uint64_t blocks = blocks_in(shard);
    if (state.blocks_taken > blocks || (state.shuffles && state.block_order.size() != blocks)) {
        fail("%s was saved with another -b, -t or data: its place does not fit the %" PRIu64 " batches of %s", where,
             blocks, shard.path.c_str());
    }
    state_ = state;
}

}  // namespace llmc
