#include "llmc/serve/api_request.h"

#include <algorithm>
#include <random>

#include "llmc/io/json.h"

namespace llmc {
namespace {

constexpr int kBadRequest = 400;

float number_within(const Json& value, double least, double most) {
    if (value.number() < least || value.number() > most) value.refuse(format("expected %g to %g", least, most));
    return static_cast<float>(value.number());
}

ApiRequest::Prompt read_prompt(const Json& value, const LoadedModel& model) {
    if (value.is_string()) return {value.string(), model.encode_prompt(value.string())};
    if (!value.is_array() || value.elements().empty()) value.refuse("expected a text, or a list of token ids");
    ApiRequest::Prompt prompt;
    for (const Json& element : value.elements()) {
        const auto id = static_cast<int>(element.integer(0, model.config().vocab_size - 1));
        prompt.ids.push_back(id);
        if (id < model.tokenizer().vocab_size()) prompt.text += model.tokenizer().token_bytes(id);
    }
    prompt.text = to_valid_utf8(prompt.text);
    return prompt;
}

std::vector<ApiRequest::Prompt> read_prompts(const Json& value, const LoadedModel& model) {
    if (!value.is_array() || value.elements().empty() || value.elements()[0].is_number()) {
        return {read_prompt(value, model)};
    }
    if (value.elements().size() > kMaxChoices) value.refuse(format("expected at most %d prompts", kMaxChoices));
    std::vector<ApiRequest::Prompt> prompts;
    for (const Json& element : value.elements()) prompts.push_back(read_prompt(element, model));
    return prompts;
}

std::vector<std::string> read_stops(const Json& value) {
    std::vector<std::string> stops;
    for (const Json& stop : value.is_array() ? value.elements() : std::vector<Json>{value}) {
        if (stop.string().size() > kMaxStopBytes) stop.refuse(format("expected at most %d bytes", kMaxStopBytes));
        if (!stop.string().empty()) stops.push_back(stop.string());
    }
    if (stops.size() > kMaxStops) value.refuse(format("expected at most %d stop strings", kMaxStops));
    return stops;
}

void read_field(const Json& value, const Json& body, const ServedModel& model, ApiRequest& request) {
    const std::string& name = value.key();
    SamplingRule& rule = request.settings.rule;
    const auto require_default = [&](bool holds) {
        if (!holds) value.refuse("this server does not implement it");
    };
    if (name == "prompt") {
        request.prompts = read_prompts(value, model.loaded);
    } else if (name == "max_tokens") {
        request.settings.max_tokens = static_cast<int>(value.integer(0, INT32_MAX));
    } else if (name == "temperature") {
        rule.temperature = number_within(value, 0, 2);
    } else if (name == "top_p") {
        rule.top_p = std::max(number_within(value, 0, 1), 1e-9f);
    } else if (name == "top_k") {
        rule.top_k = static_cast<int>(std::max<int64_t>(value.integer(-1, INT32_MAX), 0));
    } else if (name == "seed") {
        request.seed = value.integer();
    } else if (name == "stop") {
        request.settings.stop_strings = read_stops(value);
    } else if (name == "ignore_eos") {
        if (value.boolean()) request.settings.stop_tokens.clear();
    } else if (name == "n") {
        request.n = static_cast<int>(value.integer(1, kMaxChoices));
    } else if (name == "logprobs") {
        request.logprobs = static_cast<int>(value.integer(0, kMaxLogprobs));
    } else if (name == "echo") {
        request.echo = value.boolean();
    } else if (name == "stream") {
        request.stream = value.boolean();
    } else if (name == "stream_options") {
        request.stream_usage = value.boolean_or("include_usage", false);
    } else if (name == "best_of") {
        require_default(value.integer() == 1 || value.integer() == body.integer_or("n", 1));
    } else if (name == "presence_penalty" || name == "frequency_penalty") {
        require_default(value.number() == 0);
    } else if (name == "logit_bias") {
        require_default(value.members().empty());
    } else if (name == "suffix") {
        require_default(value.string().empty());
    } else if (name == "model") {
        check_model_name(value.string(), model);
    } else if (name != "user") {
        value.refuse("/v1/completions has no such field");
    }
}

void check_sizes(const ApiRequest& request, int context) {
    if (request.choices() > kMaxChoices) {
        throw ApiError(kBadRequest,
                       format("the prompts times n are %d, and the most is %d", request.choices(), kMaxChoices), "n");
    }
    for (const ApiRequest::Prompt& prompt : request.prompts) {
        if (prompt.ids.size() + request.settings.max_tokens <= static_cast<size_t>(context)) continue;
        throw ApiError(kBadRequest,
                       format("the prompt's %zu tokens and max_tokens of %d are more than the context of %d tokens",
                              prompt.ids.size(), request.settings.max_tokens, context),
                       "max_tokens", "context_length_exceeded");
    }
}

}  // namespace

std::string ApiError::json() const {
    const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
    Json error = Json::object();
    error.set("message", what()).set("type", status >= 500 ? "server_error" : "invalid_request_error");
    error.set("param", or_null(param)).set("code", or_null(code));
    return Json::object().set("error", error).dump();
}

// A choice's draws depend on its place among the n alone, so a prompt gets in a list what it gets by itself.
Request ApiRequest::for_choice(int index) const {
    Request request = settings;
    request.prompt = prompts[index / n].ids;
    request.rule.rng = rng_from_seed(index % n == 0 ? seed : rng_from_seed(seed) + index % n);
    request.keep_logits = logprobs.has_value();
    return request;
}

void check_model_name(const std::string& name, const ServedModel& model) {
    if (name == model.name) return;
    throw ApiError(404, "there is no model " + quote(name) + "; this server has " + Json(model.name).dump(), "model",
                   "model_not_found");
}

ApiRequest parse_api_request(const std::string& body, const ServedModel& model) {
    if (body.size() > kMaxBodyBytes) {
        throw ApiError(413, format("the body has %zu bytes, and the most is %zu", body.size(), kMaxBodyBytes));
    }
    ApiRequest request;
    request.settings.max_tokens = 16;  // OpenAI's default
    request.settings.stop_tokens = model.loaded.stop_tokens();
    request.seed = std::random_device()();
    std::string field;
    try {
        const Json json = Json::parse(body, "the request");
        for (const Json& member : json.members()) {
            field = member.key();
            if (!member.is_null()) read_field(member, json, model, request);
        }
        field = "prompt";
        if (request.prompts.empty()) request.prompts.push_back({"", model.loaded.encode_prompt("")});
    } catch (const ApiError&) {
        throw;
    } catch (const Error& error) {
        throw ApiError(kBadRequest, error.what(), field);
    }
    check_sizes(request, model.context);
    return request;
}

}  // namespace llmc
