// Takes a chat model's reply apart as it comes: its reasoning, its answer, and its calls of tools. The result does not
// depend on how the text is cut into pieces, and a call that does not parse stays in the answer as text.
//
//     reasoning   <think>...</think>, at the start
//     Qwen        <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
//     Qwen3.5     <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
//     Llama 3     {"name": "f", "parameters": {"x": 1}} as the whole answer, perhaps after <|python_tag|>
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/io/json.h"
#include "llmc/text/jinja/template.h"

namespace llmc {

struct ToolCall {
    std::string name;
    Json arguments;  // an object
};

struct ReplyPart {
    std::string reasoning, content;
    std::vector<ToolCall> calls;
};

// Whether the template ended the prompt with <think>, so that the reply starts within its reasoning.
bool opens_reasoning(const jinja::Text& prompt);

// The start of a call in the form that this template teaches: of that tool, or of any if `name` is empty. A prompt that
// ends with it leaves the model no choice. Nothing if the form is none of those above.
std::optional<jinja::Text> call_opening(const std::string& template_source, const std::string& name);

class ReplyParser {
  public:
    // `tools` are a Conversation's, and must outlive it. If they are null, nothing is taken for a call.
    ReplyParser(const Json& tools, bool in_reasoning)
        : tools_(&tools), state_(in_reasoning ? State::Reasoning : State::Start) {}

    // Holds back what may yet turn out to be a tag, a call, or the white space around one. The last piece frees it.
    ReplyPart push(std::string_view piece, bool is_last);

  private:
    enum class State { Start, Reasoning, AnswerStart, Answer, TaggedCall, BareCall };
    bool advance(ReplyPart& part, bool is_last);  // false if it needs more text
    bool read_reasoning(ReplyPart& part, bool is_last);
    bool read_answer(ReplyPart& part, bool is_last);
    bool read_tagged_call(ReplyPart& part, bool is_last);
    bool add_call(ReplyPart& part, std::string_view text, bool is_bare);
    std::string take(size_t bytes);
    bool enter(State state) { return state_ = state, true; }

    const Json* tools_;
    State state_;
    std::string held_;
    size_t searched_ = 0;  // of `held_`, for the end of a call
    bool has_reasoning_ = false, after_reasoning_ = false, after_call_ = false;
};

}  // namespace llmc
