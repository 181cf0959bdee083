#include "llmc/serve/chat_completions.h"

#include <algorithm>
#include <ctime>
#include <optional>
#include <utility>

#include "llmc/base/notice.h"
#include "llmc/text/conversation.h"
#include "llmc/text/reply_parser.h"

namespace llmc {
namespace {

constexpr int kNoLimit = -1;

// The members of one token's entry, without their braces.
std::string token_members(const Logprobs::Token& token, const Tokenizer& tokenizer) {
    std::string bytes;
    for (const unsigned char byte : bytes_of(token.id, tokenizer))
        bytes += (bytes.empty() ? "" : ",") + std::to_string(byte);
    return R"("token":)" + Json(spelling(token.id, tokenizer)).dump() + R"(,"logprob":)" + Json(token.logprob).dump() +
           R"(,"bytes":[)" + bytes + "]";
}

// It is built as text, since a Json takes several times the memory.
std::string logprobs_json(const std::vector<Logprobs>& positions, const Tokenizer& tokenizer) {
    std::string json = R"({"content":[)";
    for (const Logprobs& position : positions) {
        json += (&position == positions.data() ? "{" : ",{") + token_members(position.token, tokenizer);
        json += R"(,"top_logprobs":[)";
        for (const Logprobs::Token& token : position.top) {
            json += (&token == position.top.data() ? "{" : ",{") + token_members(token, tokenizer) + "}";
        }
        json += "]}";
    }
    return json + "]}";
}

class ChatCodec : public Codec {
  public:
    explicit ChatCodec(const ServedModel& model) : model_(model) {}

    bool read_field(const Json& value, const Json& body, ApiRequest& request) {
        const std::string& name = value.key();
        if (name == "max_completion_tokens") {
            max_completion_tokens_ = static_cast<int>(value.integer(0, INT32_MAX));
        } else if (name == "logprobs") {
            const auto top = static_cast<int>(body.integer_or("top_logprobs", 0, 0, kMaxLogprobs));
            if (value.boolean()) request.settings.top_logprobs = top;
        } else if (name == "top_logprobs") {
            if (value.integer() != 0 && !body.boolean_or("logprobs", false))
                value.refuse("it needs logprobs to be true");
        } else if (name == "tool_choice") {
            read_tool_choice(value);
        } else if (name == "parallel_tool_calls") {
            one_call_ = !value.boolean();
        } else if (name == "response_format") {
            require_default(value, value.at("type").string() == "text");
        } else if (name == "functions") {
            if (!value.elements().empty()) value.refuse("give them as tools");
        } else {
            return read_conversation_field(value, conversation_);
        }
        return true;
    }

    // Settles what depends on several fields, or on the lack of one.
    void finish_reading(ApiRequest& request) {
        if (conversation_.messages.elements().empty()) throw ApiError(400, "the request has no messages", "messages");
        if (forbids_calls_) conversation_.tools = Json();
        if (!conversation_.tools.is_null() && model_.chat->source(conversation_).find("tools") == std::string::npos) {
            notice("ignored the tools, for which this model's chat template has no place");
        }
        jinja::Text prompt;
        try {
            prompt = model_.chat->render(conversation_);
            if (required_tool_) open_call(prompt);
            request.prompts = {model_.chat->encode(prompt)};
            Request probe;
            probe.prompt = request.prompts[0];
            check_request(probe, model_.loaded.config(), INT32_MAX);
        } catch (const ApiError&) {
            throw;
        } catch (const Error& error) {
            throw ApiError(400, error.what(), "messages");
        }
        const int room = model_.context - static_cast<int>(request.prompts[0].size());
        if (room <= 0) {
            throw ApiError(400,
                           format("the messages take %zu tokens, which leaves no room in the context of %d tokens",
                                  request.prompts[0].size(), model_.context),
                           "messages", "context_length_exceeded");
        }
        int& most = request.settings.max_tokens;
        most = max_completion_tokens_.value_or(most == kNoLimit ? room : most);
        check_sizes(request, model_.context);
        streams_ = request.stream;
        choices_.assign(request.choices(), {ReplyParser(conversation_.tools, opens_reasoning(prompt)), call_opening_});
    }

    Json new_heading() const override {
        Json json = Json::object();
        json.set("id", random_id("chatcmpl-")).set("object", streams_ ? "chat.completion.chunk" : "chat.completion");
        return json.set("created", std::time(nullptr)).set("model", model_.name);
    }

    // A stream's deltas add up to the whole answer's message. A call goes out in one delta, once it is known to be one.
    std::string encode(const ApiRequest& request, const ChoicePart& part) override {
        Choice& choice = choices_[part.index];
        const bool ends = part.finish != Finish::NotYet;
        const ReplyPart reply = choice.parser.push(std::exchange(choice.unread, "") + part.text, ends);
        Json calls = Json::array();
        for (const ToolCall& call : reply.calls) {
            if (!one_call_ || choice.calls == 0) calls.push(call_json(call, choice.calls++));
        }

        Json message = Json::object();
        if (part.opening) message.set("role", "assistant").set("content", calls.elements().empty() ? Json("") : Json());
        if (!reply.content.empty()) message.set("content", reply.content);
        if (!reply.reasoning.empty()) message.set("reasoning_content", reply.reasoning);
        if (!calls.elements().empty()) message.set("tool_calls", calls);
        if (message.members().empty() && part.logprobs.empty() && !ends) return "";

        const bool scores = request.settings.top_logprobs && (!streams_ || !part.logprobs.empty());
        const bool called = choice.calls > 0 && (part.finish == Finish::EndOfText || part.finish == Finish::StopString);
        return R"({"index":)" + std::to_string(part.index) + (streams_ ? R"(,"delta":)" : R"(,"message":)") +
               message.dump() + R"(,"logprobs":)" +
               (scores ? logprobs_json(part.logprobs, model_.loaded.tokenizer()) : "null") + R"(,"finish_reason":)" +
               (called ? Json("tool_calls") : finish_reason(part.finish)).dump() + "}";
    }

  private:
    struct Choice {
        ReplyParser parser;
        std::string unread;  // what the prompt holds of the reply
        int calls = 0;
    };

    void read_tool_choice(const Json& value) {
        if (value.is_object()) {
            required_tool_ = value.at("function").at("name").string();
        } else if (value.string() == "required") {
            required_tool_ = "";
        } else if (value.string() != "auto" && !(forbids_calls_ = value.string() == "none")) {
            value.refuse("expected auto, none, required, or a function");
        }
    }

    // Sampling is not constrained. The prompt is made to end within a call, whose arguments are left to the model.
    void open_call(jinja::Text& prompt) {
        const auto refusal = [](const std::string& why) { return ApiError(400, "tool_choice " + why, "tool_choice"); };
        if (conversation_.tools.is_null()) throw refusal("needs some tools");
        std::vector<std::string> names;
        for (const Json& tool : conversation_.tools.elements())
            names.push_back(tool.at("function").at("name").string());
        const std::string& name = required_tool_->empty() && names.size() == 1 ? names[0] : *required_tool_;
        if (!name.empty() && std::find(names.begin(), names.end(), name) == names.end()) {
            throw refusal("names " + quote(name) + ", which is not among the tools");
        }
        const std::optional<jinja::Text> opening = call_opening(model_.chat->source(conversation_), name);
        if (!opening) throw refusal("cannot be enforced, as the chat template has neither Qwen's nor Llama 3's calls");
        if (opens_reasoning(prompt)) prompt.append("\n</think>\n\n");
        prompt.append(*opening);
        call_opening_ = opening->bytes;
    }

    Json call_json(const ToolCall& call, int index) const {
        Json json = Json::object();
        if (streams_) json.set("index", index);
        json.set("id", random_id("call_")).set("type", "function");
        return json.set("function", Json::object().set("name", call.name).set("arguments", call.arguments.dump()));
    }

    const ServedModel& model_;
    Conversation conversation_;
    std::optional<int> max_completion_tokens_;
    std::optional<std::string> required_tool_;  // empty: any
    std::string call_opening_;
    bool forbids_calls_ = false, one_call_ = false, streams_ = false;
    std::vector<Choice> choices_;
};

}  // namespace

ApiRequest parse_chat_request(const std::string& body, const ServedModel& model) {
    if (!model.chat) throw ApiError(400, model.why_no_chat, "model");
    auto codec = std::make_unique<ChatCodec>(model);
    ApiRequest request;
    request.settings = model.loaded.chat_settings({});
    request.settings.max_tokens = kNoLimit;
    read_fields(body, model, request,
                [&](const Json& field, const Json& all) { return codec->read_field(field, all, request); });
    codec->finish_reading(request);
    request.codec = std::move(codec);
    return request;
}

}  // namespace llmc
