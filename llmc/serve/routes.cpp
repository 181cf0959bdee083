#include "llmc/serve/routes.h"

#include <strings.h>

#include <ctime>

#include "llmc/io/notice.h"
#include "llmc/io/utf8.h"
#include "llmc/serve/completions.h"

namespace llmc {
namespace {

// In a time that does not tell how much of a guess was right.
bool is_same_secret(const std::string& guess, const std::string& secret) {
    size_t difference = guess.size() ^ secret.size();
    for (size_t i = 0; i < guess.size(); i++)
        difference |= static_cast<unsigned char>(guess[i] ^ secret[i % secret.size()]);
    return difference == 0;
}

void check_key(HttpExchange& exchange, const std::string& api_key) {
    const std::string given = exchange.header("Authorization"), scheme = "Bearer ";
    const bool is_bearer = ::strncasecmp(given.c_str(), scheme.c_str(), scheme.size()) == 0;
    if (is_bearer && is_same_secret(given.substr(scheme.size()), api_key)) return;
    exchange.add_header("WWW-Authenticate", "Bearer");
    throw ApiError(401, is_bearer ? "the API key is wrong" : "this server needs the header Authorization: Bearer KEY",
                   "", "invalid_api_key");
}

// Any web page that the user visits can make their browser send to loopback, directly or under a name of its own.
void check_local(const HttpExchange& exchange) {
    for (const char* name : {"Host", "Origin"}) {
        const std::string value = exchange.header(name);
        const size_t scheme = value.find("://");
        if (value.empty() || names_loopback(scheme == std::string::npos ? value : value.substr(scheme + 3))) continue;
        throw ApiError(403, format("%s is %s; without an API key, this server answers only to localhost", name,
                                   quote(value).c_str()));
    }
}

void require_method(HttpExchange& exchange, const std::string& method) {
    if (exchange.method == method || (method == "GET" && exchange.method == "HEAD")) return;
    exchange.add_header("Allow", method.c_str());
    throw ApiError(405, quote(exchange.path) + " takes " + method);
}

Json describe(const ServedModel& model) {
    static const int64_t first_asked = std::time(nullptr);
    Json json = Json::object();
    json.set("id", model.name).set("object", "model").set("created", first_asked).set("owned_by", "llmx");
    return json.set("max_model_len", model.context);
}

Json load_of(const Scheduler& scheduler) {
    Json json = Json::object();
    return json.set("slots", scheduler.slots()).set("running", scheduler.running()).set("waiting", scheduler.waiting());
}

// Leaves `exchange` where it is if it throws.
void dispatch(std::unique_ptr<HttpExchange>& exchange, const ServedModel& model, const std::string& api_key,
              Scheduler& scheduler) {
    const std::string path = exchange->path, models = "/v1/models";
    const auto show = [&](const Json& json) {
        require_method(*exchange, "GET");
        exchange->respond(200, json.dump());
    };
    scheduler.drop_abandoned();  // so that they take no room from this request
    if (path == "/health") return show(load_of(scheduler));
    api_key.empty() ? check_local(*exchange) : check_key(*exchange, api_key);

    if (path == "/v1/completions") {
        require_method(*exchange, "POST");
        ApiRequest request = parse_completion_request(exchange->take_body(), model);
        scheduler.check_room(request);
        scheduler.add(std::move(request), std::move(exchange));
    } else if (path == models) {
        show(Json::object().set("object", "list").set("data", Json::array().push(describe(model))));
    } else if (starts_with(path, models + "/")) {
        check_model_name(path.substr(models.size() + 1), model);
        show(describe(model));
    } else {
        throw ApiError(404, "there is no " + quote(path) + "; this server has /v1/completions, /v1/models and /health");
    }
}

}  // namespace

void route(std::unique_ptr<HttpExchange> exchange, const ServedModel& model, const std::string& api_key,
           Scheduler& scheduler) {
    const auto refuse = [&](const ApiError& error) {
        notice("refused with %d: %s", error.status, error.what());
        if (!exchange) return;
        if (error.status == 429) exchange->add_header("Retry-After", "1");
        exchange->respond(error.status, error.json());
    };
    try {
        dispatch(exchange, model, api_key, scheduler);
    } catch (const std::exception& error) {
        refuse(as_api_error(error));
    }
}

}  // namespace llmc
