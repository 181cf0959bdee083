// Writes Hugging Face's tokenizer.json and tokenizer_config.json.
#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/token_index.h"
#include "llmc/text/tokenizer_files.h"

namespace llmc {
namespace {

Json typed(const char* type) { return Json::object().set("type", type); }

Json byte_level(bool splits) {
    return typed("ByteLevel").set("add_prefix_space", false).set("trim_offsets", false).set("use_regex", splits);
}

Json pre_tokenizer(const Vocabulary& vocabulary) {
    std::vector<std::string> patterns = vocabulary.split_patterns;
    const std::vector<std::string>& dropping = vocabulary.patterns_dropping_gaps;
    const bool ends_with_gpt2 = patterns.back() == kGpt2Pattern;
    if (ends_with_gpt2) patterns.pop_back();
    if (patterns.empty()) return byte_level(true);
    Json steps = Json::array();
    for (const std::string& pattern : patterns) {
        if (pattern == kDigitPattern || pattern == kNumberPattern) {
            steps.push(typed("Digits").set("individual_digits", pattern == kDigitPattern));
        } else {
            const bool drops_gaps = std::count(dropping.begin(), dropping.end(), pattern) > 0;
            steps.push(typed("Split")
                           .set("pattern", Json::object().set("Regex", pattern))
                           .set("behavior", drops_gaps ? "Removed" : "Isolated")
                           .set("invert", drops_gaps));
        }
    }
    return typed("Sequence").set("pretokenizers", steps.push(byte_level(ends_with_gpt2)));
}

Json post_processor(const Vocabulary& vocabulary) {
    if (vocabulary.begin_of_text < 0) return vocabulary.sentencepiece ? Json() : byte_level(true);
    const std::string& name = vocabulary.tokens[vocabulary.begin_of_text];
    const auto part = [](const char* kind, const std::string& id, int type_id) {
        return Json::object().set(kind, Json::object().set("id", id).set("type_id", type_id));
    };
    Json single = Json::array().push(part("SpecialToken", name, 0)).push(part("Sequence", "A", 0));
    const Json pair = Json(single).push(part("SpecialToken", name, 1)).push(part("Sequence", "B", 1));
    const Json token = Json::object()
                           .set("id", name)
                           .set("ids", Json::array().push(vocabulary.begin_of_text))
                           .set("tokens", Json::array().push(name));
    return typed("TemplateProcessing")
        .set("single", std::move(single))
        .set("pair", pair)
        .set("special_tokens", Json::object().set(name, token));
}

// `entry` with the token's spelling and flags.
Json describe_added(Json entry, const AddedToken& added, const Vocabulary& vocabulary) {
    return entry.set("content", vocabulary.tokens[added.id])
        .set("single_word", false)
        .set("lstrip", added.lstrip)
        .set("rstrip", added.rstrip)
        .set("normalized", added.normalized)
        .set("special", added.special);
}

Json added_tokens(const Vocabulary& vocabulary) {
    Json list = Json::array();
    for (const AddedToken& added : vocabulary.added) {
        list.push(describe_added(Json::object().set("id", added.id), added, vocabulary));
    }
    return list;
}

// A role without a token is written as null, or a class would name one of its own.
void set_named_tokens(Json& json, const Vocabulary& vocabulary, const TokenizerConfig& config) {
    for (const char* role : {"bos_token", "eos_token", "unk_token", "pad_token"}) json.set(role, {});
    std::map<std::string, int> named = config.named_tokens;
    if (config.empty()) {
        named["bos_token"] = vocabulary.begin_of_text >= 0 ? vocabulary.begin_of_text : vocabulary.end_of_text;
        named["eos_token"] = vocabulary.end_of_text;
    }
    Json of_this_model = Json::object(), extra = Json::array();
    for (const auto& [role, id] : named) {
        if (id < 0) continue;
        if (ends_with(role, "_token")) json.set(role, vocabulary.tokens[id]);
        if (std::count(std::begin(kTokenRoles), std::end(kTokenRoles), role) == 0)
            of_this_model.set(role, vocabulary.tokens[id]);
    }
    for (const int id : config.extra_special_tokens) extra.push(vocabulary.tokens[id]);
    // In the spellings that transformers 4 and 5 both read.
    if (!of_this_model.members().empty()) json.set("extra_special_tokens", of_this_model);
    if (!extra.elements().empty()) json.set("additional_special_tokens", extra);
}

Json chat_templates(const std::map<std::string, std::string>& templates) {
    if (templates.size() == 1 && templates.count(kDefaultTemplate) > 0) return templates.begin()->second;
    Json list = Json::array();
    for (const auto& [name, text] : templates) list.push(Json::object().set("name", name).set("template", text));
    return list;
}

// Added tokens are listed in the model too: tokenizers would otherwise number them itself, whatever ids they give.
Json model(const Vocabulary& vocabulary, const std::string& source) {
    const std::vector<std::string> spellings = spellings_of(vocabulary);
    for (const AddedToken& added : vocabulary.added) {
        const std::string& content = spellings[added.id];
        if (valid_utf8_length(content) == content.size()) continue;
        fail("%s: the added token %d is not UTF-8, which tokenizer.json cannot hold", source.c_str(), added.id);
    }
    Json vocab = Json::object(), merges = Json::array();
    TokenIndex ids(spellings.size());
    for (size_t id = 0; id < spellings.size(); id++) {
        if (spellings[id].empty()) continue;
        const int first = ids.add(spellings[id], static_cast<int>(id));
        if (first >= 0) {
            fail("%s: ids %d and %zu are both %s, which tokenizer.json cannot hold", source.c_str(), first, id,
                 quote(vocabulary.tokens[id]).c_str());
        }
        vocab.append(spellings[id], id);
    }
    // As "left right", the form that every version of tokenizers reads.
    for (const Merge& merge : vocabulary.merges) merges.push(spellings[merge.left] + " " + spellings[merge.right]);
    Json result = typed("BPE");
    if (vocabulary.sentencepiece) result.set("byte_fallback", true);
    result.set("ignore_merges", vocabulary.ignore_merges)
        .set("vocab", std::move(vocab))
        .set("merges", std::move(merges));
    return result;
}

}  // namespace

Json tokenizer_json(const Vocabulary& vocabulary, const std::string& source) {
    Json root = Json::object();
    root.set("version", "1.0")
        .set("truncation", {})
        .set("padding", {})
        .set("added_tokens", added_tokens(vocabulary))
        .set("normalizer", vocabulary.nfc ? typed("NFC") : Json())
        .set("pre_tokenizer", vocabulary.sentencepiece ? Json() : pre_tokenizer(vocabulary))
        .set("post_processor", post_processor(vocabulary))
        .set("decoder", byte_level(true))
        .set("model", model(vocabulary, source));
    if (vocabulary.sentencepiece) describe_sentencepiece(root, *vocabulary.sentencepiece);
    return root;
}

// All in this one file: with added_tokens_decoder there, transformers reads none of the older ones.
Json tokenizer_config_json(const Vocabulary& vocabulary, const TokenizerConfig& config) {
    Json json = Json::object(), decoder = Json::object();
    json.set("tokenizer_class", config.tokenizer_class.empty() ? kGenericClass : config.tokenizer_class)
        .set("model_input_names", Json::array().push("input_ids").push("attention_mask"))
        .set("clean_up_tokenization_spaces", false);
    set_named_tokens(json, vocabulary, config);
    for (const Json& member : config.other.members()) json.set(member.key(), member);
    if (!config.chat_templates.empty()) json.set("chat_template", chat_templates(config.chat_templates));
    for (const AddedToken& added : vocabulary.added) {
        decoder.append(std::to_string(added.id), describe_added(Json::object(), added, vocabulary));
    }
    return json.set("added_tokens_decoder", std::move(decoder));
}

}  // namespace llmc
