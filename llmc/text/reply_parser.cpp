#include "llmc/text/reply_parser.h"

#include "llmc/base/error.h"
#include "llmc/text/jinja/characters.h"

namespace llmc {
namespace {

using jinja::skip_spaces;
using jinja::trimmed_size;

constexpr std::string_view kThink = "<think>", kThinkEnd = "</think>", kCall = "<tool_call>", kCallEnd = "</tool_call>",
                           kPythonTag = "<|python_tag|>";

// The length of the text without the start of `tag` that it may end in, and without the white space before that.
size_t size_before_possible(std::string_view text, std::string_view tag) {
    size_t partial = std::min(text.size(), tag.size() - 1);
    while (!ends_with(text, tag.substr(0, partial))) partial--;
    return trimmed_size(text.substr(0, text.size() - partial));
}

// Takes the white space and then `start` from the front of the text, if they are there.
bool consume(std::string_view& text, std::string_view start) {
    const size_t at = skip_spaces(text, 0);
    if (!starts_with(text.substr(at), start)) return false;
    text.remove_prefix(at + start.size());
    return true;
}

std::string_view consume_up_to(std::string_view& text, std::string_view end) {
    const size_t at = text.find(end);
    if (at == std::string::npos) fail("a call is not closed");
    const std::string_view before = text.substr(0, at);
    text.remove_prefix(at + end.size());
    return before;
}

// The member at the end of these keys, or null.
const Json* find_nested(const Json* value, std::initializer_list<std::string_view> keys) {
    for (const std::string_view key : keys) value = value && value->is_object() ? value->find(key) : nullptr;
    return value;
}

const Json* function_named(const Json& tools, const std::string& name) {
    for (const Json& tool : tools.elements()) {
        if (tool.at("function").at("name").string() == name) return &tool.at("function");
    }
    return nullptr;
}

// In tags nothing is quoted, so only the tool's schema tells the string "7" from the number.
Json parameter_value(std::string_view text, const Json* schema) {
    if (starts_with(text, "\n")) text.remove_prefix(1);
    if (ends_with(text, "\n")) text.remove_suffix(1);
    const Json* type = find_nested(schema, {"type"});
    if (!type) type = find_nested(schema, {"anyOf"});
    if (type && type->dump().find("\"string\"") != std::string::npos) return std::string(text);
    if (text == "True" || text == "False" || text == "None") return text == "None" ? Json() : Json(text == "True");
    try {
        return Json::parse(text, "a parameter");
    } catch (const Error&) {
        return std::string(text);
    }
}

// Throws if the text is not a call.
ToolCall parse_call(std::string_view text, const Json& tools) {
    if (!consume(text, "<function=")) {
        const Json call = Json::parse(text, "a call");
        const Json* arguments = call.find("arguments") ? call.find("arguments") : call.find("parameters");
        if (arguments && !arguments->is_object()) arguments->refuse("expected an object");
        return {call.at("name").string(), arguments ? *arguments : Json::object()};
    }
    ToolCall call{std::string(consume_up_to(text, ">")), Json::object()};
    const Json* schemas = find_nested(function_named(tools, call.name), {"parameters", "properties"});
    while (consume(text, "<parameter=")) {
        const std::string name(consume_up_to(text, ">"));
        call.arguments.set(name, parameter_value(consume_up_to(text, "</parameter>"), find_nested(schemas, {name})));
    }
    if (!consume(text, "</function>") || trimmed_size(text) > 0) fail("a call is not closed");
    return call;
}

}  // namespace

bool opens_reasoning(const jinja::Text& prompt) {
    const size_t end = trimmed_size(prompt.bytes);
    return ends_with(std::string_view(prompt.bytes).substr(0, end), kThink) &&
           !(prompt.marks[end - 1] & jinja::kFromInput);
}

std::optional<jinja::Text> call_opening(const std::string& template_source, const std::string& name) {
    const auto has = [&](std::string_view part) { return template_source.find(part) != std::string::npos; };
    const bool in_tags = has(kCall) && has("<parameter="), in_json = has(kCall) && has("\"arguments");
    if (!in_tags && !in_json && !has("\"parameters\": ")) return std::nullopt;
    jinja::Text opening(in_tags ? "<tool_call>\n<function=" : in_json ? "<tool_call>\n{\"name\":" : "{\"name\":");
    if (name.empty()) return opening;
    opening.append(in_tags ? name : " " + Json(name).dump(), jinja::kFromInput);
    opening.append(in_tags ? ">\n" : in_json ? ", \"arguments\":" : ", \"parameters\":");
    return opening;
}

ReplyPart ReplyParser::push(std::string_view piece, bool is_last) {
    held_ += piece;
    ReplyPart part;
    while (advance(part, is_last)) continue;
    return part;
}

std::string ReplyParser::take(size_t bytes) {
    std::string taken = held_.substr(0, bytes);
    held_.erase(0, bytes);
    return taken;
}

bool ReplyParser::advance(ReplyPart& part, bool is_last) {
    if (state_ == State::AnswerStart && after_reasoning_) take(skip_spaces(held_, 0));
    std::string_view visible = std::string_view(held_).substr(skip_spaces(held_, 0));
    switch (state_) {
        case State::Start:
            if (!starts_with(visible, kThink))
                return (is_last || !starts_with(kThink, visible)) && enter(State::AnswerStart);
            take(held_.find(kThink) + kThink.size());
            return enter(State::Reasoning);
        case State::Reasoning: return read_reasoning(part, is_last);
        case State::AnswerStart:
            if (tools_->is_null()) return (is_last || !visible.empty()) && enter(State::Answer);
            if (starts_with(visible, "{") || starts_with(visible, kPythonTag)) return enter(State::BareCall);
            return (is_last || !starts_with(kPythonTag, visible)) && enter(State::Answer);
        case State::Answer: return read_answer(part, is_last);
        case State::TaggedCall: return read_tagged_call(part, is_last);
        case State::BareCall: break;
    }
    if (!is_last) return false;
    consume(visible, kPythonTag);
    return !add_call(part, visible, true) && enter(State::Answer);
}

bool ReplyParser::read_reasoning(ReplyPart& part, bool is_last) {
    if (!has_reasoning_) take(skip_spaces(held_, 0));
    const size_t end = held_.find(kThinkEnd);
    const bool ends = end != std::string::npos || is_last;
    const size_t size = ends ? trimmed_size(held_.substr(0, end)) : size_before_possible(held_, kThinkEnd);
    has_reasoning_ |= size > 0;
    part.reasoning += take(size);
    if (end == std::string::npos) return false;
    take(end - size + kThinkEnd.size());
    after_reasoning_ = true;
    return enter(State::AnswerStart);
}

bool ReplyParser::read_answer(ReplyPart& part, bool is_last) {
    if (const size_t call = tools_->is_null() ? std::string::npos : held_.find(kCall); call != std::string::npos) {
        part.content += take(trimmed_size(held_.substr(0, call)));
        searched_ = 0;
        return enter(State::TaggedCall);
    }
    const size_t size = is_last || tools_->is_null() ? held_.size() : size_before_possible(held_, kCall);
    part.content += take(after_call_ ? std::min(size, trimmed_size(held_)) : size);
    return false;
}

// An argument may itself spell the closing tag, so each one is tried. The last call may lack it.
bool ReplyParser::read_tagged_call(ReplyPart& part, bool is_last) {
    const size_t start = held_.find(kCall) + kCall.size(), end = held_.find(kCallEnd, searched_);
    if (end == std::string::npos && !is_last) return false;
    const bool is_call = add_call(part, std::string_view(held_).substr(0, end).substr(start), false);
    if (end == std::string::npos) {
        if (!is_call) part.content += held_;
        return false;
    }
    searched_ = end + kCallEnd.size();
    if (is_call) take(searched_), enter(State::Answer);
    return true;
}

// Without tags, only a tool's name tells a call from an answer in JSON.
bool ReplyParser::add_call(ReplyPart& part, std::string_view text, bool is_bare) {
    try {
        ToolCall call = parse_call(text, *tools_);
        if (is_bare && !function_named(*tools_, call.name)) return false;
        part.calls.push_back(std::move(call));
        return after_call_ = true;
    } catch (const Error&) {
        return false;
    }
}

}  // namespace llmc
