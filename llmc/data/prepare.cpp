#include "llmc/data/prepare.h"

#include <algorithm>
#include <cinttypes>
#include <filesystem>
#include <optional>

#include "llmc/base/error.h"
#include "llmc/data/corpus.h"
#include "llmc/data/dialogue_encoder.h"
#include "llmc/data/ordered_jobs.h"
#include "llmc/data/prepared_folder.h"
#include "llmc/data/shard_dealer.h"
#include "llmc/formats/shard.h"
#include "llmc/io/file.h"
#include "llmc/text/splitter.h"
#include "llmc/text/tokenizer_config.h"
#include "llmc/text/train_bpe.h"

namespace llmc {
namespace {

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
        const auto add = [&](std::string_view text, Part) {
            splitter.for_each_word(text, [&](std::string_view word) { counts.add(word); });
        };
        const auto refuse = [] {
            fail(
                "conversations and preferences tune a trained model, and need its tokenizer: name it with "
                "--tokenizer, or with --model in `llmx train`");
        };
        batch.for_each_piece(options.field, add, {[&](const Json& row) { return is_dialogue(row, options); }, refuse});
        return counts;
    };
    process<WordCounts>(corpus, "counting words", bytes_only, job_slots(options.threads), count,
                        [&](const WordCounts& counts) { words.add(counts); });
    return {train_bpe(words, options.vocab_size), source};
}

struct Encoded {
    std::vector<int> ids;
    std::vector<FileStart> files;
    int64_t documents = 0, text_bytes = 0, pairs = 0, longest_pair = 0, conversations = 0, preferences = 0;
    int end_of_turn = -1;
    int read_as_text = -1;  // the first special token that was
};

bool separator_begins_text(const Tokenizer& tokenizer) { return tokenizer.begin_of_text() == tokenizer.end_of_text(); }

// Gives the text whose ids begin at `start`, after its separator, one begin-of-text token. The separator may be that.
void open_text(std::vector<int>& ids, int64_t start, const Tokenizer& tokenizer) {
    const int begin = tokenizer.begin_of_text();
    const bool has_it = ids.begin() + start != ids.end() && ids[start] == begin;
    if (separator_begins_text(tokenizer)) {
        if (has_it) ids.erase(ids.begin() + start);
    } else if (begin >= 0 && !has_it) {
        ids.insert(ids.begin() + start, begin);
    }
}

// Before each document.
void note_file_start(const TextBatch& batch, Encoded& encoded) {
    if (encoded.files.size() == batch.files.size()) return;
    const TextBatch::File& next = batch.files[encoded.files.size()];
    if (static_cast<int64_t>(next.first_document) != encoded.documents) return;
    encoded.files.push_back({static_cast<int64_t>(encoded.ids.size()), next.starts_input});
}

void add_dialogue(const DialogueEncoder::Examples& examples, int separator, Encoded& encoded) {
    for (const std::vector<int>& example : examples.ids) {
        encoded.ids.push_back(separator);
        encoded.ids.insert(encoded.ids.end(), example.begin(), example.end());
        encoded.longest_pair = std::max(encoded.longest_pair, static_cast<int64_t>(example.size()));
    }
    encoded.documents++;
    encoded.text_bytes += examples.text_bytes;
    (examples.is_preference ? encoded.preferences : encoded.conversations)++;
    if (encoded.end_of_turn < 0) encoded.end_of_turn = examples.end_of_turn;
}

// Pairs are encoded as generation will meet them: the two parts apart, and with special tokens recognised.
Encoded encode_batch(const TextBatch& batch, const PrepareOptions& options, const Tokenizer& tokenizer,
                     Encoder& for_text, const DialogueEncoder& for_dialogues) {
    const int separator = tokenizer.end_of_text();
    std::optional<Encoder> for_pairs;
    Encoded encoded;
    std::vector<int>& ids = encoded.ids;
    ids.reserve(batch.bytes() / 3);
    const auto size = [&] { return static_cast<int64_t>(ids.size()); };
    int64_t start = 0;
    const auto add_piece = [&](std::string_view text, Part part) {
        const bool opens = part == Part::kDocument || part == Part::kPrompt;
        const bool is_pair = part == Part::kPrompt || part == Part::kCompletion;
        encoded.text_bytes += static_cast<int64_t>(text.size());
        if (opens) {
            note_file_start(batch, encoded);
            ids.push_back(separator);
            start = size();
            encoded.documents++;
        }
        const int64_t before = size();
        if (is_pair && !for_pairs) for_pairs.emplace(tokenizer, SpecialTokens::kRecognise, batch.bytes());
        (is_pair ? *for_pairs : for_text).encode(text, ids, what_precedes(part));

        if (is_pair || options.special) {
            // An end-of-text token at either end of a document is said by the separator there. A piece that ends with
            // one is its document's last, since text is never cut beside an added token.
            if (part != Part::kPrompt && size() > before && ids.back() == separator) ids.pop_back();
            if (part == Part::kDocument && size() > start && ids[start] == separator) ids.erase(ids.begin() + start);
        } else if (encoded.read_as_text < 0) {
            encoded.read_as_text = tokenizer.first_special_in(text);
        }
        if (opens) open_text(ids, start, tokenizer);
        if (part == Part::kPrompt) std::transform(ids.begin() + start, ids.end(), ids.begin() + start, as_prompt);
        if (part == Part::kCompletion) {
            encoded.pairs++;
            encoded.longest_pair = std::max(encoded.longest_pair, size() - start + separator_begins_text(tokenizer));
        }
    };
    DialogueEncoder::Examples examples;
    const auto read_dialogue = [&](const Json& row) {
        if (!is_dialogue(row, options)) return false;
        examples = for_dialogues.encode(row);
        return true;
    };
    const auto use_dialogue = [&] {
        note_file_start(batch, encoded);
        add_dialogue(examples, separator, encoded);
    };
    batch.for_each_piece(options.field, add_piece, {read_dialogue, use_dialogue});
    return encoded;
}

using Deal = std::function<void(std::vector<int> ids, const std::vector<FileStart>& files)>;

// Gives the corpus's tokens to `deal` in order, and adds to the counts in `result`.
void encode_corpus(Corpus& corpus, const std::vector<std::string>& inputs, const Tokenizer& tokenizer,
                   const PrepareOptions& options, Prepared& result, const Deal& deal) {
    if (inputs.empty()) return;
    std::vector<std::optional<Encoder>> encoders(job_slots(options.threads));
    const SpecialTokens special = options.special ? SpecialTokens::kRecognise : SpecialTokens::kAsText;
    int read_as_text = -1;
    const DialogueEncoder for_dialogues(tokenizer, options);
    const auto encode = [&](const TextBatch& batch, int slot) {
        if (!encoders[slot]) encoders[slot].emplace(tokenizer, special);
        return encode_batch(batch, options, tokenizer, *encoders[slot], for_dialogues);
    };
    const int64_t bytes_before = result.text_bytes;
    process<Encoded>(corpus, "tokenizing", tokenizer, static_cast<int>(encoders.size()), encode, [&](Encoded encoded) {
        result.documents += encoded.documents;
        result.text_bytes += encoded.text_bytes;
        result.pairs += encoded.pairs;
        result.conversations += encoded.conversations;
        result.preferences += encoded.preferences;
        if (result.end_of_turn < 0) result.end_of_turn = encoded.end_of_turn;
        result.longest_pair = std::max(result.longest_pair, encoded.longest_pair);
        if (read_as_text < 0) read_as_text = encoded.read_as_text;
        deal(std::move(encoded.ids), encoded.files);
    });
    tokenizer.note_read_as_text(read_as_text, inputs.size() == 1 ? inputs[0] : "the text");
    result.skipped_rows += corpus.report();
    if (result.text_bytes == bytes_before)
        fail("there is no text in %s", inputs.size() == 1 ? inputs[0].c_str() : "the inputs");
}

std::vector<std::string> shard_paths(const std::string& folder, const char* split, size_t count) {
    std::vector<std::string> paths(count);
    for (size_t i = 0; i < count; i++) paths[i] = join_path(folder, shard_name(split, i));
    return paths;
}

Prepared write_shards(Corpus& corpus, Corpus& val_corpus, const Tokenizer& tokenizer, const PrepareOptions& options,
                      const std::string& folder) {
    using Validation = ShardDealer::Validation;
    Validation validation = corpus.is_one_file() ? Validation::kFront : Validation::kAcrossFiles;
    if (!options.val_inputs.empty()) validation = Validation::kGiven;
    const ShardLayout layout{folder, tokenizer.vocab_size(), tokenizer.end_of_text(), separator_begins_text(tokenizer),
                             options.shard_tokens};
    ShardDealer dealer(layout, validation, options.val_tokens);
    Prepared result;
    encode_corpus(val_corpus, options.val_inputs, tokenizer, options, result,
                  [&](const std::vector<int>& ids, const auto& files) { dealer.add_validation(ids, files); });
    encode_corpus(corpus, options.inputs, tokenizer, options, result,
                  [&](std::vector<int> ids, const auto& files) { dealer.add(std::move(ids), files); });
    if (result.preferences > 0 && result.preferences < result.documents) {
        fail("%" PRId64 " of the %" PRId64 " documents are preference pairs, which are trained alone; keep them apart",
             result.preferences, result.documents);
    }
    dealer.finish(result.longest_pair);
    std::set<InputFormat> formats = corpus.formats();
    formats.insert(val_corpus.formats().begin(), val_corpus.formats().end());
    note_unused_flags(options, formats);

    result.vocab_size = tokenizer.vocab_size();
    result.tokenizer = join_path(options.out, "tokenizer.json");
    result.train_tokens = dealer.train().tokens();
    result.train_shards = shard_paths(options.out, "train", dealer.train().shards());
    result.val_tokens = dealer.val().tokens();
    result.val_shards = shard_paths(options.out, "val", dealer.val().shards());
    result.val_parts = dealer.val_parts();
    if (result.train_tokens > 0 || options.inputs.empty()) return result;
    if (result.longest_pair > 0 && options.val_tokens < 0) {
        fail("validation takes whole examples, and these are too few to leave any to train on");
    }
    fail("--val-tokens %" PRId64 " leaves nothing to train on: the text has %" PRId64 " tokens", options.val_tokens,
         result.val_tokens);
}

Json manifest(const Prepared& result, const Tokenizer& tokenizer) {
    return Json::object()
        .set("format_version", 1)
        .set("vocab_size", result.vocab_size)
        .set("tokenizer_fingerprint", tokenizer.fingerprint_text())
        .set("document_start", tokenizer.begin_of_text() >= 0 ? tokenizer.begin_of_text() : tokenizer.end_of_text())
        .set("documents", result.documents)
        .set("skipped_rows", result.skipped_rows)
        .set("text_bytes", result.text_bytes)
        .set("train_tokens", result.train_tokens)
        .set("train_shards", result.train_shards.size())
        .set("val_tokens", result.val_tokens)
        .set("val_shards", result.val_shards.size())
        .set("val_parts", result.val_parts);
}

bool is_among(const std::string& path, const std::vector<std::string>& others) {
    return std::any_of(others.begin(), others.end(), [&](const std::string& other) {
        std::error_code not_there;
        return path == other || std::filesystem::equivalent(path, other, not_there);
    });
}

void check_inputs(const PrepareOptions& options) {
    if (options.inputs.empty() && (options.val_inputs.empty() || options.tokenizer.empty()))
        fail("no input: name a file of text or rows, an archive or a folder");
    if (is_among(options.out, options.inputs) || is_among(options.out, options.val_inputs))
        fail("--out %s is also an input; give the output a folder of its own", options.out.c_str());
    if (!options.val_inputs.empty() && options.val_tokens >= 0)
        fail("--val-text is all the validation, so --val-tokens has nothing to hold out; give one");
    for (const std::string& input : options.inputs) {
        bool is_inside = is_among(input, options.val_inputs);
        std::error_code not_there;
        for (auto path = std::filesystem::canonical(input, not_there); path.has_relative_path() && !is_inside;) {
            path = path.parent_path();
            is_inside = is_among(path.string(), options.val_inputs);
        }
        if (is_inside) fail("%s is both an input and part of --val-text; keep the two apart", input.c_str());
    }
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

// The model that is trained on these shards must be given the same template, and stop where their replies end.
void record_chat_format(const Prepared& result, const Tokenizer& tokenizer, const PrepareOptions& options,
                        Json& record) {
    if (result.end_of_turn >= 0) record.set(kEndOfTurnKey, result.end_of_turn);
    const auto& templates = tokenizer.config().chat_templates;
    const bool used = result.conversations > 0 || result.end_of_turn >= 0 || !options.chat_template.empty();
    if (used && templates.count(kDefaultTemplate) > 0) record.set(kChatTemplateKey, templates.at(kDefaultTemplate));
}

Tokenizer with_given_template(const Tokenizer& tokenizer, const std::string& path) {
    return path.empty() ? tokenizer : with_chat_template(tokenizer, ChatTemplate(tokenizer, path).source({}));
}

// Whether the tokenizer was read from the tokenizer.json in `folder`.
bool is_kept_in(const std::string& folder, const Tokenizer& tokenizer) {
    std::error_code not_there;
    return std::filesystem::equivalent(tokenizer.source(), join_path(folder, "tokenizer.json"), not_there);
}

}  // namespace

Prepared prepare(const PrepareOptions& options) {
    check(options);
    check_inputs(options);
    std::vector<std::string> not_for_training = options.val_inputs;
    not_for_training.push_back(options.out);
    Corpus corpus(options, options.inputs, not_for_training);
    Corpus val_corpus(options, options.val_inputs, {options.out},
                      options.inputs.empty() ? DocumentSplit::kAuto : corpus.split());
    std::optional<Tokenizer> tokenizer;
    if (!options.tokenizer.empty()) tokenizer = Tokenizer::load(options.tokenizer);
    if (tokenizer && tokenizer->end_of_text() < 0) {
        fail("%s has no end-of-text token to put between documents; name one as \"eos_token\" in tokenizer_config.json",
             tokenizer->source().c_str());
    }
    const bool tokenizer_is_there = tokenizer && is_kept_in(options.out, *tokenizer);
    OutputCheck outputs;
    for (const std::string& input : options.inputs) outputs.add_input(input);
    for (const std::string& input : options.val_inputs) outputs.add_input(input);
    if (!options.chat_template.empty()) outputs.add_input(options.chat_template);
    PreparedFolder folder(options.out, tokenizer_is_there, outputs);
    if (!tokenizer) tokenizer = train_tokenizer(corpus, options);
    tokenizer = with_given_template(*tokenizer, options.chat_template);
    if (!tokenizer_is_there) folder.stage_tokenizer(*tokenizer);
    Prepared result = write_shards(corpus, val_corpus, *tokenizer, options, folder.staging());
    Json record = manifest(result, *tokenizer);
    record_chat_format(result, *tokenizer, options, record);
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
