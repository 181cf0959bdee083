#include "llmc/data/shard_dealer.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/data/prepared_folder.h"

namespace llmc {
namespace {

// The validation share is a twentieth, within these bounds; but never more than a tenth. The lower one is llm.c's
// choice for Tiny Shakespeare.
constexpr int64_t kValShare = 20, kUsualLeastVal = 32768, kMaxVal = 1 << 20;
constexpr size_t kMaxShards = 1'000'000;  // six digits, so that names sort in order

int64_t usual_val_tokens(int64_t total) {
    return std::clamp(total / kValShare, std::min(kUsualLeastVal, total / 10), kMaxVal);
}

bool has_prompts(const std::vector<int>& ids) { return std::any_of(ids.begin(), ids.end(), is_prompt); }

// Gives tokens [first, end) of a shard to `take`, a block at a time.
template <class Take>
void copy_tokens(const ShardReader& shard, int64_t first, int64_t end, Take take) {
    std::vector<int> block(std::clamp<int64_t>(end - first, 0, 1 << 18));
    while (first < end) {
        const int64_t count = std::min(end - first, static_cast<int64_t>(block.size()));
        shard.read_marked(first, count, block.data());
        take(block.data(), count);
        first += count;
    }
}

}  // namespace

// ---- One split's shards

std::string SplitWriter::path_of(size_t shard) const { return join_path(layout_.folder, shard_name(split_, shard)); }

void SplitWriter::write(const int* ids, int64_t count, bool whole_examples) {
    while (count > 0) {
        int64_t part = std::clamp<int64_t>(layout_.shard_tokens - (open_ ? open_->size() : 0), 0, count);
        if (whole_examples) part = std::find(ids + part, ids + count, layout_.separator) - ids;
        if (!open_) {
            if (shards() == kMaxShards)
                fail("--shard-tokens %" PRId64 " makes over a million shards", layout_.shard_tokens);
            open_.emplace(path_of(shards()), layout_.vocab_size, layout_.separator, layout_.separator_begins_text);
            sizes_.push_back(0);
        }
        open_->write(ids, part);
        sizes_.back() += part;
        tokens_ += part;
        ids += part;
        count -= part;
        if (count > 0) close();
    }
}

void SplitWriter::close() {
    if (open_) open_->commit();
    open_.reset();
}

std::vector<int> SplitWriter::read(Span span) const {
    std::vector<int> ids;
    int64_t start = 0;
    for (size_t shard = 0; shard < shards() && start < span.end; start += sizes_[shard++]) {
        if (start + sizes_[shard] <= span.first) continue;
        copy_tokens(ShardReader(path_of(shard)), std::max<int64_t>(span.first - start, 0),
                    std::min(span.end - start, sizes_[shard]),
                    [&](const int* block, int64_t count) { ids.insert(ids.end(), block, block + count); });
    }
    return ids;
}

void SplitWriter::move_to(SplitWriter& other, const std::vector<Span>& spans, bool whole_examples) {
    std::vector<int64_t> kept_sizes;
    auto span = spans.begin();
    int64_t start = 0;
    for (size_t shard = 0; shard < shards(); start += sizes_[shard++]) {
        const std::string path = path_of(shard);
        const int64_t size = sizes_[shard];
        const auto touches_shard = [&] { return span != spans.end() && span->first < start + size; };
        int64_t kept = size;
        if (touches_shard()) {
            const ShardReader whole(path);
            ShardWriter rest(path, layout_.vocab_size, layout_.separator, layout_.separator_begins_text);
            const auto keep = [&](const int* ids, int64_t count) { rest.write(ids, count); };
            const auto give = [&](const int* ids, int64_t count) { other.write(ids, count, whole_examples); };
            int64_t done = 0;
            for (; touches_shard(); ++span) {
                const int64_t first = std::max<int64_t>(span->first - start, 0);
                copy_tokens(whole, done, first, keep);
                done = std::min(span->end - start, size);
                copy_tokens(whole, first, done, give);
                if (span->end > start + size) break;  // it goes on in the next shard
            }
            copy_tokens(whole, done, size, keep);
            rest.commit();
            kept = rest.size();
        }
        tokens_ -= size - kept;
        if (kept == 0) {
            std::filesystem::remove(path);
            continue;
        }
        if (kept_sizes.size() < shard) std::filesystem::rename(path, path_of(kept_sizes.size()));
        kept_sizes.push_back(kept);
    }
    sizes_ = std::move(kept_sizes);
}

// ---- Choosing the tokens for validation

ShardDealer::ShardDealer(const ShardLayout& layout, Validation validation, int64_t val_tokens)
    : separator_(layout.separator),
      validation_(validation),
      val_tokens_(val_tokens),
      train_(layout, "train"),
      val_(layout, "val") {}

void ShardDealer::add(std::vector<int> ids, const std::vector<FileStart>& files) {
    // Past some thousands of files, only those are noted that are a thousandth of the text so far from the last. That
    // is finer than any stratum, and an archive of a billion files then costs no memory.
    constexpr size_t kAllNoted = 4096;
    for (FileStart file : files) {
        file.offset += total_;
        if (files_.size() < kAllNoted || file.starts_input || file.offset - files_.back().offset > total_ / 1000) {
            files_.push_back(file);
        }
    }
    const auto count = static_cast<int64_t>(ids.size());
    total_ += count;
    if (validation_ != Validation::kFront) return train_.write(ids.data(), count, has_prompts(ids));
    // The validation share depends on the total, so tokens are held until it has reached its most.
    held_.push_back(std::move(ids));
    if (val_tokens_ >= 0 || total_ >= kValShare * kMaxVal) write_held();
}

void ShardDealer::add_validation(const std::vector<int>& ids, const std::vector<FileStart>& files) {
    val_.write(ids.data(), static_cast<int64_t>(ids.size()), has_prompts(ids));
    val_parts_ += static_cast<int64_t>(files.size());
}

void ShardDealer::write_held() {
    if (val_tokens_ < 0) val_tokens_ = usual_val_tokens(total_);
    for (; !held_.empty(); held_.pop_front()) {
        const std::vector<int>& ids = held_.front();
        const auto count = static_cast<int64_t>(ids.size());
        const bool whole_examples = has_prompts(ids);
        int64_t part = std::clamp<int64_t>(val_tokens_ - val_.tokens(), 0, count);
        if (whole_examples && part > 0) part = std::find(ids.begin() + part, ids.end(), separator_) - ids.begin();
        val_.write(ids.data(), part, whole_examples);
        train_.write(ids.data() + part, count - part, whole_examples);
        if (part > 0) val_parts_ = 1;
    }
}

// Each file is a stratum if there are few. Otherwise neighbours are joined until their sample would fill a sequence or
// so, since scraps of a few tokens would be scored without their context, and until there are 256 strata at most,
// since each costs the rewriting of a shard.
std::vector<ShardDealer::Span> ShardDealer::strata() const {
    constexpr int64_t kFew = 32, kMaxStrata = 256, kSequence = 1024;
    const int64_t least_sample =
        std::max({val_tokens_ / kMaxStrata, std::min(kSequence, val_tokens_ / kFew), int64_t{1}});
    const int64_t least_size = total_ / std::max<int64_t>(val_tokens_ / least_sample, 1);
    const bool few_files = static_cast<int64_t>(files_.size()) <= kFew;
    const bool few_inputs =
        std::count_if(files_.begin(), files_.end(), [](const FileStart& file) { return file.starts_input; }) <= kFew;
    std::vector<Span> found = {{0, total_}};
    for (const FileStart& file : files_) {
        const int64_t size = file.offset - found.back().first;
        if (size > 0 && (few_files || (few_inputs && file.starts_input) || size >= least_size)) {
            found.back().end = file.offset;
            found.push_back({file.offset, total_});
        }
    }
    return found;
}

// The middle of a file, since its ends often hold a licence that other files repeat. Each end of the sample moves to
// the edge of a document if one is near, and always to that of an example. `exact` keeps the length of plain text.
ShardDealer::Span ShardDealer::sample_of(Span stratum, int64_t tokens, int64_t longest_pair, bool exact) const {
    constexpr int64_t kFarthest = 1 << 16;
    const int64_t to_example = longest_pair > 0 ? longest_pair + 1 : 0;
    const int64_t reach = std::max(to_example, std::min(tokens / 4, kFarthest));
    int64_t first = stratum.first + (stratum.end - stratum.first - tokens) / 2;
    const std::vector<int> before = train_.read({std::max(stratum.first, first - reach), first + 1});
    if (const auto edge = std::find(before.rbegin(), before.rend(), separator_); edge != before.rend()) {
        first -= edge - before.rbegin();
    }
    const int64_t end = first + tokens, limit = std::min(stratum.end, end + (exact ? to_example : reach));
    const std::vector<int> after = train_.read({end, limit});
    const auto edge = std::find(after.begin(), after.end(), separator_);
    return {first, edge != after.end() || limit == stratum.end ? end + (edge - after.begin()) : end};
}

// Sizes in tokens are known only at the end, so all was written for training, and the samples are now moved out.
void ShardDealer::hold_out_across_files(int64_t longest_pair) {
    val_tokens_ = std::min(val_tokens_ < 0 ? usual_val_tokens(total_) : val_tokens_, total_);
    if (val_tokens_ == 0) return;
    // From the smallest on, so that what a sample takes beyond its share comes out of a larger one.
    std::vector<Span> by_size = strata(), samples;
    std::stable_sort(by_size.begin(), by_size.end(), [](Span a, Span b) { return a.end - a.first < b.end - b.first; });
    int64_t covered = 0, taken = 0;
    for (const Span& stratum : by_size) {
        const int64_t size = stratum.end - stratum.first;
        covered += size;
        const double share = static_cast<double>(covered) / static_cast<double>(total_);
        const int64_t tokens = std::min<int64_t>(std::llround(share * static_cast<double>(val_tokens_)) - taken, size);
        if (tokens <= 0) continue;
        const Span& sample = samples.emplace_back(sample_of(stratum, tokens, longest_pair, covered == total_));
        taken += sample.end - sample.first;
    }
    std::sort(samples.begin(), samples.end(), [](Span a, Span b) { return a.first < b.first; });
    train_.move_to(val_, samples, longest_pair > 0);
    val_parts_ = static_cast<int64_t>(samples.size());
}

void ShardDealer::finish(int64_t longest_pair) {
    if (validation_ == Validation::kFront) write_held();
    train_.close();
    if (validation_ == Validation::kAcrossFiles) hold_out_across_files(longest_pair);
    val_.close();
}

}  // namespace llmc
