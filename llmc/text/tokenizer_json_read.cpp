// Reads Hugging Face's tokenizer files. A setting that would change the ids is either followed or refused by name.
#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/text_input.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/token_index.h"
#include "llmc/text/tokenizer_files.h"

namespace llmc {
namespace {

constexpr size_t kMaxMergesBytes = size_t{64} << 20;
// So that a short file cannot claim a vast table. Converted tiktoken vocabularies skip a few dozen ids.
constexpr size_t kMaxUnusedIds = 1 << 16;
constexpr std::string_view kEndOfTextNames[] = {kEndOfText, "<|end_of_text|>", "</s>", "<eos>", "[EOS]"};

void require_off(const Json& parent, const char* key) {
    const Json* value = parent.find(key);
    if (!value || (value->is_boolean() && !value->boolean()) || (value->is_number() && value->number() == 0)) return;
    if (!value->is_string() || !value->string().empty()) value->refuse("that is not implemented");
}

void require_word(const Json& value, const std::string& word) {
    if (value.string() != word) value.refuse("only " + word + " is implemented");
}

int id_in(const Json& value) { return static_cast<int>(value.integer(0, kMaxTokens - 1)); }

// The steps of a normalizer, pre_tokenizer, post_processor or decoder, with Sequences flattened.
std::vector<const Json*> steps_of(const Json* step, const char* list_key) {
    if (!step) return {};
    if (step->at("type").string() != "Sequence") return {step};
    std::vector<const Json*> steps;
    for (const Json& inner : step->at(list_key).elements()) {
        for (const Json* found : steps_of(&inner, list_key)) steps.push_back(found);
    }
    return steps;
}

std::string split_pattern(const Json& split) {
    // transformers writes tiktoken's patterns in either form. They agree, as those patterns leave no gaps.
    const std::string& pattern = split.at("pattern").at("Regex").string();
    const bool keeps_matches = split.at("behavior").string() == "Removed" && split.boolean_or("invert", false);
    if (keeps_matches && pattern != kDigitPattern && pattern != kNumberPattern) return pattern;
    require_word(split.at("behavior"), "Isolated");
    require_off(split, "invert");
    return pattern;
}

std::vector<std::string> split_patterns(const Json& root) {
    const std::vector<const Json*> steps = steps_of(root.find("pre_tokenizer"), "pretokenizers");
    std::vector<std::string> patterns;
    for (const Json* step : steps) {
        const Json& type = step->at("type");
        if (type.string() == "Split") {
            patterns.push_back(split_pattern(*step));
        } else if (type.string() == "Digits") {
            patterns.emplace_back(step->boolean_or("individual_digits", false) ? kDigitPattern : kNumberPattern);
        } else if (type.string() == "ByteLevel" && step == steps.back()) {
            require_off(*step, "add_prefix_space");
            if (step->boolean_or("use_regex", true)) patterns.emplace_back(kGpt2Pattern);
            return patterns;
        } else {
            type.refuse("only Split, Digits and a final ByteLevel are implemented");
        }
    }
    fail("%s has no ByteLevel pre_tokenizer; only byte-level BPE is implemented", root.where().c_str());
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
    TokenGatherer(Vocabulary& vocabulary, size_t most_tokens)
        : vocabulary_(vocabulary), most_tokens_(most_tokens), ids_(most_tokens) {
        vocabulary.drops_unknown_bytes = true;
    }

    // Before `add_vocab`, which may list these again, spelled as they are.
    void add_added(const Json& entry, int id) {
        require_off(entry, "single_word");
        const bool special = entry.boolean_or("special", false);
        const Json& content = entry.at("content");
        if (ids_.add(content.string(), id) >= 0) content.refuse("an earlier added token is the same");
        place(id, content.string(), content);
        vocabulary_.added.push_back({id, special, entry.boolean_or("normalized", !special),
                                     entry.boolean_or("lstrip", false), entry.boolean_or("rstrip", false)});
    }

    void add_vocab(const Json& vocab) {
        vocabulary_.tokens.reserve(vocab.members().size());
        for (const Json& entry : vocab.members()) {
            const int id = id_in(entry);
            const int added_id = ids_.add(entry.key(), id);
            if (added_id == id) continue;
            if (added_id >= 0) entry.refuse(format("as an added token it has id %d", added_id));
            const std::optional<std::string> bytes = from_printable(entry.key());
            if (!bytes) entry.refuse("that spelling is not byte-level, and only byte-level BPE is implemented");
            place(id, *bytes, entry);
        }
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

    // The id of the token that a tokenizer_config.json gives for a role such as "eos_token", or -1.
    int id_for_role(const Json& config, const char* role) const {
        const Json* name = config.find(role);
        if (!name) return -1;
        const int id = id_of((name->is_object() ? name->at("content") : *name).string());
        if (id < 0) name->refuse("the tokenizer has no such token");
        return id;
    }

    int end_of_text(const Json& config) const {
        int id = id_for_role(config, "eos_token");
        for (const std::string_view name : kEndOfTextNames) id = id < 0 ? id_of(name) : id;
        return id;
    }

  private:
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
};

Json config_beside(const std::string& path) {
    const std::string config_path = join_path(parent_directory(path), "tokenizer_config.json");
    Json config = path_exists(config_path) ? Json::load(config_path) : Json::object();
    require_off(config, "add_prefix_space");
    require_off(config, "add_eos_token");
    return config;
}

// transformers treats the end-of-text token as special even where no list of added tokens has it.
void add_as_special(Vocabulary& vocabulary, int id) {
    std::vector<AddedToken>& added = vocabulary.added;
    if (id >= 0 && std::none_of(added.begin(), added.end(), [&](const AddedToken& token) { return token.id == id; })) {
        added.push_back({id});
    }
}

int id_in_key(const Json& member) {
    const std::string& key = member.key();
    if (key.empty() || key.size() > 7 || key.find_first_not_of("0123456789") != std::string::npos ||
        std::stoi(key) >= kMaxTokens) {
        member.refuse("its key is not a token id");
    }
    return std::stoi(key);
}

}  // namespace

Vocabulary read_tokenizer_json(const std::string& path) {
    const Json root = Json::load(path);
    if (!root.find("model") || !root.at("model").is_object()) {
        fail("%s is not a tokenizer.json: it has no \"model\". For a vocabulary with a merges file, give their folder",
             path.c_str());
    }
    const Json& model = root.at("model");
    if (const Json* type = model.find("type")) require_word(*type, "BPE");
    for (const char* key : {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"})
        require_off(model, key);

    Vocabulary vocabulary;
    vocabulary.split_patterns = split_patterns(root);
    vocabulary.ignore_merges = model.boolean_or("ignore_merges", false);
    vocabulary.begin_of_text = begin_of_text(root);
    for (const Json* step : steps_of(root.find("decoder"), "decoders")) require_word(step->at("type"), "ByteLevel");
    for (const Json* step : steps_of(root.find("normalizer"), "normalizers")) {
        require_word(step->at("type"), "NFC");
        vocabulary.nfc = true;
    }

    const Json none = Json::array();
    const std::vector<Json>& added = (root.find("added_tokens") ? root.at("added_tokens") : none).elements();
    TokenGatherer gatherer(vocabulary, added.size() + model.at("vocab").members().size());
    for (const Json& entry : added) gatherer.add_added(entry, id_in(entry.at("id")));
    gatherer.add_vocab(model.at("vocab"));
    for (const Json& merge : model.at("merges").elements()) {
        const bool known = merge.is_string()
                               ? gatherer.add_merge(merge.string())
                               : merge.elements().size() == 2 &&
                                     gatherer.add_merge(merge.elements()[0].string(), merge.elements()[1].string());
        if (!known) merge.refuse("expected two tokens of the vocabulary");
    }
    // An unknown-token id is never produced here: a byte with no token is refused when it is met.
    vocabulary.drops_unknown_bytes = !model.find("unk_token");
    const bool has_usual_name = ends_with("/" + path, "/tokenizer.json");
    vocabulary.end_of_text = gatherer.end_of_text(has_usual_name ? config_beside(path) : Json::object());
    add_as_special(vocabulary, vocabulary.end_of_text);
    return vocabulary;
}

Vocabulary read_vocab_and_merges(const std::string& vocab_path, const std::string& merges_path) {
    const Json vocab = Json::load(vocab_path), config = config_beside(vocab_path);
    Vocabulary vocabulary;
    // These two files do not say how to split text. The class does.
    const std::string kind = config.string_or("tokenizer_class", "GPT2Tokenizer");
    if (starts_with(kind, "Qwen2Tokenizer")) {
        vocabulary.split_patterns = {std::string(kQwen2Pattern)};
        vocabulary.nfc = true;
    } else if (!starts_with(kind, "GPT2Tokenizer")) {
        config.at("tokenizer_class")
            .refuse("without a tokenizer.json, only GPT2Tokenizer and Qwen2Tokenizer are implemented");
    }

    const Json none = Json::object();
    const std::vector<Json>& added =
        (config.find("added_tokens_decoder") ? config.at("added_tokens_decoder") : none).members();
    TokenGatherer gatherer(vocabulary, added.size() + vocab.members().size());
    for (const Json& entry : added) gatherer.add_added(entry, id_in_key(entry));
    gatherer.add_vocab(vocab);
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
    vocabulary.end_of_text = gatherer.end_of_text(config);
    if (config.boolean_or("add_bos_token", false)) vocabulary.begin_of_text = gatherer.id_for_role(config, "bos_token");
    add_as_special(vocabulary, vocabulary.end_of_text);
    return vocabulary;
}

}  // namespace llmc
