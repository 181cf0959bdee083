#include "llmc/serve/api_request.h"

#include <algorithm>
#include <random>

#include "llmc/base/notice.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr int kBadRequest = 400;

unsigned random_word() {
    static std::random_device source;  // opening one takes tens of microseconds in a virtual machine
    return source();
}

float number_within(const Json& value, double least, double most) {
    if (value.number() < least || value.number() > most) value.refuse(format("expected %g to %g", least, most));
    return static_cast<float>(value.number());
}

std::vector<std::string> read_stops(const Json& value) {
    std::vector<std::string> stops;
    const auto add = [&](const Json& stop) {
        if (stop.string().size() > kMaxStopBytes) stop.refuse(format("expected at most %d bytes", kMaxStopBytes));
        if (!stop.string().empty()) stops.push_back(stop.string());
    };
    if (value.is_array()) {
        for (const Json& stop : value.elements()) add(stop);
    } else {
        add(value);
    }
    if (stops.size() > kMaxStops) value.refuse(format("expected at most %d stop strings", kMaxStops));
    return stops;
}

// False if it is not one of them.
bool read_common_field(const Json& value, const ServedModel& model, ApiRequest& request) {
    const std::string& name = value.key();
    SamplingRule& rule = request.settings.rule;
    if (name == "max_tokens") {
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
    } else if (name == "stream") {
        request.stream = value.boolean();
    } else if (name == "stream_options") {
        request.stream_usage = value.boolean_or("include_usage", false);
    } else if (name == "model") {
        check_model_name(value.string(), model);
    } else {
        return name == "user" || request.settings.processors.read(name, value, model.loaded.config().vocab_size);
    }
    return true;
}

}  // namespace

std::string ApiError::json() const {
    const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
    Json error = Json::object();
    error.set("message", what()).set("type", status >= 500 ? "server_error" : "invalid_request_error");
    error.set("param", or_null(param)).set("code", or_null(code));
    return Json::object().set("error", error).dump();
}

ApiError as_api_error(const std::exception& error) {
    if (const auto* refusal = dynamic_cast<const ApiError*>(&error)) return *refusal;
    if (dynamic_cast<const std::bad_alloc*>(&error)) return {503, "the server ran out of memory for this request"};
    return {500, error.what()};
}

void check_model_name(const std::string& name, const ServedModel& model) {
    if (name == model.name) return;
    throw ApiError(404, "there is no model " + quote(name) + "; this server has " + Json(model.name).dump(), "model",
                   "model_not_found");
}

int64_t ApiRequest::prompt_tokens() const {
    int64_t count = 0;
    for (const std::vector<int>& prompt : prompts) count += static_cast<int64_t>(prompt.size());
    return count;
}

// A choice's draws depend on its place among the n alone, so a prompt gets in a list what it gets by itself.
Request ApiRequest::for_choice(int index) const {
    Request request = settings;
    request.prompt = prompts[index / n];
    request.rule.rng = rng_from_seed(index % n == 0 ? seed : rng_from_seed(seed) + index % n);
    request.score_prompt = settings.score_prompt && index % n == 0;  // once for all of its choices
    return request;
}

void read_fields(const std::string& body, const ServedModel& model, ApiRequest& request, const FieldReader& read_own) {
    if (body.size() > kMaxBodyBytes) {
        throw ApiError(413, format("the body has %zu bytes, and the most is %zu", body.size(), kMaxBodyBytes));
    }
    request.settings.stop_tokens = model.loaded.stop_tokens();
    request.seed = random_word();
    constexpr size_t kMaxLoggedBytes = 300;
    std::string field, ignored;
    try {
        const Json json = Json::parse(body, "the request");
        for (const Json& member : json.members()) {
            field = member.key();
            if (member.is_null() || read_common_field(member, model, request) || read_own(member, json)) continue;
            if (ignored.size() < kMaxLoggedBytes) ignored += (ignored.empty() ? "" : ", ") + quote(field);
        }
    } catch (const ApiError&) {
        throw;
    } catch (const Error& error) {
        throw ApiError(kBadRequest, error.what(), field);
    }
    if (!ignored.empty()) notice("ignored the unknown fields %s", ignored.c_str());
}

void require_default(const Json& field, bool has_default) {
    if (!has_default) field.refuse("this server does not implement it");
}

void check_sizes(const ApiRequest& request, int context) {
    if (request.choices() > kMaxChoices) {
        throw ApiError(kBadRequest,
                       format("the prompts times n are %d, and the most is %d", request.choices(), kMaxChoices), "n");
    }
    for (const std::vector<int>& prompt : request.prompts) {
        if (prompt.size() + request.settings.max_tokens <= static_cast<size_t>(context)) continue;
        throw ApiError(kBadRequest,
                       format("the prompt's %zu tokens and max_tokens of %d are more than the context of %d tokens",
                              prompt.size(), request.settings.max_tokens, context),
                       "max_tokens", "context_length_exceeded");
    }
}

std::string random_id(const char* prefix) { return format("%s%08x%08x", prefix, random_word(), random_word()); }

Json finish_reason(Finish finish) {
    switch (finish) {
        case Finish::NotYet: break;
        case Finish::EndOfText:
        case Finish::StopString: return "stop";
        case Finish::MaxTokens:
        case Finish::ContextFull: return "length";
    }
    return {};
}

std::string bytes_of(int id, const Tokenizer& tokenizer) {
    return id < tokenizer.vocab_size() ? tokenizer.token_bytes(id) : "";
}

std::string name_by_id(int id) { return format("token_id:%d", id); }

std::string spelling(int id, const Tokenizer& tokenizer) {
    if (id >= tokenizer.vocab_size()) return name_by_id(id);
    const std::string& bytes = tokenizer.token_bytes(id);
    if (valid_utf8_length(bytes) == bytes.size()) return bytes;
    std::string escaped = "bytes:";
    for (const unsigned char byte : bytes) escaped += format("\\x%02x", byte);
    return escaped;
}

}  // namespace llmc
