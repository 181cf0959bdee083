#include "llmc/text/conversation.h"

#include "llmc/base/error.h"
#include "llmc/io/text_input.h"

namespace llmc {
namespace {

// Most templates take only a string, and add it to others without looking whether there is one.
std::string text_of(const Json* content) {
    if (!content || content->is_string()) return content ? content->string() : "";
    if (!content->is_array()) content->refuse("expected a text, or a list of text parts");
    std::string text;
    for (const Json& part : content->elements()) {
        if (part.string_or("type", "text") != "text") part.at("type").refuse("llmx's models take only text");
        text += (&part == content->elements().data() ? "" : "\n") + part.at("text").string();
    }
    return text;
}

// The arguments travel as a string of JSON, and templates expect the object.
Json read_call(const Json& call) {
    Json function = call.at("function");
    function.at("name").string();
    const Json* given = call.at("function").find("arguments");
    Json arguments = given ? *given : Json("");
    if (arguments.is_string()) {
        arguments = arguments.string().empty() ? Json::object() : Json::parse(given->string(), given->where());
    }
    if (!arguments.is_object()) given->refuse("expected a JSON object");
    return Json(call).set("function", function.set("arguments", arguments));
}

Json read_message(const Json& given) {
    const std::string& role = given.at("role").string();
    // An assistant may only call tools, and a tool may have nothing to say. Elsewhere the key is probably misspelled.
    if (role != "assistant" && role != "tool" && !given.find("content"))
        given.refuse("expected it to have a \"content\"");
    Json message = given;
    message.set("role", role == "developer" ? "system" : role).set("content", text_of(given.find("content")));
    if (const Json* calls = given.find("tool_calls")) {
        Json read = Json::array();
        for (const Json& call : calls->elements()) read.push(read_call(call));
        message.set("tool_calls", calls->elements().empty() ? Json() : read);  // some templates look only for the key
    }
    return message;
}

Json read_messages(const Json& given) {
    if (given.elements().empty()) given.refuse("expected at least one message");
    Json messages = Json::array();
    for (const Json& message : given.elements()) messages.push(read_message(message));
    return messages;
}

Json read_tools(const Json& given) {
    for (const Json& tool : given.elements()) {
        if (tool.string_or("type", "function") != "function") tool.at("type").refuse("expected \"function\"");
        const Json& name = tool.at("function").at("name");
        if (name.string().empty()) name.refuse("expected a name");
    }
    return given.elements().empty() ? Json() : given;
}

}  // namespace

bool read_conversation_field(const Json& field, Conversation& conversation) {
    if (field.key() == "messages") {
        conversation.messages = read_messages(field);
    } else if (field.key() == "tools") {
        conversation.tools = read_tools(field);
    } else if (field.key() == "chat_template_kwargs") {
        for (const Json& variable : field.members()) conversation.variables.append(variable.key(), variable);
    } else {
        return false;
    }
    return true;
}

Conversation read_conversation(const Json& given) {
    if (!given.is_object()) return {read_messages(given)};
    Conversation conversation{read_messages(given.at("messages"))};
    for (const char* key : {"tools", "chat_template_kwargs"}) {
        if (const Json* field = given.find(key)) read_conversation_field(*field, conversation);
    }
    return conversation;
}

Conversation read_conversation_file(const std::string& path) {
    return read_conversation(Json::parse(read_text(path), path == "-" ? "stdin" : path));
}

}  // namespace llmc
