// Turns a conversation into a model's prompt, as transformers' apply_chat_template does.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "llmc/io/json.h"
#include "llmc/text/jinja/template.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

// In transformers' form; conversation.h makes it from OpenAI's.
struct Conversation {
    Json messages = Json::array();
    Json tools{};                       // a list of JSON schemas, or null
    Json variables = Json::object();    // others for the template, such as enable_thinking
    bool add_generation_prompt = true;  // end with the opening of the assistant's turn
};

// The byte ranges [start, end) that the template put in {% generation %}. Ranges that touch are one.
std::vector<std::pair<size_t, size_t>> generation_spans(const jinja::Text& prompt);

class ChatTemplate {
  public:
    // The tokenizer's own templates, or else the one in `path`. It is an Error to have none, or one that does not
    // parse.
    explicit ChatTemplate(Tokenizer tokenizer, const std::string& path = "");

    // The Jinja that `render` uses: with tools that is the one named tool_use, if there is one.
    const std::string& source(const Conversation& conversation) const { return chosen(conversation).source; }
    jinja::Text render(const Conversation& conversation, const jinja::Limits& limits = {}) const;
    // A special token counts only where the template spelled all of it, so a message cannot end its own turn.
    // Templates write their own begin-of-text token, and none is added.
    std::vector<int> encode(const jinja::Text& prompt) const;

  private:
    struct Parsed {
        std::string source;
        jinja::Template parsed;
    };
    const Parsed& chosen(const Conversation& conversation) const;
    class SpecialTokenFinder;

    Tokenizer tokenizer_;
    std::shared_ptr<const SpecialTokenFinder> finder_;
    std::optional<Parsed> default_, for_tools_;
};

}  // namespace llmc
