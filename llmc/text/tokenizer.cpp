#include "llmc/text/tokenizer.h"

#include <algorithm>
#include <cinttypes>
#include <set>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/encoder.h"
#include "llmc/text/tokenizer_files.h"
#include "llmc/text/tokenizer_tables.h"

namespace llmc {
namespace {

// In order of preference.
struct FolderForm {
    const char* file;
    const char* merges;  // nullptr if `file` is all of it
};
constexpr FolderForm kFolderForms[] = {{"tokenizer.json", nullptr},
                                       {"encoder.json", "vocab.bpe"},
                                       {"vocab.json", "merges.txt"},
                                       {"tokenizer.bin", nullptr},
                                       {"gpt2_tokenizer.bin", nullptr}};

const FolderForm* form_in(const std::string& folder) {
    for (const FolderForm& form : kFolderForms) {
        if (path_exists(join_path(folder, form.file)) && (!form.merges || path_exists(join_path(folder, form.merges))))
            return &form;
    }
    return nullptr;
}

Tokenizer load_folder(const std::string& folder) {
    const FolderForm* form = form_in(folder);
    if (!form && path_exists(join_path(folder, "tokenizer.model"))) {
        fail(
            "%s has only SentencePiece's own tokenizer.model, which is not read. Load the tokenizer in transformers, "
            "and "
            "its save_pretrained writes the tokenizer.json that is needed",
            folder.c_str());
    }
    if (!form) {
        fail(
            "%s has no tokenizer: looked for tokenizer.json, encoder.json + vocab.bpe, vocab.json + merges.txt, "
            "tokenizer.bin and gpt2_tokenizer.bin",
            folder.c_str());
    }
    const std::string path = join_path(folder, form->file);
    if (is_directory(path)) fail("%s is a folder, not a file", path.c_str());
    if (!form->merges) return Tokenizer::load(path);
    ConfigFiles files = read_config_files(folder + (ends_with(folder, "/") ? "" : "/"));
    Vocabulary vocabulary = read_vocab_and_merges(path, join_path(folder, form->merges), files);
    return {std::move(vocabulary), files.config, path};
}

// What the names of the files beside it start with; empty for a name that has no such files.
std::string prefix_of(const std::string& path) {
    if (ends_with("/" + path, "/tokenizer.json")) return parent_directory(path) + "/";
    const bool of_one_model = ends_with(path, "_tokenizer.json") || ends_with(path, "_tokenizer.bin");
    return of_one_model ? path.substr(0, path.rfind('_') + 1) : "";
}

// Runs and shards keep the fingerprints that this gives, so it must never change.
struct Fnv1a {
    uint64_t value = 0xCBF29CE484222325;

    void add(uint64_t number) { value = (value ^ number) * 0x100000001B3; }
    void add(const std::string& bytes) {
        add(bytes.size());
        for (const unsigned char byte : bytes) add(byte);
    }
};

Vocabulary checked(Vocabulary vocabulary, const std::string& source) {
    const std::vector<std::string>& tokens = vocabulary.tokens;
    if (tokens.empty() || tokens.size() > kMaxTokens) {
        fail("%s has %zu tokens; expected 1 to %d", source.c_str(), tokens.size(), kMaxTokens);
    }
    for (const std::string& token : tokens) {
        if (token.size() <= kMaxTokenBytes) continue;
        fail("%s: the token %s is over the limit of %zu bytes", source.c_str(), quote(token).c_str(), kMaxTokenBytes);
    }
    const auto check_id = [&](int id, const char* role) {
        if (id >= 0 && id < static_cast<int>(tokens.size()) && !tokens[id].empty()) return;
        fail("%s: %s is id %d, which is not among its %zu tokens", source.c_str(), role, id, tokens.size());
    };
    for (const Merge& merge : vocabulary.merges) {
        for (const int id : {merge.left, merge.right}) check_id(id, "part of a merge");
    }
    for (const AddedToken& added : vocabulary.added) check_id(added.id, "an added token");
    if (vocabulary.end_of_text != -1) check_id(vocabulary.end_of_text, "end-of-text");
    if (vocabulary.begin_of_text != -1) check_id(vocabulary.begin_of_text, "begin-of-text");
    return vocabulary;
}

}  // namespace

std::vector<int> opened_with(int token, std::vector<int> ids) {
    if (token >= 0 && (ids.empty() || ids[0] != token)) ids.insert(ids.begin(), token);
    return ids;
}

Tokenizer::Tables::Tables(Vocabulary checked, TokenizerConfig settings, std::string name)
    : vocabulary(std::move(checked)),
      config(std::move(settings)),
      source(std::move(name)),
      added_before_nfc(vocabulary, false),
      added_after_nfc(vocabulary, true),
      bpe(vocabulary.tokens, vocabulary.merges.size()),
      special(vocabulary.tokens.size()),
      ids(vocabulary.tokens.size()) {
    const std::vector<std::string>& tokens = vocabulary.tokens;
    for (const AddedToken& added : vocabulary.added) special[added.id] = added.special;
    if (vocabulary.sentencepiece) {
        sentencepiece.emplace(vocabulary, source);
    } else {
        splitter.emplace(vocabulary.split_patterns, source, vocabulary.patterns_dropping_gaps);
    }

    // No merge makes these, though one may make another token with the same bytes.
    std::vector<bool> is_never_made(tokens.size());
    for (const AddedToken& added : vocabulary.added) {
        is_never_made[added.id] = sentencepiece && tokens[added.id].find(' ') != std::string::npos;
    }
    for (int id = 0; id < static_cast<int>(tokens.size()); id++) {
        if (!is_never_made[id] && !vocabulary.is_byte_fallback(id)) ids.add(tokens[id], id);
    }
    for (const Merge& merge : vocabulary.merges) {
        const std::string bytes = tokens[merge.left] + tokens[merge.right];
        const int joined = ids.find(bytes);
        if (joined < 0) fail("%s: a merge makes %s, which is not a token", source.c_str(), quote(bytes).c_str());
        bpe.add(merge, joined);
    }
}

Tokenizer::Tokenizer(Vocabulary vocabulary, std::string source)
    : Tokenizer(std::move(vocabulary), {}, std::move(source)) {}

Tokenizer::Tokenizer(Vocabulary vocabulary, const TokenizerConfig& config, std::string source) {
    Vocabulary sound = checked(std::move(vocabulary), source);
    tables_ = std::make_shared<const Tables>(std::move(sound), config, std::move(source));
}

Tokenizer Tokenizer::load(const std::string& path) {
    if (is_directory(path)) return load_folder(path);
    const bool is_json = ends_with(path, ".json") || describe_contents(InputFile(path)) == "JSON";
    const std::string prefix = prefix_of(path);
    if (!is_json && (prefix.empty() || !path_exists(prefix + kTokenizerConfigFile)))
        return {read_tokenizer_bin(path), path};
    const Json root = is_json ? Json::load(path) : tokenizer_json(read_tokenizer_bin(path), path);
    ConfigFiles files = prefix.empty() ? ConfigFiles() : read_config_files(prefix, is_sentencepiece(root));
    Vocabulary vocabulary = read_tokenizer_json(root, path, files);
    return {std::move(vocabulary), files.config, path};
}

bool Tokenizer::folder_has_one(const std::string& folder) { return form_in(folder) != nullptr; }

std::string Tokenizer::file_of(const std::string& path) {
    const FolderForm* form = is_directory(path) ? form_in(path) : nullptr;
    return form != nullptr ? join_path(path, form->file) : path;
}

const Vocabulary& Tokenizer::vocabulary() const { return tables_->vocabulary; }
const std::string& Tokenizer::source() const { return tables_->source; }
bool Tokenizer::is_special(int id) const { return id >= 0 && id < vocab_size() && tables_->special[id]; }

std::vector<int> Tokenizer::encode(std::string_view text, SpecialTokens special) const {
    return encode(text, special, Follows::kNothing);
}

std::vector<int> Tokenizer::encode(std::string_view text, SpecialTokens special, Follows follows) const {
    std::vector<int> ids;
    Encoder(*this, special, text.size()).encode(text, ids, follows);
    return ids;
}

std::vector<int> Tokenizer::encode_prompt(std::string_view text) const {
    return opened_with(begin_of_text(), encode(text, SpecialTokens::kRecognise));
}

int Tokenizer::first_special_in(std::string_view text) const {
    for (const AddedTokenFinder* finder : {&tables_->added_before_nfc, &tables_->added_after_nfc}) {
        for (std::string_view rest = text; const auto match = finder->find(rest, SpecialTokens::kRecognise);) {
            if (is_special(match->id)) return match->id;
            rest.remove_prefix(match->end);
        }
    }
    return -1;
}

void Tokenizer::note_read_as_text(int id, const std::string& input) const {
    if (id < 0) return;
    notice("%s holds the special token %s, which was read as plain text; --special reads it as that token",
           input.c_str(), quote(token_bytes(id)).c_str());
}

int Tokenizer::needed_vocab_size() const {
    std::set<int> spare;
    for (const AddedToken& added : vocabulary().added) spare.insert(added.id);
    for (const int id : {end_of_text(), begin_of_text()}) spare.erase(id);
    int size = vocab_size();
    while (spare.count(size - 1) > 0) size--;
    return size;
}

const TokenizerConfig& Tokenizer::config() const { return tables_->config; }

bool Tokenizer::needs_config() const {
    return end_of_text() != usual_end_of_text(vocabulary()) ||
           tokenizer_config_json(vocabulary(), config()).dump() != tokenizer_config_json(vocabulary(), {}).dump();
}

Tokenizer Tokenizer::completed_by(const Tokenizer& other) const {
    if (!other.needs_config()) return *this;
    Vocabulary whole = vocabulary();
    TokenizerConfig merged = needs_config() ? config() : other.config();
    if (merged.chat_templates.empty()) merged.chat_templates = other.config().chat_templates;
    merged.named_tokens.insert(other.config().named_tokens.begin(), other.config().named_tokens.end());
    if (!needs_config() || config().id_of("eos_token") < 0) whole.end_of_text = other.end_of_text();
    for (const AddedToken& added : other.vocabulary().added) {
        const auto same = [&](const AddedToken& own) { return own.id == added.id; };
        if (std::none_of(whole.added.begin(), whole.added.end(), same)) whole.added.push_back(added);
    }
    return {std::move(whole), merged, source()};
}

Tokenizer Tokenizer::with_same_ids_in_transformers() const {
    if (!config().class_changes_ids) return *this;
    TokenizerConfig generic = config();
    generic.tokenizer_class.clear();
    generic.class_changes_ids = false;
    return {vocabulary(), generic, source()};
}

const std::string& Tokenizer::token_bytes(int id) const {
    if (id < 0 || id >= vocab_size())
        fail("id %d is not among the %d tokens of %s", id, vocab_size(), source().c_str());
    return vocabulary().tokens[id];
}

std::string Tokenizer::decode(const std::vector<int>& ids) const {
    std::string text;
    for (const int id : ids) text += token_bytes(id);
    return std::string(without_prefix_space(text));
}

std::string_view Tokenizer::without_prefix_space(std::string_view start) const {
    const std::optional<SentencePiece>& rules = vocabulary().sentencepiece;
    return rules && rules->prefix != SentencePiece::Prefix::kNever && starts_with(start, " ") ? start.substr(1) : start;
}

uint64_t Tokenizer::fingerprint() const {
    Fnv1a hash;
    for (const std::string& token : vocabulary().tokens) hash.add(token);
    return hash.value;
}

std::string Tokenizer::fingerprint_text() const { return format("%016" PRIx64, fingerprint()); }

std::string Tokenizer::encoding_fingerprint() const {
    const Vocabulary& rules = vocabulary();
    Fnv1a hash{fingerprint()};
    for (const Merge& merge : rules.merges) hash.add(uint64_t{static_cast<uint32_t>(merge.left)} << 32 | merge.right);
    for (const std::string& pattern : rules.split_patterns) hash.add(pattern);
    for (const int setting : {int{rules.nfc}, int{rules.ignore_merges}, rules.begin_of_text + 1}) hash.add(setting);
    for (const std::string& pattern : rules.patterns_dropping_gaps) hash.add(pattern);
    if (const std::optional<SentencePiece>& spaces = rules.sentencepiece) {
        for (const int setting : {static_cast<int>(spaces->prefix), int{spaces->by_normalizer}, int{spaces->split}})
            hash.add(setting);
    }
    return format("%016" PRIx64, hash.value);
}

void Tokenizer::save_json(const std::string& path) const { tokenizer_json(vocabulary(), source()).save(path); }

void Tokenizer::save(const std::string& folder) const {
    make_directories(folder);
    save_json(join_path(folder, "tokenizer.json"));
    write_file(join_path(folder, kTokenizerConfigFile), config_text());
}

std::string Tokenizer::config_text() const { return tokenizer_config_json(vocabulary(), config()).dump(2) + "\n"; }

bool Tokenizer::fits_bin() const { return what_bin_cannot_hold(vocabulary()) == nullptr; }

void Tokenizer::save_bin(const std::string& path) const {
    if (const char* what = what_bin_cannot_hold(vocabulary())) {
        fail("%s has %s, which llm.c's tokenizer file cannot hold; use tokenizer.json", source().c_str(), what);
    }
    write_tokenizer_bin(path, vocabulary());
}

}  // namespace llmc
