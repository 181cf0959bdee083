#include "llmc/serve/completions.h"

#include <algorithm>
#include <ctime>
#include <optional>

#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr int kDefaultMaxTokens = 16;  // OpenAI's

int64_t count_characters(const std::string& text) {
    return std::count_if(text.begin(), text.end(), [](char byte) { return !is_utf8_continuation(byte); });
}

// The likeliest tokens, and then the one that stands there if it is not among them.
Json top_logprobs(const Logprobs& position, const Tokenizer& tokenizer) {
    Json top = Json::object();
    const auto add = [&](const Logprobs::Token& token) {
        const std::string name = spelling(token.id, tokenizer);
        top.append(top.find(name) ? name_by_id(token.id) : name, token.logprob);  // two ids may be spelled alike
    };
    std::for_each(position.top.begin(), position.top.end(), add);
    const auto is_own = [&](const Logprobs::Token& token) { return token.id == position.token.id; };
    if (std::none_of(position.top.begin(), position.top.end(), is_own)) add(position.token);
    return top;
}

// How far a choice's text has come.
struct TextOffset {
    int64_t characters = 0;
    Utf8Stream unfinished = Utf8Stream();
};

// The four parallel lists of "logprobs". They are kept as text, since a Json takes several times the memory.
class LogprobLists {
  public:
    LogprobLists(const Tokenizer& tokenizer, TextOffset& offset) : tokenizer_(tokenizer), offset_(offset) {}

    // `position` is null for the first token of a prompt, which nothing predicts.
    void add(int id, const Logprobs* position) {
        push(tokens_, spelling(id, tokenizer_));
        push(own_, position ? Json(position->token.logprob) : Json());
        push(top_, position ? top_logprobs(*position, tokenizer_) : Json());
        push(offsets_, offset_.characters);
        offset_.characters += count_characters(offset_.unfinished.push(bytes_of(id, tokenizer_)));
    }

    bool empty() const { return tokens_.empty(); }
    std::string json() const {
        return R"({"tokens":[)" + tokens_ + R"(],"token_logprobs":[)" + own_ + R"(],"top_logprobs":[)" + top_ +
               R"(],"text_offset":[)" + offsets_ + "]}";
    }

  private:
    static void push(std::string& list, const Json& value) {
        list.append(list.empty() ? "" : ",").append(value.dump());
    }

    const Tokenizer& tokenizer_;
    TextOffset& offset_;
    std::string tokens_, own_, top_, offsets_;
};

class CompletionCodec : public Codec {
  public:
    explicit CompletionCodec(const ServedModel& model) : model_(model), tokenizer_(model.loaded.tokenizer()) {}

    bool read_field(const Json& value, const Json& body, ApiRequest& request) {
        const std::string& name = value.key();
        if (name == "prompt") {
            read_prompts(value, request);
        } else if (name == "logprobs") {
            request.settings.top_logprobs = static_cast<int>(value.integer(0, kMaxLogprobs));
        } else if (name == "echo") {
            echo_ = value.boolean();
        } else if (name == "best_of") {
            require_default(value, value.integer() == 1 || value.integer() == body.integer_or("n", 1));
        } else if (name == "suffix") {
            require_default(value, value.string().empty());
        } else if (name == "messages") {
            value.refuse("/v1/completions has no such field; send it to /v1/chat/completions");
        } else {
            return false;
        }
        return true;
    }

    // Settles what depends on several fields, or on the lack of one.
    void finish_reading(ApiRequest& request) {
        try {
            if (request.prompts.empty()) read_prompt("", request);
        } catch (const Error& error) {
            throw ApiError(400, error.what(), "prompt");
        }
        check_sizes(request, model_.context);
        request.settings.score_prompt = echo_ && request.settings.top_logprobs;
        offsets_.resize(request.choices());
    }

    Json new_heading() const override {
        Json json = Json::object();
        json.set("id", random_id("cmpl-")).set("object", "text_completion");
        return json.set("created", std::time(nullptr)).set("model", model_.name);
    }

    // Every token that `usage` counts has an entry, a drawn end-of-text too, although that is not in the text.
    // lm-evaluation-harness depends on it: it drops the last entry unseen, as that of the one token that it asked for.
    std::string encode(const ApiRequest& request, const ChoicePart& part) override {
        LogprobLists lists(tokenizer_, offsets_[part.index]);
        const std::string text = (part.opening && echo_ ? echo(request, part, lists) : "") + part.text;
        for (const Logprobs& position : part.logprobs) lists.add(position.token.id, &position);
        if (text.empty() && lists.empty() && part.finish == Finish::NotYet) return "";
        return R"({"index":)" + std::to_string(part.index) + R"(,"text":)" + Json(text).dump() + R"(,"logprobs":)" +
               (request.settings.top_logprobs ? lists.json() : "null") + R"(,"finish_reason":)" +
               finish_reason(part.finish).dump() + "}";
    }

  private:
    void read_prompt(const Json& value, ApiRequest& request) {
        if (value.is_string()) {
            request.prompts.push_back(model_.loaded.encode_prompt(value.string()));
            texts_.emplace_back(value.string());
            return;
        }
        if (!value.is_array() || value.elements().empty()) value.refuse("expected a text, or a list of token ids");
        std::vector<int>& ids = request.prompts.emplace_back();
        const int last_id = model_.loaded.config().vocab_size - 1;
        for (const Json& element : value.elements()) ids.push_back(static_cast<int>(element.integer(0, last_id)));
        texts_.emplace_back();
    }

    void read_prompts(const Json& value, ApiRequest& request) {
        if (!value.is_array() || value.elements().empty() || value.elements()[0].is_number()) {
            return read_prompt(value, request);
        }
        if (value.elements().size() > kMaxChoices) value.refuse(format("expected at most %d prompts", kMaxChoices));
        for (const Json& element : value.elements()) read_prompt(element, request);
    }

    // Returns the prompt's text, and adds its tokens to `lists` if they were scored.
    std::string echo(const ApiRequest& request, const ChoicePart& part, LogprobLists& lists) {
        const std::vector<int>& ids = request.prompts[part.index / request.n];
        const std::optional<std::string>& given = texts_[part.index / request.n];
        std::string spelled;
        for (const int id : ids) spelled += bytes_of(id, tokenizer_);
        std::string text = given ? *given : to_valid_utf8(spelled);
        if (!part.prompt_logprobs) return text;

        TextOffset& offset = offsets_[part.index];
        lists.add(ids[0], nullptr);
        // A start token that was put before the text is not in it.
        if (given && tokenizer_.is_special(ids[0]) && !starts_with(text, bytes_of(ids[0], tokenizer_))) offset = {};
        for (const Logprobs& position : *part.prompt_logprobs) lists.add(position.token.id, &position);
        // The tokens may spell another length than the text has: they are normalised, or end within a character.
        offset = {count_characters(text)};
        return text;
    }

    const ServedModel& model_;
    const Tokenizer& tokenizer_;
    std::vector<std::optional<std::string>> texts_;  // of each prompt, unless it came as ids
    bool echo_ = false;
    std::vector<TextOffset> offsets_;  // of each choice
};

}  // namespace

ApiRequest parse_completion_request(const std::string& body, const ServedModel& model) {
    auto codec = std::make_unique<CompletionCodec>(model);
    ApiRequest request;
    request.settings.max_tokens = kDefaultMaxTokens;
    read_fields(body, model, request,
                [&](const Json& field, const Json& all) { return codec->read_field(field, all, request); });
    codec->finish_reading(request);
    request.codec = std::move(codec);
    return request;
}

}  // namespace llmc
