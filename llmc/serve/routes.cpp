#include "llmc/serve/routes.h"

#include <ctime>

#include "llmc/base/notice.h"
#include "llmc/io/utf8.h"
#include "llmc/serve/chat_completions.h"
#include "llmc/serve/completions.h"

// Paths are from the checkout's root, where the compiler runs.
asm(R"(
    .pushsection .rodata
llmx_chat_html:
    .incbin "llmc/serve/chat_page.html"
    .byte 0
llmx_chat_js:
    .incbin "llmc/serve/chat_page.js"
    .byte 0
    .popsection
)");
extern "C" __attribute__((visibility("hidden"))) const char llmx_chat_html[], llmx_chat_js[];

namespace llmc {
namespace {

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

// The policy lets the page run only its own script and reach only this server, whatever got into it.
void show_page(HttpExchange& exchange, const char* text, const char* content_type) {
    require_method(exchange, "GET");
    exchange.add_header("Content-Security-Policy",
                        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
                        "frame-ancestors 'none'");
    exchange.respond_as(content_type, 200, text);
}

// Leaves `exchange` where it is if it throws.
void dispatch(std::unique_ptr<HttpExchange>& exchange, const ServedModel& model, const Access& access,
              Scheduler& scheduler) {
    const std::string path = exchange->path, models = "/v1/models";
    const auto show = [&](const Json& json) {
        require_method(*exchange, "GET");
        exchange->respond(200, json.dump());
    };
    scheduler.drop_abandoned();  // so that they take no room from this request
    if (access.add_cors_headers(*exchange)) return exchange->respond_as("text/plain", 204, "");
    if (path == "/health") return show(load_of(scheduler));
    access.check_sender(*exchange);
    if (path == "/") return show_page(*exchange, llmx_chat_html, "text/html; charset=utf-8");
    if (path == "/chat.js") return show_page(*exchange, llmx_chat_js, "text/javascript; charset=utf-8");
    access.check_key(*exchange);

    if (path == "/v1/completions" || path == "/v1/chat/completions") {
        require_method(*exchange, "POST");
        const auto parse = path == "/v1/completions" ? parse_completion_request : parse_chat_request;
        ApiRequest request = parse(exchange->take_body(), model);
        scheduler.check_room(request);
        scheduler.add(std::move(request), std::move(exchange));
    } else if (path == "/metrics") {
        require_method(*exchange, "GET");
        exchange->respond_as("text/plain; version=0.0.4; charset=utf-8", 200, scheduler.metrics_text());
    } else if (path == models) {
        show(Json::object().set("object", "list").set("data", Json::array().push(describe(model))));
    } else if (starts_with(path, models + "/")) {
        check_model_name(path.substr(models.size() + 1), model);
        show(describe(model));
    } else {
        throw ApiError(404, "there is no " + quote(path) +
                                "; this server has /v1/chat/completions, /v1/completions, /v1/models, /metrics, "
                                "/health and a page at /");
    }
}

}  // namespace

void route(std::unique_ptr<HttpExchange> exchange, const ServedModel& model, const Access& access,
           Scheduler& scheduler) {
    const auto refuse = [&](const ApiError& error) {
        notice("refused with %d: %s", error.status, error.what());
        scheduler.count_refusal();
        if (!exchange) return;
        if (error.status == 429) exchange->add_header("Retry-After", "1");
        exchange->respond(error.status, error.json());
    };
    try {
        dispatch(exchange, model, access, scheduler);
    } catch (const std::exception& error) {
        refuse(as_api_error(error));
    }
}

}  // namespace llmc
