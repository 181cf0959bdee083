#include "llmc/store/gguf_tokenizer.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "llmc/io/notice.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/tokenizer_config.h"

namespace llmc {
namespace {

// A GGUF file does not spell out how text is split: it names one of llama.cpp's own ways.
const char* splitter_name(const Tokenizer& tokenizer) {
    const Vocabulary& vocabulary = tokenizer.vocabulary();
    const auto is = [&](std::initializer_list<std::string_view> patterns, bool ignore_merges) {
        return vocabulary.ignore_merges == ignore_merges &&
               std::equal(patterns.begin(), patterns.end(), vocabulary.split_patterns.begin(),
                          vocabulary.split_patterns.end());
    };
    if (is({kGpt2Pattern}, false) || (vocabulary.merges.empty() && !vocabulary.ignore_merges)) return "gpt-2";
    if (is({kDigitPattern, kGpt2Pattern}, false)) return "smollm";
    if (is({kQwen2Pattern}, false)) return "qwen2";
    if (is({kLlama3Pattern}, true)) return "llama-bpe";
    fail("GGUF cannot hold the tokenizer %s: it splits text in another way than GPT-2, SmolLM, Qwen2 and Llama 3 do",
         tokenizer.source().c_str());
}

void describe_tokens(GgufWriter& gguf, const Vocabulary& vocabulary, int V) {
    enum TokenType { kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5 };
    std::vector<std::string> tokens, merges;
    std::vector<int32_t> types;
    for (size_t id = 0; id < static_cast<size_t>(V); id++) {
        const bool used = id < vocabulary.tokens.size() && !vocabulary.tokens[id].empty();
        tokens.push_back(used ? to_printable(vocabulary.tokens[id]) : format("[PAD%zu]", id));
        types.push_back(used ? kNormal : kUnused);
    }
    for (const Merge& merge : vocabulary.merges) merges.push_back(tokens[merge.left] + " " + tokens[merge.right]);
    for (const AddedToken& added : vocabulary.added) {
        if (added.id >= V) continue;
        tokens[added.id] = vocabulary.tokens[added.id];
        types[added.id] = added.special ? kControl : kUserDefined;
        if (!added.lstrip && !added.rstrip) continue;
        notice("llama.cpp will give ids to the white space beside %s, which this tokenizer drops",
               quote(tokens[added.id]).c_str());
    }
    if (vocabulary.nfc) notice("llama.cpp does not normalise text to NFC, so decomposed accents will get other ids");
    gguf.set_texts("tokenizer.ggml.tokens", tokens);
    gguf.set_integers("tokenizer.ggml.token_type", types);
    gguf.set_texts("tokenizer.ggml.merges", merges);
}

// GGUF has no list of end tokens, but llama.cpp stops at the token in each of these roles. The last three end a
// fill-in-the-middle answer, and it finds those of code models by their spellings as well.
constexpr const char* kEndRoles[] = {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"};

void set_role(GgufWriter& gguf, const char* role, int id) {
    gguf.set_integer(format("tokenizer.ggml.%s_token_id", role), id);
}

// Returns the first, which is also what a chat template gets as eos_token.
int describe_end_tokens(GgufWriter& gguf, const Tokenizer& tokenizer, const GenerationConfig& generation, int V) {
    std::vector<int> stops = generation.stop_tokens(), ends;
    const bool named = tokenizer.config().id_of("eos_token") >= 0;
    stops.insert(named ? stops.begin() : stops.end(), tokenizer.end_of_text());
    for (const int id : stops) {
        if (id >= 0 && id < V && std::count(ends.begin(), ends.end(), id) == 0) ends.push_back(id);
    }
    if (ends.empty()) fail("GGUF needs an end-of-text token, and %s names none", tokenizer.source().c_str());
    for (size_t i = 0; i < ends.size(); i++) {
        if (i < std::size(kEndRoles)) {
            set_role(gguf, kEndRoles[i], ends[i]);
        } else {
            notice("llama.cpp may not stop at the id %d: GGUF holds %zu end tokens", ends[i], std::size(kEndRoles));
        }
    }
    return ends[0];
}

void describe_roles(GgufWriter& gguf, const Tokenizer& tokenizer, const GenerationConfig& generation, int V) {
    const int end = describe_end_tokens(gguf, tokenizer, generation, V);
    // The tokenizer's word comes first, since it is what transformers gives to a chat template.
    const auto id_of = [&](const std::string& role) {
        const int named = tokenizer.config().id_of(role + "_token");
        const int id = named >= 0 ? named : generation.token_id(role + "_token_id");
        return id < V ? id : -1;
    };
    const int begin = tokenizer.begin_of_text() >= 0 ? tokenizer.begin_of_text() : id_of("bos");
    set_role(gguf, "bos", begin >= 0 ? begin : end);
    gguf.set_boolean("tokenizer.ggml.add_bos_token", tokenizer.begin_of_text() >= 0);
    // "seperator" is GGUF's spelling.
    for (const auto& [role, key] :
         {std::pair{"pad", "padding"}, {"unk", "unknown"}, {"sep", "seperator"}, {"mask", "mask"}}) {
        if (const int id = id_of(role); id >= 0) set_role(gguf, key, id);
    }
}

void describe_chat_templates(GgufWriter& gguf, const TokenizerConfig& config) {
    std::set<std::string> names;
    for (const auto& [given_name, text] : config.chat_templates) {
        if (given_name == kDefaultTemplate) {
            gguf.set_text("tokenizer.chat_template", text);
            continue;
        }
        std::string name = given_name;  // becomes part of a key
        std::replace_if(
            name.begin(), name.end(), [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
        while (!names.insert(name).second) name += '_';
        gguf.set_text("tokenizer.chat_template." + name, text);
    }
    if (!names.empty()) gguf.set_texts("tokenizer.chat_templates", {names.begin(), names.end()});
}

}  // namespace

void describe_tokenizer(GgufWriter& gguf, const Tokenizer& tokenizer, const GenerationConfig& generation, int V) {
    gguf.set_text("tokenizer.ggml.model", "gpt2");
    gguf.set_text("tokenizer.ggml.pre", splitter_name(tokenizer));
    describe_tokens(gguf, tokenizer.vocabulary(), V);
    describe_roles(gguf, tokenizer, generation, V);
    describe_chat_templates(gguf, tokenizer.config());
}

void describe_sampling(GgufWriter& gguf, const GenerationConfig& generation) {
    const auto number = [&](const char* key) {
        const Json* value = generation.values.find(key);
        return value != nullptr && value->is_number() ? value : nullptr;
    };
    const auto carry = [&](const char* key, const char* gguf_key) {
        if (const Json* value = number(key)) gguf.set_real(gguf_key, static_cast<float>(value->number()));
    };
    if (generation.is_greedy()) {
        gguf.set_real("general.sampling.temp", 0);
    } else {
        carry("temperature", "general.sampling.temp");
    }
    if (const Json* top_k = number("top_k")) {
        gguf.set_integer("general.sampling.top_k", static_cast<uint32_t>(std::clamp(top_k->number(), 0.0, 1e9)));
    }
    carry("top_p", "general.sampling.top_p");
    carry("min_p", "general.sampling.min_p");
    carry("repetition_penalty", "general.sampling.penalty_repeat");
}

}  // namespace llmc
