// The parts of tokenizer.json that only a SentencePiece-style tokenizer has. Published files say how spaces are treated
// in one of two forms: the normalizers Prepend and Replace, or the pre_tokenizer Metaspace.
#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/tokenizer_files.h"

namespace llmc {
namespace {

using Prefix = SentencePiece::Prefix;

constexpr const char* kPrependSchemes[] = {"never", "first", "always"};  // in the order of Prefix

Json typed(const char* type) { return Json::object().set("type", type); }

Json replace_step(std::string_view from, std::string_view to) {
    return typed("Replace")
        .set("pattern", Json::object().set("String", std::string(from)))
        .set("content", std::string(to));
}

SentencePiece read_normalizers(const Json& root, const std::vector<const Json*>& steps) {
    SentencePiece rules;
    rules.prefix = Prefix::kNever;
    for (const Json* step : steps) {
        const Json& type = step->at("type");
        if (type.string() == "Prepend" && rules.prefix == Prefix::kNever) {
            require_word(step->at("prepend"), std::string(kSpaceMark));
            rules.prefix = Prefix::kAlways;
        } else if (type.string() == "Replace") {
            require_word(step->at("pattern").at("String"), " ");
            require_word(step->at("content"), std::string(kSpaceMark));
            rules.by_normalizer = true;
        } else {
            type.refuse("with byte_fallback, only one Prepend and Replace are implemented");
        }
    }
    if (!rules.by_normalizer) root.at("normalizer").refuse("Prepend without Replace is not implemented");
    return rules;
}

SentencePiece read_metaspace(const Json& step) {
    require_word(step.at("type"), "Metaspace");
    require_word(step.at("replacement"), std::string(kSpaceMark));
    // Older files have only add_prefix_space.
    const std::string scheme =
        step.boolean_or("add_prefix_space", true) ? step.string_or("prepend_scheme", "always") : "never";
    const auto* const found = std::find(std::begin(kPrependSchemes), std::end(kPrependSchemes), scheme);
    if (found == std::end(kPrependSchemes)) step.at("prepend_scheme").refuse("expected never, first or always");
    SentencePiece rules;
    rules.prefix = static_cast<Prefix>(found - std::begin(kPrependSchemes));
    rules.split = step.boolean_or("split", true);
    return rules;
}

// transformers' class takes the tokens and merges from tokenizer.json, and the rest from tokenizer_config.json.
SentencePiece rules_of_llama_class(const Json& settings) {
    SentencePiece rules;
    if (settings.boolean_or("legacy", false)) rules.prefix = Prefix::kAlways;
    if (!settings.boolean_or("add_prefix_space", true)) rules.prefix = Prefix::kNever;
    return rules;
}

}  // namespace

bool is_sentencepiece(const Json& root) {
    const Json* model = root.find("model");
    if (model == nullptr || !model->is_object() || !model->boolean_or("byte_fallback", false)) return false;
    const std::vector<const Json*> steps = steps_of(root.find("pre_tokenizer"), "pretokenizers");
    return std::none_of(steps.begin(), steps.end(),
                        [](const Json* step) { return step->at("type").string() == "ByteLevel"; });
}

SentencePiece read_sentencepiece(const Json& root, const ConfigFiles& files) {
    require_off(root.at("model"), "ignore_merges");
    const std::string& name = files.config.tokenizer_class;
    if (name == kLlamaClass) return rules_of_llama_class(files.settings);
    if (!name.empty()) {
        fail("%s: transformers would read it with the class %s; with byte_fallback, only %s and %s are implemented",
             root.where().c_str(), quote(name).c_str(), kLlamaClass, kGenericClass);
    }
    for (const Json* step : steps_of(root.find("decoder"), "decoders")) {
        const Json& type = step->at("type");
        const auto known = {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"};
        if (std::count(known.begin(), known.end(), type.string()) == 0) type.refuse("that is not implemented");
    }
    const std::vector<const Json*> normalizers = steps_of(root.find("normalizer"), "normalizers");
    const std::vector<const Json*> pre_tokenizers = steps_of(root.find("pre_tokenizer"), "pretokenizers");
    if (pre_tokenizers.size() != (normalizers.empty() ? 1 : 0)) {
        fail("%s: with byte_fallback, only a normalizer alone, or the pre_tokenizer Metaspace alone, is implemented",
             root.where().c_str());
    }
    return normalizers.empty() ? read_metaspace(*pre_tokenizers[0]) : read_normalizers(root, normalizers);
}

void describe_sentencepiece(Json& root, const SentencePiece& rules) {
    const bool has_prefix = rules.prefix != Prefix::kNever;
    Json normalizers = Json::array(), decoders = Json::array();
    if (has_prefix) normalizers.push(typed("Prepend").set("prepend", std::string(kSpaceMark)));
    normalizers.push(replace_step(" ", kSpaceMark));
    decoders.push(replace_step(kSpaceMark, " ")).push(typed("ByteFallback")).push(typed("Fuse"));
    if (has_prefix) decoders.push(typed("Strip").set("content", " ").set("start", 1).set("stop", 0));
    const Json metaspace = typed("Metaspace")
                               .set("replacement", std::string(kSpaceMark))
                               .set("prepend_scheme", kPrependSchemes[static_cast<int>(rules.prefix)])
                               .set("split", rules.split);
    root.set("normalizer", rules.by_normalizer ? typed("Sequence").set("normalizers", normalizers) : Json())
        .set("pre_tokenizer", rules.by_normalizer ? Json() : metaspace)
        .set("decoder", typed("Sequence").set("decoders", decoders));
}

}  // namespace llmc
