// Reads Hugging Face's vocabulary files. A setting that would change the ids is either followed or refused by name.
#include <algorithm>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/io/file.h"
#include "llmc/io/text_input.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/splitter.h"
#include "llmc/text/token_index.h"
#include "llmc/text/tokenizer_files.h"

namespace llmc {
namespace {

constexpr size_t kMaxMergesBytes = size_t{64} << 20;
// So that a short file cannot claim a vast table. Converted tiktoken vocabularies skip a few dozen ids.
constexpr size_t kMaxUnusedIds = 1 << 16;
constexpr std::string_view kEndOfTextNames[] = {kEndOfText, "<|end_of_text|>", "</s>", "<eos>", "[EOS]"};

int id_in(const Json& value) { return static_cast<int>(value.integer(0, kMaxTokens - 1)); }

void read_split(const Json& split, Vocabulary& vocabulary) {
    // transformers writes tiktoken's patterns in either form. Those of our scanners leave no gaps, so the two agree.
    const std::string& pattern = split.at("pattern").at("Regex").string();
    const bool keeps_matches = split.at("behavior").string() == "Removed" && split.boolean_or("invert", false);
    if (!keeps_matches || pattern == kDigitPattern || pattern == kNumberPattern) {
        require_word(split.at("behavior"), "Isolated");
        require_off(split, "invert");
    }
    vocabulary.split_patterns.push_back(pattern);
    if (keeps_matches && !has_scanner(pattern)) vocabulary.patterns_dropping_gaps.push_back(pattern);
}

void read_pre_tokenizer(const Json& root, Vocabulary& vocabulary) {
    const std::vector<const Json*> steps = steps_of(root.find("pre_tokenizer"), "pretokenizers");
    std::vector<std::string>& patterns = vocabulary.split_patterns = {};
    for (const Json* step : steps) {
        const Json& type = step->at("type");
        if (type.string() == "Split") {
            read_split(*step, vocabulary);
        } else if (type.string() == "Digits") {
            patterns.emplace_back(step->boolean_or("individual_digits", false) ? kDigitPattern : kNumberPattern);
        } else if (type.string() == "ByteLevel" && step == steps.back()) {
            require_off(*step, "add_prefix_space");
            if (step->boolean_or("use_regex", true)) patterns.emplace_back(kGpt2Pattern);
            return;
        } else {
            type.refuse("only Split, Digits and a final ByteLevel are implemented");
        }
    }
    fail("%s has neither a ByteLevel pre_tokenizer nor byte_fallback; no other BPE is implemented",
         root.where().c_str());
}

void read_byte_level_steps(const Json& root, Vocabulary& vocabulary) {
    require_off(root.at("model"), "byte_fallback");
    read_pre_tokenizer(root, vocabulary);
    vocabulary.ignore_merges = root.at("model").boolean_or("ignore_merges", false);
    for (const Json* step : steps_of(root.find("decoder"), "decoders")) require_word(step->at("type"), "ByteLevel");
    for (const Json* step : steps_of(root.find("normalizer"), "normalizers")) {
        require_word(step->at("type"), "NFC");
        vocabulary.nfc = true;
    }
}

int begin_of_text(const Json& root) {
    int begin = -1;
    for (const Json* step : steps_of(root.find("post_processor"), "processors")) {
        const Json& type = step->at("type");
        if (type.string() == "ByteLevel") continue;  // it only trims offsets
        if (type.string() != "TemplateProcessing") type.refuse("only ByteLevel and TemplateProcessing are implemented");
        const Json& single = step->at("single");
        const std::vector<Json>& parts = single.elements();
        if (parts.size() == 1 && parts[0].find("Sequence")) continue;
        const char* limit = "only one token, before the text, is implemented";
        if (parts.size() != 2 || !parts[1].find("Sequence") || begin >= 0) single.refuse(limit);
        const Json& ids = step->at("special_tokens").at(parts[0].at("SpecialToken").at("id").string()).at("ids");
        if (ids.elements().size() != 1) ids.refuse(limit);
        begin = id_in(ids.elements()[0]);
    }
    return begin;
}

// Gathers tokens by their spellings. Keeps views of the JSON that it is given.
class TokenGatherer {
  public:
    // `lists` hold all that will be added: `vocab` may have those too, spelled as they are.
    TokenGatherer(Vocabulary& vocabulary, const Json& vocab,
                  std::initializer_list<const std::vector<ListedToken>*> lists)
        : vocabulary_(vocabulary), most_tokens_(vocab.members().size()) {
        for (const std::vector<ListedToken>* list : lists) {
            for (const ListedToken& listed : *list) listed_.insert(listed.content.string());
        }
        most_tokens_ += listed_.size();
        ids_ = TokenIndex(most_tokens_);
        vocabulary.drops_unknown_bytes = true;
        vocabulary.tokens.reserve(most_tokens_);
        for (const Json& entry : vocab.members()) add_to_vocab(entry);
        vocab_count_ = static_cast<int>(vocab.members().size());
    }

    // Whatever ids the files give, tokenizers numbers the new tokens of a batch in order, after all that it has.
    void begin_batch() {
        next_id_ = vocab_count_;
        for (const AddedToken& added : vocabulary_.added) next_id_ = std::max(next_id_, added.id + 1);
    }

    // Returns its id. One that was added before takes the new flags.
    int add(const ListedToken& listed) {
        const std::string& content = listed.content.string();
        AddedToken token = listed.token;
        token.id = id_of(content);
        if (token.id < 0) {
            token.id = next_id_++;
            place(token.id, content, listed.content);
            ids_.add(content, token.id);
            if (listed.token.id != token.id) {
                notice_once(format("%s is %s, which the vocabulary lacks; as in transformers, it gets the id %d",
                                   listed.content.where().c_str(), quote(content).c_str(), token.id));
            }
        }
        const auto [at, is_new] = added_by_id_.emplace(token.id, vocabulary_.added.size());
        if (is_new) vocabulary_.added.emplace_back();
        vocabulary_.added[at->second] = token;
        return token.id;
    }

    AddedToken* added(int id) {
        const auto found = added_by_id_.find(id);
        return found == added_by_id_.end() ? nullptr : &vocabulary_.added[found->second];
    }

    // False unless both are tokens.
    bool add_merge(std::string_view left, std::string_view right) {
        const Merge merge{id_of(left), id_of(right)};
        vocabulary_.merges.push_back(merge);
        return merge.left >= 0 && merge.right >= 0;
    }

    bool add_merge(std::string_view pair) {
        const size_t space = pair.find(' ');
        return space != std::string::npos && add_merge(pair.substr(0, space), pair.substr(space + 1));
    }

    int id_of(std::string_view spelling) const { return ids_.find(spelling); }

  private:
    void add_to_vocab(const Json& entry) {
        const int id = id_in(entry);
        ids_.add(entry.key(), id);
        if (vocabulary_.sentencepiece) return add_piece(entry, id);
        const std::optional<std::string> bytes = from_printable(entry.key());
        if (listed_.count(entry.key()) == 0) {
            if (!bytes) entry.refuse("that spelling is not byte-level, as the pre_tokenizer needs");
            return place(id, *bytes, entry);
        }
        if (bytes && bytes->size() == 1 && *bytes != entry.key()) {
            entry.refuse("it is both one of the added_tokens and the spelling of a byte, which is not implemented");
        }
        place(id, entry.key(), entry);
    }

    void add_piece(const Json& entry, int id) {
        const std::string& spelling = entry.key();
        if (listed_.count(spelling) > 0) return place(id, spelling, entry);
        if (spelling.find(' ') != std::string::npos) entry.refuse("with byte_fallback, a space must be spelled U+2581");
        const int byte = fallback_byte(spelling);
        if (byte >= 0) vocabulary_.sentencepiece->byte_ids[byte] = id;
        place(id, byte >= 0 ? std::string(1, static_cast<char>(byte)) : replace_all(spelling, kSpaceMark, " "), entry);
    }

    void place(int id, const std::string& bytes, const Json& origin) {
        std::vector<std::string>& tokens = vocabulary_.tokens;
        if (bytes.empty()) origin.refuse("a token cannot be empty");
        if (static_cast<size_t>(id) >= most_tokens_ + kMaxUnusedIds) {
            origin.refuse(format("id %d is far beyond the %zu tokens that are listed", id, most_tokens_));
        }
        if (id >= static_cast<int>(tokens.size())) tokens.resize(id + 1);
        if (!tokens[id].empty()) origin.refuse(format("id %d already belongs to %s", id, quote(tokens[id]).c_str()));
        tokens[id] = bytes;
    }

    Vocabulary& vocabulary_;
    size_t most_tokens_;
    TokenIndex ids_;
    std::unordered_set<std::string_view> listed_;
    std::unordered_map<int, size_t> added_by_id_;
    int vocab_count_ = 0, next_id_ = 0;
};

void sort_by_id(std::vector<ListedToken>& tokens) {
    std::stable_sort(tokens.begin(), tokens.end(),
                     [](const auto& a, const auto& b) { return a.token.id < b.token.id; });
}

// Leaves in files.numbered what transformers adds to the tokens of tokenizer.json, or, for a class, puts in their
// place.
void reconcile(std::vector<ListedToken>& in_file, ConfigFiles& files) {
    std::vector<ListedToken>& numbered = files.numbered;
    if (!files.numbered_is_whole) {
        std::unordered_set<int> ids;
        for (const ListedToken& listed : in_file) ids.insert(listed.token.id);
        numbered.erase(std::remove_if(numbered.begin(), numbered.end(),
                                      [&](const ListedToken& listed) { return ids.count(listed.token.id) > 0; }),
                       numbered.end());
    }
    if (!files.config.tokenizer_class.empty()) {
        std::unordered_set<std::string> contents;
        for (const ListedToken& listed : numbered) contents.insert(listed.content.string());
        for (const ListedToken& listed : std::exchange(in_file, {})) {
            if (contents.count(listed.content.string()) > 0) continue;
            // The class would lose it. The model was trained with it, and tokenizers keeps it, so we do.
            files.config.class_changes_ids |= files.numbered_is_whole;
            numbered.push_back(listed);
        }
    }
    sort_by_id(numbered);
}

// The generic class takes the token that tokenizer.json pads with, unless another file has a word on it.
void name_pad_token(const Json& spelling, ConfigFiles& files) {
    if (!files.config.tokenizer_class.empty() || files.has_pad_key) return;
    const auto comes_before = [](const ListedToken& listed) {
        return std::count(std::begin(kTokenRoles), std::begin(kTokenRoles) + kPadRole, listed.role) > 0;
    };
    const auto place = std::find_if_not(files.named.begin(), files.named.end(), comes_before);
    files.named.insert(place, listed_token(spelling, -1, true))->role = kTokenRoles[kPadRole];
}

// Adds the tokens of the files beside the vocabulary, and gives files.config its ids.
void add_config_tokens(TokenGatherer& gatherer, Vocabulary& vocabulary, ConfigFiles& files) {
    TokenizerConfig& config = files.config;
    gatherer.begin_batch();
    for (const ListedToken& listed : files.numbered) gatherer.add(listed);
    // A token that only roles add takes the flags of the last one that describes it in a new way.
    const size_t listed_count = vocabulary.added.size();
    std::set<std::tuple<std::string, bool, bool, bool, bool>> descriptions;
    for (const ListedToken& listed : files.named) {
        int id = gatherer.id_of(listed.content.string());
        if (id < 0 && listed.implied) {
            config.class_changes_ids = true;  // it would add a token that no file asks for, and the model lacks
            continue;
        }
        const AddedToken *held = gatherer.added(id), &flags = listed.token;
        const bool is_listed = held != nullptr && held < vocabulary.added.data() + listed_count;
        const auto description =
            std::tuple(listed.content.string(), listed.is_bare, flags.normalized, flags.lstrip, flags.rstrip);
        if (!is_listed && descriptions.insert(description).second) id = gatherer.add(listed);
        if (!listed.role.empty() && !config.tokenizer_class.empty()) gatherer.added(id)->special = true;
        if (config.tokenizer_class == kQwen2Class) *gatherer.added(id) = {id};  // it adds each again, without flags
        if (listed.role.empty()) {
            config.extra_special_tokens.push_back(id);
        } else {
            config.named_tokens[listed.role] = id;
        }
    }

    int& end = vocabulary.end_of_text = config.id_of("eos_token");
    if (end < 0) end = usual_end_of_text(vocabulary);
    if (end < 0 && gatherer.added(files.model_end_of_text))
        end = config.named_tokens["eos_token"] = files.model_end_of_text;
    // With no file to say what is special, as with OpenAI's own two, end-of-text is.
    if (end >= 0 && config.empty() && gatherer.added(end) == nullptr) vocabulary.added.push_back({end});
}

void split_as_class(const std::string& tokenizer_class, Vocabulary& vocabulary) {
    vocabulary.nfc = tokenizer_class == kQwen2Class;
    vocabulary.split_patterns = {std::string(vocabulary.nfc ? kQwen2Pattern : kGpt2Pattern)};
}

// The vocabulary now says all that the class did, so a copy goes without it. That means the same to transformers 4 and
// 5, beside any type of model.
void absorb_llama_class(TokenizerConfig& config, const std::string& path) {
    if (config.class_changes_ids) {
        fail(
            "%s: transformers' class %s would not have this file's added tokens. Make %s list the same ones and name "
            "bos_token, eos_token and unk_token, or set its tokenizer_class to %s",
            path.c_str(), kLlamaClass, kTokenizerConfigFile, kGenericClass);
    }
    if (config.other.find("padding_side") == nullptr) config.other.set("padding_side", "left");  // the class's default
    config.tokenizer_class.clear();
}

// Where the two libraries disagree we follow tokenizers, as llama.cpp and the model's training did, and say so.
void compare_with_class(const Vocabulary& vocabulary, TokenizerConfig& config, const std::string& path) {
    const std::string& name = config.tokenizer_class;
    if (name.empty()) return;
    Vocabulary of_class;
    split_as_class(name, of_class);
    config.class_changes_ids |= (name != kGpt2Class && name != kQwen2Class) || vocabulary.ignore_merges ||
                                vocabulary.nfc != of_class.nfc || vocabulary.split_patterns != of_class.split_patterns;
    if (!config.class_changes_ids) return;
    notice_once(format("following %s; for some text, transformers' class %s may give other ids than that file",
                       path.c_str(), quote(name).c_str()));
}

}  // namespace

void require_off(const Json& parent, const char* key) {
    const Json* value = parent.find(key);
    if (!value || (value->is_boolean() && !value->boolean()) || (value->is_number() && value->number() == 0)) return;
    if (!value->is_string() || !value->string().empty()) value->refuse("that is not implemented");
}

void require_word(const Json& value, const std::string& word) {
    if (value.string() != word) value.refuse("only " + word + " is implemented");
}

std::vector<const Json*> steps_of(const Json* step, const char* list_key) {
    if (!step) return {};
    if (step->at("type").string() != "Sequence") return {step};
    std::vector<const Json*> steps;
    for (const Json& inner : step->at(list_key).elements()) {
        for (const Json* found : steps_of(&inner, list_key)) steps.push_back(found);
    }
    return steps;
}

int usual_end_of_text(const Vocabulary& vocabulary) {
    const std::vector<std::string>& tokens = vocabulary.tokens;
    for (const std::string_view name : kEndOfTextNames) {
        const auto found = std::find(tokens.begin(), tokens.end(), name);
        if (found != tokens.end()) return static_cast<int>(found - tokens.begin());
    }
    return -1;
}

Vocabulary read_tokenizer_json(const Json& root, const std::string& path, ConfigFiles& files) {
    if (!root.find("model") || !root.at("model").is_object()) {
        fail("%s is not a tokenizer.json: it has no \"model\". For a vocabulary with a merges file, give their folder",
             path.c_str());
    }
    const Json& model = root.at("model");
    if (const Json* type = model.find("type")) require_word(*type, "BPE");
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) require_off(model, key);

    Vocabulary vocabulary;
    if (is_sentencepiece(root)) {
        vocabulary.sentencepiece = read_sentencepiece(root, files);
        vocabulary.sentencepiece->byte_ids.fill(-1);
        vocabulary.split_patterns.clear();
    } else {
        read_byte_level_steps(root, vocabulary);
    }
    vocabulary.begin_of_text = begin_of_text(root);  // beside this file, add_bos_token and add_eos_token do not count

    std::vector<ListedToken> in_file;
    if (const Json* added = root.find("added_tokens")) {
        for (const Json& entry : added->elements())
            in_file.push_back(listed_token(entry, id_in(entry.at("id")), false));
    }
    reconcile(in_file, files);
    if (const Json* padding = root.find("padding")) name_pad_token(padding->at("pad_token"), files);
    TokenGatherer gatherer(vocabulary, model.at("vocab"), {&in_file, &files.numbered, &files.named});
    gatherer.begin_batch();
    for (const ListedToken& listed : in_file) gatherer.add(listed);
    add_config_tokens(gatherer, vocabulary, files);
    for (const Json& merge : model.at("merges").elements()) {
        const bool known = merge.is_string()
                               ? gatherer.add_merge(merge.string())
                               : merge.elements().size() == 2 &&
                                     gatherer.add_merge(merge.elements()[0].string(), merge.elements()[1].string());
        if (!known) merge.refuse("expected two tokens of the vocabulary");
    }
    // An unknown-token id is never produced here: a byte with no token is refused when it is met.
    vocabulary.drops_unknown_bytes = !model.find("unk_token");
    if (files.config.tokenizer_class == kLlamaClass) absorb_llama_class(files.config, path);
    compare_with_class(vocabulary, files.config, path);
    return vocabulary;
}

Vocabulary read_vocab_and_merges(const std::string& vocab_path, const std::string& merges_path, ConfigFiles& files) {
    // These two files do not say how to split text. The class does.
    const std::string& kind = files.config.tokenizer_class;
    const Json* stated = files.settings.find("tokenizer_class");
    if (kind != kGpt2Class && kind != kQwen2Class && (stated != nullptr || !kind.empty())) {
        fail("%s: tokenizer_class is %s; without a tokenizer.json, only %s and %s are implemented",
             parent_directory(vocab_path).c_str(), quote(stated ? stated->string() : kind).c_str(), kGpt2Class,
             kQwen2Class);
    }
    for (const char* key : {"add_eos_token", "add_prefix_space"}) require_off(files.settings, key);
    Vocabulary vocabulary;
    split_as_class(kind, vocabulary);

    const Json vocab = Json::load(vocab_path);
    sort_by_id(files.numbered);
    TokenGatherer gatherer(vocabulary, vocab, {&files.numbered, &files.named});
    add_config_tokens(gatherer, vocabulary, files);
    std::string merges;
    for (TextInput input(merges_path); input.read(merges);) {
        if (merges.size() > kMaxMergesBytes) fail("%s is over the limit of 64 MiB", merges_path.c_str());
    }
    size_t number = 1;
    for (size_t start = 0, end; start < merges.size(); start = end + 1, number++) {
        end = std::min(merges.find('\n', start), merges.size());
        std::string_view line = std::string_view(merges).substr(start, end - start);
        line = line.substr(0, line.find_last_not_of(" \t") + 1);  // no token is spelled with these
        if (line.empty() || (number == 1 && starts_with(line, "#version")) || gatherer.add_merge(line)) continue;
        fail("%s line %zu is %s; expected two tokens of %s", merges_path.c_str(), number, quote(line).c_str(),
             vocab_path.c_str());
    }
    if (files.settings.boolean_or("add_bos_token", false)) vocabulary.begin_of_text = files.config.id_of("bos_token");
    compare_with_class(vocabulary, files.config, vocab_path);
    return vocabulary;
}

}  // namespace llmc
