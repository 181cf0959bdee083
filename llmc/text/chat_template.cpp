#include "llmc/text/chat_template.h"

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/text_input.h"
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

}  // namespace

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
    : tokenizer_(std::move(tokenizer)),
      before_normalising_(tokenizer_.vocabulary(), false),
      after_normalising_(tokenizer_.vocabulary(), true) {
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

// They are looked for in a copy with the input blotted out. Its white space stays, for the tokens that swallow some.
std::vector<AddedTokenFinder::Match> ChatTemplate::own_special_tokens(const jinja::Text& prompt) const {
    std::string own = prompt.bytes;
    for (size_t at = 0, end; at < own.size(); at = end) {
        end = jinja::after(own, at);
        if ((prompt.marks[at] & jinja::kFromInput) && !jinja::is_space(jinja::code_at(own, at))) {
            std::fill(&own[at], &own[end], '\xFF');
        }
    }
    std::vector<AddedTokenFinder::Match> matches;
    for (const AddedTokenFinder* finder : {&before_normalising_, &after_normalising_}) {
        for (size_t at = 0;
             const auto match = finder->find(std::string_view(own).substr(at), SpecialTokens::kRecognise);) {
            if (tokenizer_.is_special(match->id)) matches.push_back({at + match->start, at + match->end, match->id});
            std::fill(&own[at + match->start], &own[at + match->end], '\xFF');
            at += match->end;
        }
    }
    std::sort(matches.begin(), matches.end(), [](const auto& a, const auto& b) { return a.start < b.start; });
    return matches;
}

std::vector<int> ChatTemplate::encode(const jinja::Text& prompt) const {
    const std::vector<AddedTokenFinder::Match> own = own_special_tokens(prompt);
    const std::string_view text = prompt.bytes;
    // A tokenizer may treat the start of a text apart, so the prompt is encoded whole unless that finds too many.
    std::vector<int> ids = tokenizer_.encode(text, SpecialTokens::kRecognise);
    const size_t found = std::count_if(ids.begin(), ids.end(), [&](int id) { return tokenizer_.is_special(id); });
    if (found == own.size()) return ids;

    ids.clear();
    for (size_t i = 0, start = 0; i <= own.size(); i++) {
        const size_t end = i < own.size() ? own[i].start : text.size();
        const std::vector<int> between = tokenizer_.encode(text.substr(start, end - start), SpecialTokens::kAsText);
        ids.insert(ids.end(), between.begin(), between.end());
        if (i < own.size()) ids.push_back(own[i].id), start = own[i].end;
    }
    return ids;
}

}  // namespace llmc
