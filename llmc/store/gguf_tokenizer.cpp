#include "llmc/store/gguf_tokenizer.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "llmc/base/notice.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/token_index.h"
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
    if (is({kTekkenPattern}, true)) {
        notice("llama.cpp knows the case of ASCII letters alone, so words with other letters may get other ids");
        return "tekken";
    }
    fail("GGUF cannot hold the tokenizer %s: it splits text unlike GPT-2, SmolLM, Qwen2, Llama 3 and Mistral NeMo",
         tokenizer.source().c_str());
}

// llama.cpp's SentencePiece has no list of merges. It joins whichever neighbours spell the token with the highest
// score, so a token's score is the place of the first merge that makes it. That gives the same ids if every way to cut
// a token into two others is a merge, as in the files that were converted from SentencePiece's own.
std::vector<float> scores_of(const Vocabulary& vocabulary, const std::vector<std::string>& spellings) {
    TokenIndex ids(spellings.size());
    for (size_t id = 0; id < spellings.size(); id++) ids.add(spellings[id], static_cast<int>(id));
    const auto unmade = -static_cast<float>(vocabulary.merges.size());
    std::vector<float> scores(spellings.size(), unmade);
    std::set<std::pair<int, int>> merges;
    for (size_t rank = 0; rank < vocabulary.merges.size(); rank++) {
        const auto [left, right] = vocabulary.merges[rank];
        merges.emplace(left, right);
        const int made = ids.find(spellings[left] + spellings[right]);
        if (made >= 0) scores[made] = std::max(scores[made], -static_cast<float>(rank));
    }
    for (const std::string_view token : spellings) {
        for (size_t cut = 1; cut < token.size(); cut++) {
            const int left = ids.find(token.substr(0, cut)), right = ids.find(token.substr(cut));
            if (left < 0 || right < 0) continue;
            if (merges.count({left, right}) > 0 &&
                !(vocabulary.sentencepiece->split && starts_with(token.substr(cut), kSpaceMark)))
                continue;
            notice("llama.cpp would join %s and %s, which this tokenizer does not, so some text will get other ids",
                   quote(spellings[left]).c_str(), quote(spellings[right]).c_str());
            return scores;
        }
    }
    return scores;
}

void describe_model(GgufWriter& gguf, const Tokenizer& tokenizer, const std::vector<std::string>& spellings, int V) {
    const Vocabulary& vocabulary = tokenizer.vocabulary();
    gguf.set_text("tokenizer.ggml.model", vocabulary.sentencepiece ? "llama" : "gpt2");
    gguf.set_text("tokenizer.ggml.pre", vocabulary.sentencepiece ? "default" : splitter_name(tokenizer));
    if (!vocabulary.sentencepiece) {
        std::vector<std::string> merges;
        for (const auto& [left, right] : vocabulary.merges) {
            merges.push_back(to_printable(vocabulary.tokens[left]) + " " + to_printable(vocabulary.tokens[right]));
        }
        return gguf.set_texts("tokenizer.ggml.merges", merges);
    }
    std::vector<float> scores = scores_of(vocabulary, spellings);
    scores.resize(V);
    gguf.set_reals("tokenizer.ggml.scores", scores);
    const bool has_prefix = vocabulary.sentencepiece->prefix != SentencePiece::Prefix::kNever;
    gguf.set_boolean("tokenizer.ggml.add_space_prefix", has_prefix);
    if (has_prefix && !vocabulary.sentencepiece->by_normalizer) {
        notice(
            "llama.cpp puts a space before every text and after every added token. Text that starts with a space or "
            "holds such a token may get other ids there");
    }
}

void describe_tokens(GgufWriter& gguf, const Vocabulary& vocabulary, std::vector<std::string> tokens, int V) {
    enum TokenType { kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6 };
    tokens.resize(V);
    std::vector<int32_t> types;
    for (int id = 0; id < V; id++) {
        types.push_back(tokens[id].empty() ? kUnused : vocabulary.is_byte_fallback(id) ? kByte : kNormal);
        if (tokens[id].empty()) tokens[id] = format("[PAD%d]", id);
    }
    for (const AddedToken& added : vocabulary.added) {
        if (added.id >= V) continue;
        types[added.id] = added.special ? kControl : kUserDefined;
        if (!added.lstrip && !added.rstrip) continue;
        notice("llama.cpp will give ids to the white space beside %s, which this tokenizer drops",
               quote(tokens[added.id]).c_str());
    }
    if (vocabulary.nfc) notice("llama.cpp does not normalise text to NFC, so decomposed accents will get other ids");
    gguf.set_texts("tokenizer.ggml.tokens", tokens);
    gguf.set_integers("tokenizer.ggml.token_type", types);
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
    const std::vector<std::string> spellings = spellings_of(tokenizer.vocabulary());
    describe_model(gguf, tokenizer, spellings, V);
    describe_tokens(gguf, tokenizer.vocabulary(), spellings, V);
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
