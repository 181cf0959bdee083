#include "llmc/data/loader.h"

#include <algorithm>
#include <cinttypes>
#include <numeric>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"

namespace llmc {
namespace {

std::vector<int> identity(int64_t count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    return order;
}

}  // namespace

Loader::Loader(LoaderOptions options) : options_(std::move(options)) {
    if (options_.shuffle) state_.order = options_.order;
    set_ = ShardSet(usable_shards(), options_.T, options_.vocab_size, state_.order == DataOrder::Mixed);
    tokens_.resize(int64_t{options_.B} * options_.T + 1);
    if (std::any_of(shards().begin(), shards().end(), [](const Shard& shard) { return shard.packed != nullptr; })) {
        positions_.resize(int64_t{options_.B} * options_.T);
    }
    row_order_ = make_row_order();
    state_.shuffles = options_.shuffle && !takes_rows();
    if (state_.shuffles) {
        state_.rng = Mt19937(options_.seed + options_.rank);
        state_.shard_order = identity(static_cast<int64_t>(shards().size()));
    }
    rewind();
}

std::vector<Shard> Loader::usable_shards() const {
    std::vector<Shard> usable, too_short;
    std::vector<bool> source_is_used(options_.patterns.size());
    for (const Shard& shard : open_shards(options_.patterns, options_.T, options_.pack)) {
        const bool long_enough = (takes_rows() ? shard.rows : blocks_in(shard)) > 0;
        (long_enough ? usable : too_short).push_back(shard);
        if (long_enough) source_is_used[shard.source] = true;
    }
    const int64_t least_rows = takes_rows() ? 1 : int64_t{options_.B} * options_.processes;
    for (const Shard& shard : too_short) {
        const std::string problem =
            shard.packed
                ? format("%s has no example that fits in -t %d", shard.path.c_str(), options_.T)
                : format("%s has %" PRId64 " tokens, and a batch of %" PRId64 " x %d needs %" PRId64,
                         shard.path.c_str(), shard.tokens, least_rows, options_.T, least_rows * options_.T + 1);
        // Validation can do without one of its sources. Training without one is not the run that was asked for.
        if (usable.empty() || (options_.shuffle && !source_is_used[shard.source])) {
            fail("%s; %s", problem.c_str(), shard.packed ? "raise -t" : takes_rows() ? "lower -t" : "lower -b or -t");
        }
        notice("%s: left out", problem.c_str());
    }
    return usable;
}

std::unique_ptr<RowOrder> Loader::make_row_order() const {
    RowCounts rows(options_.patterns.size());
    for (const Shard& shard : shards()) rows[shard.source].push_back(shard.rows);
    switch (state_.order) {
        case DataOrder::Mixed: return mixed_order(rows, options_.weights, options_.seed);
        case DataOrder::Global: return global_order(rows, options_.seed);
        case DataOrder::Llmc: break;
    }
    return spreads() ? spread_order(rows, options_.weights, options_.spread_rows) : nullptr;
}

// ---- Counts

int64_t Loader::blocks_in(const Shard& shard) const {
    const int64_t block_rows = int64_t{options_.processes} * options_.B;
    return shard.has_examples() ? ceil_div(shard.rows, block_rows) : shard.rows / block_rows;
}

int64_t Loader::padded_tokens(const Shard& shard) const {
    if (!shard.has_examples()) return shard.tokens;
    return (takes_rows() ? shard.rows : blocks_in(shard) * options_.processes * options_.B) * options_.T;
}

std::vector<int64_t> Loader::source_tokens() const {
    std::vector<int64_t> tokens(options_.patterns.size());
    for (const Shard& shard : shards()) tokens[shard.source] += padded_tokens(shard);
    return tokens;
}

int64_t Loader::total_tokens() const {
    const std::vector<int64_t> tokens = source_tokens();
    return std::accumulate(tokens.begin(), tokens.end(), int64_t{0});
}

std::vector<double> Loader::source_shares() const {
    const std::vector<int64_t> tokens = source_tokens();
    std::vector<double> shares = options_.weights;
    if (shares.empty()) shares.assign(tokens.begin(), tokens.end());
    const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
    for (double& share : shares) share /= sum;
    return shares;
}

float Loader::target_share() const {
    const std::vector<int64_t> tokens = source_tokens();
    // A source with a weight counts as if it had that many tokens.
    double targets = 0, all = 0;
    for (const Shard& shard : shards()) {
        const double scale =
            options_.weights.empty() ? 1 : options_.weights[shard.source] / static_cast<double>(tokens[shard.source]);
        targets += scale * static_cast<double>(shard.terms());
        all += scale * static_cast<double>(padded_tokens(shard));
    }
    return static_cast<float>(targets / all);
}

double Loader::batch_share() const {
    if (targets_.empty()) return 1;
    return static_cast<double>(terms_) / static_cast<double>(targets_.size());
}

// ---- Reading

void Loader::next() {
    terms_ = 0;
    for (size_t n = 0; n < positions_.size(); n++) positions_[n] = static_cast<int>(n % options_.T);
    row_order_ ? read_rows() : read_block();
}

// Into row b of the batch. A row of plain text writes one input too many, which the next row overwrites.
void Loader::read_row(int shard, int64_t row, int64_t b) {
    const int64_t at = b * options_.T;
    terms_ += set_.read_row(shard, row, &tokens_[at], &targets_[at], positions_.empty() ? nullptr : &positions_[at]);
}

void Loader::read_rows() {
    const int64_t B = options_.B, T = options_.T;
    const auto own_row = [&](int64_t b) { return row_order_->at(state_.rows_taken + options_.rank * B + b); };
    targets_.resize(B * T);
    for (int64_t b = 0; b < B; b++) {
        const auto [shard, row] = own_row(b);
        if (shard >= 0) {
            read_row(shard, row, b);
        } else {
            std::fill_n(&tokens_[b * T], T, 0);
            std::fill_n(&targets_[b * T], T, -1);
        }
    }
    state_.rows_taken += B * options_.processes;
    if (state_.order != DataOrder::Mixed) return;
    // A corpus larger than memory costs a seek for each row. Those of the next batch overlap with the work on this one.
    for (int64_t b = 0; b < B; b++) {
        const auto [shard, row] = own_row(b);
        set_.prefetch_row(shard, row);
    }
}

void Loader::read_block() {
    leave_used_up_shard();
    const size_t index = shard_index(state_);
    const Shard& shard = shards()[index];
    const int64_t block = state_.shuffles ? state_.block_order[state_.blocks_taken] : state_.blocks_taken;
    const int64_t B = options_.B, T = options_.T;
    targets_.resize(shard.has_examples() ? B * T : 0);
    if (shard.has_examples()) {
        // A batch takes its rows from all over the shard, since files of examples are often sorted.
        for (int64_t b = 0; b < B; b++) {
            const int64_t row = block + blocks_in(shard) * (b * options_.processes + options_.rank);
            read_row(static_cast<int>(index), row, b);
        }
    } else {
        const int64_t first = (block * options_.processes + options_.rank) * B * T;
        set_.reader(index).read(first, B * T + 1, tokens_.data(), options_.vocab_size);
    }
    state_.blocks_taken++;
}

// ---- The place in the data

size_t Loader::shard_index(const LoaderState& state) const {
    return state.shuffles ? state.shard_order[state.shard_position] : state.shard_position;
}

void Loader::rewind() {
    state_.shard_position = state_.rows_taken = 0;
    state_.rng.shuffle(state_.shard_order);
    enter_shard();
}

void Loader::enter_shard() {
    state_.blocks_taken = 0;
    if (!state_.shuffles) return;
    state_.block_order = identity(blocks_in(shards()[shard_index(state_)]));
    state_.rng.shuffle(state_.block_order);
}

void Loader::leave_used_up_shard() {
    if (static_cast<int64_t>(state_.blocks_taken) < blocks_in(shards()[shard_index(state_)])) return;
    ++state_.shard_position == shards().size() ? rewind() : enter_shard();
}

void Loader::skip(int64_t batches) {
    while (batches > 0) {
        leave_used_up_shard();
        const int64_t left = blocks_in(shards()[shard_index(state_)]) - static_cast<int64_t>(state_.blocks_taken);
        const int64_t taken = std::min(batches, left);
        state_.blocks_taken += taken;
        batches -= taken;
    }
}

void Loader::restore(const LoaderState& state, const std::string& source) {
    const char* where = source.c_str();
    if (state.order != state_.order) {
        fail("%s was saved with --data-order %s; resume with that", where, name_of(state.order));
    }
    if (state.shuffles != state_.shuffles) fail("%s was saved with -a %d; resume with that", where, !state.shuffles);
    if (state.shard_position >= shards().size() || (state.shuffles && state.shard_order.size() != shards().size())) {
        fail("%s was saved with other data: %s matches %zu shards now", where, list_patterns(options_.patterns).c_str(),
             shards().size());
    }
    const Shard& shard = shards()[shard_index(state)];
    const uint64_t blocks = blocks_in(shard);
    if (state.blocks_taken > blocks || (state.shuffles && state.block_order.size() != blocks)) {
        fail("%s was saved with another -b, -t or data: its place does not fit the %" PRIu64 " batches of %s", where,
             blocks, shard.path.c_str());
    }
    state_ = state;
}

}  // namespace llmc
