// Writes Hugging Face's tokenizer.json and tokenizer_config.json.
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

Json pre_tokenizer(std::vector<std::string> patterns) {
    const bool ends_with_gpt2 = patterns.back() == kGpt2Pattern;
    if (ends_with_gpt2) patterns.pop_back();
    if (patterns.empty()) return byte_level(true);
    Json steps = Json::array();
    for (const std::string& pattern : patterns) {
        if (pattern == kDigitPattern || pattern == kNumberPattern) {
            steps.push(typed("Digits").set("individual_digits", pattern == kDigitPattern));
        } else {
            steps.push(typed("Split")
                           .set("pattern", Json::object().set("Regex", pattern))
                           .set("behavior", "Isolated")
                           .set("invert", false));
        }
    }
    return typed("Sequence").set("pretokenizers", steps.push(byte_level(ends_with_gpt2)));
}

Json post_processor(const Vocabulary& vocabulary) {
    if (vocabulary.begin_of_text < 0) return byte_level(true);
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

Json added_tokens(const Vocabulary& vocabulary) {
    Json list = Json::array();
    for (const AddedToken& added : vocabulary.added) {
        list.push(Json::object()
                      .set("id", added.id)
                      .set("content", vocabulary.tokens[added.id])
                      .set("single_word", false)
                      .set("lstrip", added.lstrip)
                      .set("rstrip", added.rstrip)
                      .set("normalized", added.normalized)
                      .set("special", added.special));
    }
    return list;
}

// Added tokens are listed in the model too: tokenizers would otherwise number them itself, whatever ids they give.
Json model(const Vocabulary& vocabulary, const std::string& source) {
    std::vector<std::string> spellings;
    for (const std::string& token : vocabulary.tokens) spellings.push_back(to_printable(token));
    for (const AddedToken& added : vocabulary.added) {
        const std::string& content = spellings[added.id] = vocabulary.tokens[added.id];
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
        .set("pre_tokenizer", pre_tokenizer(vocabulary.split_patterns))
        .set("post_processor", post_processor(vocabulary))
        .set("decoder", byte_level(true))
        .set("model", model(vocabulary, source));
    return root;
}

// The generic class takes tokenizer.json as it is; a model's own class may put its usual split pattern back.
Json tokenizer_config_json(const Vocabulary& vocabulary) {
    Json config = Json::object();
    config.set("tokenizer_class", "PreTrainedTokenizerFast")
        .set("model_input_names", Json::array().push("input_ids").push("attention_mask"))
        .set("clean_up_tokenization_spaces", false);
    const int begin = vocabulary.begin_of_text >= 0 ? vocabulary.begin_of_text : vocabulary.end_of_text;
    if (begin >= 0) config.set("bos_token", vocabulary.tokens[begin]);
    if (vocabulary.end_of_text >= 0) config.set("eos_token", vocabulary.tokens[vocabulary.end_of_text]);
    return config;
}

}  // namespace llmc
