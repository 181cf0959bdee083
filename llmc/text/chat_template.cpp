#include "llmc/text/chat_template.h"

#include <algorithm>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/text_input.h"
#include "llmc/text/added_tokens.h"
#include "llmc/text/jinja/characters.h"
#include "llmc/text/tokenizer_config.h"

namespace llmc {
namespace {

// Some templates build a special token from the role, as in '<|' + role + '|>'.
bool is_usual_role(const Json& string) {
    return string.key() == "role" &&
           jinja::is_one_of(string.string(), {"system", "developer", "user", "assistant", "tool", "ipython"});
}

// transformers drops a message's null fields, and gives its reasoning under both names that templates read.
Json as_templates_see(const Json& messages) {
    Json all = Json::array();
    for (const Json& message : messages.elements()) {
        const Json* reasoning = nullptr;
        for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
            if (!reasoning) reasoning = message.find(key);
        }
        Json seen = Json::object();
        if (reasoning) seen.set("thinking", message.find("thinking") ? message.at("thinking") : *reasoning);
        for (const Json& field : message.members()) {
            if (!field.is_null() && field.key() != "thinking") seen.append(field.key(), field);
        }
        if (reasoning) seen.set("reasoning_content", *reasoning);
        all.push(std::move(seen));
    }
    return all;
}

// The prompt with its input blotted out. The white space stays, for the tokens that swallow some.
std::string without_input(const jinja::Text& prompt) {
    std::string own = prompt.bytes;
    for (size_t at = 0, end; at < own.size(); at = end) {
        end = jinja::after(own, at);
        if ((prompt.marks[at] & jinja::kFromInput) && !jinja::is_space(jinja::code_at(own, at))) {
            std::fill(&own[at], &own[end], '\xFF');
        }
    }
    return own;
}

}  // namespace

// Finds special tokens by their spelling alone, wherever the tokenizer's normalizer would let them count or not.
class ChatTemplate::SpecialTokenFinder {
  public:
    explicit SpecialTokenFinder(const Vocabulary& vocabulary) {
        for (AddedToken added : vocabulary.added) {
            if (!added.special) continue;
            spellings_.tokens.push_back(vocabulary.tokens[added.id]);
            ids_.push_back(std::exchange(added.id, static_cast<int>(ids_.size())));
            added.normalized = false;
            spellings_.added.push_back(added);
        }
        finder_.emplace(spellings_, false);
    }

    std::vector<AddedTokenFinder::Match> find_all(std::string_view text) const {
        std::vector<AddedTokenFinder::Match> matches;
        size_t at = 0;
        while (const auto match = finder_->find(text.substr(at), SpecialTokens::kRecognise)) {
            matches.push_back({at + match->start, at + match->end, ids_[match->id]});
            at += match->end;
        }
        return matches;
    }

  private:
    Vocabulary spellings_;
    std::vector<int> ids_;  // the tokenizer's, of those
    std::optional<AddedTokenFinder> finder_;
};

std::vector<std::pair<size_t, size_t>> generation_spans(const jinja::Text& prompt) {
    std::vector<std::pair<size_t, size_t>> spans;
    for (size_t at = 0; at < prompt.size(); at++) {
        if (!(prompt.marks[at] & jinja::kGenerated)) continue;
        if (spans.empty() || spans.back().second != at) spans.emplace_back(at, at);
        spans.back().second++;
    }
    return spans;
}

ChatTemplate::ChatTemplate(Tokenizer tokenizer, const std::string& path)
    : tokenizer_(std::move(tokenizer)), finder_(std::make_shared<SpecialTokenFinder>(tokenizer_.vocabulary())) {
    if (!path.empty()) {
        const std::string source = read_text(path);
        if (source.empty()) fail("%s is empty; expected a chat template", path.c_str());
        default_ = {source, {source, path}};
        return;
    }
    for (const auto& [name, source] : tokenizer_.config().chat_templates) {
        if (name != kDefaultTemplate && name != "tool_use") continue;
        const std::string title = name == kDefaultTemplate ? "the chat template" : "the tool_use template";
        (name == kDefaultTemplate ? default_ : for_tools_) = {source, {source, title + " of " + tokenizer_.source()}};
    }
    if (!default_) {
        fail("%s comes with no default chat template, so this is not a chat model; --chat-template FILE gives it one",
             tokenizer_.source().c_str());
    }
}

const ChatTemplate::Parsed& ChatTemplate::chosen(const Conversation& conversation) const {
    return for_tools_ && !conversation.tools.is_null() ? *for_tools_ : *default_;
}

jinja::Text ChatTemplate::render(const Conversation& conversation, const jinja::Limits& limits) const {
    Json tokens = Json::object();
    for (const auto& [role, id] : tokenizer_.config().named_tokens) tokens.append(role, tokenizer_.token_bytes(id));
    const Json none, messages = as_templates_see(conversation.messages), opens = conversation.add_generation_prompt;

    std::vector<jinja::Variable> variables{{"documents", none}};
    for (const Json& token : tokens.members())
        variables.push_back({token.key(), token, [](const Json&) { return true; }});
    for (const Json& other : conversation.variables.members()) variables.push_back({other.key(), other});
    variables.push_back({"messages", messages, is_usual_role});
    variables.push_back({"tools", conversation.tools});
    variables.push_back({"add_generation_prompt", opens});
    return chosen(conversation).parsed.render(variables, limits);
}

std::vector<int> ChatTemplate::encode(const jinja::Text& prompt) const {
    const std::string_view text = prompt.bytes;
    const std::vector<AddedTokenFinder::Match> own = finder_->find_all(without_input(prompt)),
                                               all = finder_->find_all(text);
    const auto is_same = [](const auto& a, const auto& b) { return a.start == b.start && a.id == b.id; };
    // Encoded whole, it gets transformers' ids. That will do unless the input spells a token, even only once
    // normalized.
    std::vector<int> ids = tokenizer_.encode(text, SpecialTokens::kRecognise);
    const size_t found = std::count_if(ids.begin(), ids.end(), [&](int id) { return tokenizer_.is_special(id); });
    if (std::equal(own.begin(), own.end(), all.begin(), all.end(), is_same) && found <= own.size()) return ids;

    ids.clear();
    for (size_t i = 0, start = 0; i <= own.size(); i++) {
        const size_t end = i < own.size() ? own[i].start : text.size();
        const std::vector<int> between = tokenizer_.encode(text.substr(start, end - start), SpecialTokens::kAsText,
                                                           i == 0 ? Follows::kNothing : Follows::kAddedToken);
        ids.insert(ids.end(), between.begin(), between.end());
        if (i < own.size()) ids.push_back(own[i].id), start = own[i].end;
    }
    return ids;
}

}  // namespace llmc
