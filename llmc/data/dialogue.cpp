#include "llmc/data/dialogue.h"

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/utf8.h"
#include "llmc/text/conversation.h"

namespace llmc {
namespace {

using Messages = std::vector<Json>;

// A table that holds several kinds of rows leaves the cells of the other kinds empty.
const Json* filled(const Json& row, std::string_view key) {
    const Json* value = row.find(key);
    return value && !(value->is_string() && value->string().empty()) ? value : nullptr;
}

// A cell of CSV holds a list as its JSON.
bool is_list(const Json* value) {
    return value && (value->is_array() || (value->is_string() && starts_with(value->string(), "[{\"")));
}

bool names_field(const ReadingOptions& options) { return options.field != ReadingOptions().field; }
bool is_preference(const Json& row) { return filled(row, "chosen") || filled(row, "rejected"); }
bool is_alpaca(const Json& row) {
    return row.find("instruction") && (filled(row, "instruction") || filled(row, "output"));
}

const Json* message_list(const Json& row) {
    for (const char* key : {"messages", "conversations", "conversation"}) {
        if (const Json* list = filled(row, key)) return list;
    }
    return nullptr;
}

Json message(const char* role, const Json& content) {
    return Json::object().set("role", role).set("content", content.string());
}

// ShareGPT has `from` and `value`, and its own words for the roles.
Json in_openai_form(const Json& given) {
    if (!given.is_object()) given.refuse("expected a message, with a \"role\" and a \"content\"");
    if (given.find("role") || !given.find("from")) return given;
    static constexpr std::pair<const char*, const char*> kRoles[] = {
        {"human", "user"},    {"user", "user"},        {"gpt", "assistant"}, {"assistant", "assistant"},
        {"system", "system"}, {"observation", "tool"}, {"tool", "tool"}};
    const Json &from = given.at("from"), &value = given.at("value");
    if (from.string() == "function_call") {
        const Json call = Json::object().set("type", "function").set("function", unquoted(value));
        return message("assistant", "").set("tool_calls", Json::array().push(call));
    }
    for (const auto& [word, role] : kRoles) {
        if (from.string() == word) return message(role, value).set("weight", given.number_or("weight", 1));
    }
    from.refuse("expected human, gpt, system, function_call or observation");
}

// A list of messages, one message, or the text of one in this role.
void append(Messages& messages, const Json& given, const char* role) {
    if (given.is_object()) return messages.push_back(in_openai_form(given));
    if (role != nullptr && !is_list(&given)) return messages.push_back(message(role, given));
    const Json list = unquoted(given);
    for (const Json& one : list.elements()) messages.push_back(in_openai_form(one));
}

Messages alpaca_prompt(const Json& row) {
    Messages messages;
    const Json history = filled(row, "history") ? unquoted(row.at("history")) : Json::array();
    for (const Json& turn : history.elements()) {
        if (turn.elements().size() != 2) turn.refuse("expected a question and its answer");
        messages.push_back(message("user", turn.elements()[0]));
        messages.push_back(message("assistant", turn.elements()[1]));
    }
    const std::string instruction = row.at("instruction").string(), input = row.string_or("input", "");
    messages.push_back(message("user", instruction + (instruction.empty() || input.empty() ? "" : "\n\n") + input));
    return messages;
}

// What a row gives before its completion, or before its two answers.
Messages prompt_of(const Json& row) {
    if (is_alpaca(row)) return alpaca_prompt(row);
    Messages messages;
    const Json* list = filled(row, "prompt") ? nullptr : message_list(row);
    list ? append(messages, *list, nullptr) : append(messages, row.at("prompt"), "user");
    return messages;
}

// Data sets often list bare functions, where OpenAI's form wraps each.
Json tools_of(const Json& given) {
    Json tools = Json::array();
    const Json list = unquoted(given);
    for (const Json& tool : list.elements()) {
        tools.push(tool.find("function") ? tool : Json::object().set("type", "function").set("function", tool));
    }
    return tools;
}

// The assistant's messages from `first_trained` on are learned, but for those with a weight of 0.
Dialogue make_dialogue(const Json& row, Messages messages, size_t first_trained) {
    if (messages.empty()) fail("%s has no messages", row.where().c_str());
    if (filled(row, "system") && messages[0].string_or("role", "") != "system") {
        messages.insert(messages.begin(), message("system", row.at("system")));
        first_trained++;
    }
    Json fields = Json::object().set("messages", Json::array(messages));
    if (const Json* tools = filled(row, "tools")) fields.set("tools", tools_of(*tools));
    if (const Json* more = filled(row, "chat_template_kwargs")) fields.set(more->key(), unquoted(*more));
    Dialogue dialogue;
    for (const Json& field : fields.members()) read_conversation_field(field, dialogue.conversation);
    for (size_t i = 0; i < messages.size(); i++) {
        // A greeting that opens the conversation follows no prompt, so the model is never asked for it.
        const bool answers = i > 0 && i >= first_trained && messages[i].at("role").string() == "assistant";
        dialogue.trained.push_back(answers && messages[i].number_or("weight", 1) != 0);
    }
    if (std::count(dialogue.trained.begin(), dialogue.trained.end(), true) == 0) {
        fail("%s has no reply of the assistant to learn from", row.where().c_str());
    }
    return dialogue;
}

std::vector<Dialogue> read_preference(const Json& row) {
    Messages chosen, rejected;
    append(chosen, row.at("chosen"), "assistant");
    append(rejected, row.at("rejected"), "assistant");
    // Either both are whole conversations, or both go on from a prompt.
    if (chosen.empty() || chosen[0].string_or("role", "") == "assistant") {
        const Messages prompt = prompt_of(row);
        for (Messages* answer : {&chosen, &rejected}) answer->insert(answer->begin(), prompt.begin(), prompt.end());
    }
    size_t shared = 0;
    while (shared + 1 < std::min(chosen.size(), rejected.size()) && chosen[shared].dump() == rejected[shared].dump())
        shared++;
    return {make_dialogue(row, chosen, shared), make_dialogue(row, rejected, shared)};
}

}  // namespace

const std::vector<std::string>& dialogue_columns() {
    static const std::vector<std::string> names = {"messages", "conversations", "conversation", "instruction",
                                                   "input",    "output",        "history",      "system",
                                                   "chosen",   "rejected",      "tools",        "chat_template_kwargs"};
    return names;
}

bool is_dialogue(const Json& row, const ReadingOptions& options) {
    if (!row.is_object()) return false;
    const bool asked = options.wants_conversations();
    if (names_field(options)) {
        const Json* value = row.find(options.field);
        return is_list(value) && (asked || value->is_array());
    }
    const Json *prompt = row.find("prompt"), *completion = row.find("completion");
    const bool is_pair = prompt && completion && (filled(row, "prompt") || filled(row, "completion"));
    if (is_pair) return asked || prompt->is_array() || completion->is_array();
    if (!asked && row.find(options.field)) return false;
    return message_list(row) || is_preference(row) || is_alpaca(row);
}

bool is_plain_preference(const Json& row, const ReadingOptions& options) {
    if (names_field(options) || options.wants_conversations() || !is_preference(row)) return false;
    const Json& chosen = row.at("chosen");
    return chosen.is_string() && !is_list(&chosen) && !is_list(row.find("prompt")) && !message_list(row) &&
           !is_alpaca(row);
}

std::vector<Dialogue> read_dialogues(const Json& row, const ReadingOptions& options) {
    if (!names_field(options) && is_preference(row)) return read_preference(row);
    Messages messages;
    if (const Json* list = names_field(options) ? &row.at(options.field) : message_list(row)) {
        append(messages, *list, nullptr);
        return {make_dialogue(row, messages, 0)};
    }
    messages = prompt_of(row);
    const size_t prompt_size = messages.size();
    append(messages, row.at(is_alpaca(row) ? "output" : "completion"), "assistant");
    return {make_dialogue(row, messages, prompt_size)};
}

}  // namespace llmc
