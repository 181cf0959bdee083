#include "llmc/data/prepare.h"

#include <algorithm>
#include <cinttypes>
#include <deque>
#include <filesystem>
#include <optional>

#include "llmc/base/error.h"
#include "llmc/data/corpus.h"
#include "llmc/data/ordered_jobs.h"
#include "llmc/data/prepared_folder.h"
#include "llmc/formats/shard.h"
#include "llmc/io/file.h"
#include "llmc/text/splitter.h"
#include "llmc/text/train_bpe.h"

namespace llmc {
namespace {

// The validation share is a twentieth, within these bounds; but never more than a tenth. The lower one is llm.c's
// choice for Tiny Shakespeare.
constexpr int64_t kValShare = 20, kUsualLeastVal = 32768, kMaxVal = 1 << 20;
constexpr size_t kMaxShards = 1'000'000;  // six digits, so that names sort in order

int64_t usual_val_tokens(int64_t total) {
    return std::clamp(total / kValShare, std::min(kUsualLeastVal, total / 10), kMaxVal);
}

// Does `work` on every batch in parallel, and gives the results to `consume` in order.
template <class Result, class Work>
void process(Corpus& corpus, const std::string& label, const Tokenizer& tokenizer, int slots, Work work,
             std::function<void(Result)> consume) {
    OrderedJobs<Result> jobs(slots, std::move(consume));
    const Encoder cutter(tokenizer, SpecialTokens::kRecognise, 0);  // so that no cut hides a special token
    try {
        corpus.read(label, cutter, [&](TextBatch batch) {
            const size_t bytes = batch.bytes();
            jobs.submit(bytes, [&work, batch = std::move(batch)](int slot) { return work(batch, slot); });
        });
    } catch (const Error&) {
        jobs.finish();  // an error earlier in the text comes first
        throw;
    }
    jobs.finish();
}

Tokenizer train_tokenizer(Corpus& corpus, const PrepareOptions& options) {
    if (const std::string name = corpus.one_time_input(); !name.empty()) {
        fail("--vocab-size reads the text twice, and %s can be read only once; save it to a file first", name.c_str());
    }
    const std::string source = "the trained tokenizer";
    WordCounts words;
    const Tokenizer bytes_only(train_bpe(words, kMinVocabSize), source);
    const Splitter splitter(bytes_only.vocabulary().split_patterns, source);
    const auto count = [&](const TextBatch& batch, int) {
        WordCounts counts;
        batch.for_each_piece(options.field, [&](std::string_view text, Part) {
            splitter.for_each_word(text, [&](std::string_view word) { counts.add(word); });
        });
        return counts;
    };
    process<WordCounts>(corpus, "counting words", bytes_only, job_slots(options.threads), count,
                        [&](const WordCounts& counts) { words.add(counts); });
    return {train_bpe(words, options.vocab_size), source};
}

// Deals a stream of tokens to the validation shards and then the training shards.
class ShardDealer {
  public:
    ShardDealer(const PrepareOptions& options, std::string folder, int separator, Prepared& result)
        : options_(options),
          folder_(std::move(folder)),
          separator_(separator),
          result_(result),
          val_tokens_(options.val_tokens) {}

    // The validation share depends on the total, so tokens are held until it has reached its most.
    void add(std::vector<int> ids) {
        total_ += static_cast<int64_t>(ids.size());
        held_.push_back(std::move(ids));
        if (val_tokens_ >= 0 || total_ >= kValShare * kMaxVal) write_held();
    }

    void finish() {
        write_held();
        close_shard();
    }

  private:
    void write_held() {
        if (val_tokens_ < 0) val_tokens_ = usual_val_tokens(total_);
        for (; !held_.empty(); held_.pop_front())
            write(held_.front().data(), static_cast<int64_t>(held_.front().size()));
    }

    void write(const int* ids, int64_t count) {
        const bool has_prompts = std::any_of(ids, ids + count, is_prompt);  // and so is whole examples
        while (count > 0) {
            const int64_t val_left = val_tokens_ - result_.val_tokens;
            const bool is_val = val_left > 0;
            if (!shard_) open_shard(is_val ? "val" : "train", is_val ? result_.val_shards : result_.train_shards);
            int64_t part = std::min({count, options_.shard_tokens - shard_->size(), is_val ? val_left : count});
            if (has_prompts) part = std::find(ids + part, ids + count, separator_) - ids;
            shard_->write(ids, part);
            (is_val ? result_.val_tokens : result_.train_tokens) += part;
            if (shard_->size() >= options_.shard_tokens || (is_val && part >= val_left)) close_shard();
            ids += part;
            count -= part;
        }
    }

    void open_shard(const char* split, std::vector<std::string>& paths) {
        if (paths.size() == kMaxShards)
            fail("--shard-tokens %" PRId64 " makes over a million shards", options_.shard_tokens);
        const std::string name = shard_name(split, paths.size());
        shard_.emplace(join_path(folder_, name), result_.vocab_size, separator_);
        paths.push_back(join_path(options_.out, name));
    }

    void close_shard() {
        if (shard_) shard_->commit();
        shard_.reset();
    }

    const PrepareOptions& options_;
    std::string folder_;
    int separator_;
    Prepared& result_;
    int64_t val_tokens_, total_ = 0;
    std::deque<std::vector<int>> held_;
    std::optional<ShardWriter> shard_;
};

struct Encoded {
    std::vector<int> ids;
    int64_t documents = 0, text_bytes = 0, pairs = 0, longest_pair = 0;
    int read_as_text = -1;  // the first special token that was
};

// Gives the text whose ids begin at `start`, after its separator, one begin-of-text token. The separator may be that
// token, but not for a prompt, whose row opens without the separator.
void open_text(std::vector<int>& ids, int64_t start, Part part, const Tokenizer& tokenizer) {
    const int begin = tokenizer.begin_of_text();
    if (begin < 0 || (part == Part::kDocument && begin == tokenizer.end_of_text())) return;
    if (ids.begin() + start == ids.end() || ids[start] != begin) ids.insert(ids.begin() + start, begin);
}

// Pairs are encoded as generation will meet them: the two parts apart, and with special tokens recognised.
Encoded encode_batch(const TextBatch& batch, const PrepareOptions& options, const Tokenizer& tokenizer,
                     Encoder& for_text) {
    const int separator = tokenizer.end_of_text();
    std::optional<Encoder> for_pairs;
    Encoded encoded;
    std::vector<int>& ids = encoded.ids;
    ids.reserve(batch.bytes() / 3);
    const auto size = [&] { return static_cast<int64_t>(ids.size()); };
    int64_t start = 0;
    batch.for_each_piece(options.field, [&](std::string_view text, Part part) {
        const bool opens = part == Part::kDocument || part == Part::kPrompt;
        const bool is_pair = part == Part::kPrompt || part == Part::kCompletion;
        encoded.text_bytes += static_cast<int64_t>(text.size());
        if (opens) {
            ids.push_back(separator);
            start = size();
            encoded.documents++;
        }
        const int64_t before = size();
        if (is_pair && !for_pairs) for_pairs.emplace(tokenizer, SpecialTokens::kRecognise, batch.bytes());
        (is_pair ? *for_pairs : for_text).encode(text, ids);

        if (is_pair || options.special) {
            // An end-of-text token at either end of a document is said by the separator there. A piece that ends with
            // one is its document's last, since text is never cut beside an added token.
            if (part != Part::kPrompt && size() > before && ids.back() == separator) ids.pop_back();
            if (part == Part::kDocument && size() > start && ids[start] == separator) ids.erase(ids.begin() + start);
        } else if (encoded.read_as_text < 0) {
            encoded.read_as_text = tokenizer.first_special_in(text);
        }
        if (opens) open_text(ids, start, part, tokenizer);
        if (part == Part::kPrompt) std::transform(ids.begin() + start, ids.end(), ids.begin() + start, as_prompt);
        if (part == Part::kCompletion) {
            encoded.pairs++;
            encoded.longest_pair = std::max(encoded.longest_pair, size() - start);
        }
    });
    return encoded;
}

Prepared write_shards(Corpus& corpus, const Tokenizer& tokenizer, const PrepareOptions& options,
                      const std::string& folder) {
    std::vector<std::optional<Encoder>> encoders(job_slots(options.threads));
    const SpecialTokens special = options.special ? SpecialTokens::kRecognise : SpecialTokens::kAsText;
    int read_as_text = -1;
    const auto encode = [&](const TextBatch& batch, int slot) {
        if (!encoders[slot]) encoders[slot].emplace(tokenizer, special);
        return encode_batch(batch, options, tokenizer, *encoders[slot]);
    };
    Prepared result;
    result.vocab_size = tokenizer.vocab_size();
    result.tokenizer = join_path(options.out, "tokenizer.json");
    ShardDealer dealer(options, folder, tokenizer.end_of_text(), result);
    process<Encoded>(corpus, "tokenizing", tokenizer, static_cast<int>(encoders.size()), encode, [&](Encoded encoded) {
        result.documents += encoded.documents;
        result.text_bytes += encoded.text_bytes;
        result.pairs += encoded.pairs;
        result.longest_pair = std::max(result.longest_pair, encoded.longest_pair);
        if (read_as_text < 0) read_as_text = encoded.read_as_text;
        dealer.add(std::move(encoded.ids));
    });
    dealer.finish();
    tokenizer.note_read_as_text(read_as_text, options.inputs.size() == 1 ? options.inputs[0] : "the text");
    if (result.text_bytes == 0)
        fail("there is no text in %s", options.inputs.size() == 1 ? options.inputs[0].c_str() : "the inputs");
    if (result.train_tokens == 0 && result.pairs > 0 && options.val_tokens < 0) {
        fail("validation takes whole examples, and these are too few to leave any to train on");
    }
    if (result.train_tokens == 0) {
        fail("--val-tokens %" PRId64 " leaves nothing to train on: the text has %" PRId64 " tokens", options.val_tokens,
             result.val_tokens);
    }
    return result;
}

Json manifest(const Prepared& result, const Tokenizer& tokenizer) {
    return Json::object()
        .set("format_version", 1)
        .set("vocab_size", result.vocab_size)
        .set("tokenizer_fingerprint", tokenizer.fingerprint_text())
        .set("document_start", tokenizer.begin_of_text() >= 0 ? tokenizer.begin_of_text() : tokenizer.end_of_text())
        .set("documents", result.documents)
        .set("text_bytes", result.text_bytes)
        .set("train_tokens", result.train_tokens)
        .set("train_shards", result.train_shards.size())
        .set("val_tokens", result.val_tokens)
        .set("val_shards", result.val_shards.size());
}

void check(const PrepareOptions& options) {
    if (options.out.empty()) fail("--out is missing: name a folder for the shards");
    if (options.tokenizer.empty() == (options.vocab_size == 0)) {
        fail("give either --tokenizer PATH to use a tokenizer, or --vocab-size N to train one");
    }
    if (options.tokenizer.empty() && (options.vocab_size < kMinVocabSize || options.vocab_size > kMaxTokens)) {
        fail("--vocab-size %d: expected %d to %d", options.vocab_size, kMinVocabSize, kMaxTokens);
    }
    if (options.shard_tokens < 1 || options.shard_tokens > kMaxShardTokens) {
        fail("--shard-tokens %" PRId64 ": expected 1 to %" PRId64, options.shard_tokens, kMaxShardTokens);
    }
}

// Whether the tokenizer was read from the tokenizer.json in `folder`.
bool is_kept_in(const std::string& folder, const Tokenizer& tokenizer) {
    std::error_code not_there;
    return std::filesystem::equivalent(tokenizer.source(), join_path(folder, "tokenizer.json"), not_there);
}

}  // namespace

Prepared prepare(const PrepareOptions& options) {
    check(options);
    Corpus corpus(options);
    std::optional<Tokenizer> tokenizer;
    if (!options.tokenizer.empty()) tokenizer = Tokenizer::load(options.tokenizer);
    if (tokenizer && tokenizer->end_of_text() < 0) {
        fail("%s has no end-of-text token to put between documents; name one as \"eos_token\" in tokenizer_config.json",
             tokenizer->source().c_str());
    }
    const bool tokenizer_is_there = tokenizer && is_kept_in(options.out, *tokenizer);
    OutputCheck outputs;
    for (const std::string& input : options.inputs) outputs.add_input(input);
    PreparedFolder folder(options.out, tokenizer_is_there, outputs);
    if (!tokenizer) tokenizer = train_tokenizer(corpus, options);
    if (!tokenizer_is_there) folder.stage_tokenizer(*tokenizer);
    Prepared result = write_shards(corpus, *tokenizer, options, folder.staging());
    Json record = manifest(result, *tokenizer);
    if (folder.keeps_users_tokenizer()) record.set(kUsersTokenizerKey, true);
    record.save(join_path(folder.staging(), kPreparedManifest));
    folder.commit();
    if (result.vocab_size < options.vocab_size) {
        std::fprintf(stderr, "note: the text has enough different words for only %d tokens, not %d\n",
                     result.vocab_size, options.vocab_size);
    }
    return result;
}

}  // namespace llmc
