// llmx serve: OpenAI's chat and completions APIs over one model.
#include <algorithm>
#include <optional>

#include "llmc/base/notice.h"
#include "llmc/io/standard_streams.h"
#include "llmc/serve/routes.h"
#include "llmc/text/chat_template.h"
#include "llmc/text/tokenizer_config.h"
#include "tools/engine/commands.h"

namespace llmc {
namespace {

constexpr const char* kUsage = R"(usage: llmx serve --model NAME [--device cpu|cuda] [options]

Answers OpenAI's /v1/chat/completions, /v1/completions and /v1/models, and batches requests as they arrive.
A page at / chats with the model.)";
// The rows of a pass. A GPU needs 1,000 or more to multiply at full speed, and a CPU a few dozen. Not tuned beyond
// that: more makes the streams wait longer while prompts are read.
constexpr int kGpuBatchTokens = 2048, kCpuBatchTokens = 128;

struct Options {
    ModelFlags model;
    std::string name, host = "127.0.0.1", chat_template;
    Access access;
    int port = 8000, batch = 0, queue = 256, context = 0, batch_tokens = 0, cache_tokens = 0;
};

bool parse(const std::vector<std::string>& arguments, Options& o) {
    CommandLine flags(kUsage);
    o.model.declare(flags);
    flags.text("--name", "NAME", "what clients call the model, if not what --model says", o.name);
    flags.text("--chat-template", "FILE", "a Jinja template to use instead of the model's own", o.chat_template);
    flags.section("Network");
    flags.text("--host", "ADDRESS", "where to listen; any but loopback needs an API key", o.host);
    flags.integer("--port", "0 takes a free one", o.port, 0, 65535);
    flags.text("--api-key", "KEY", "what clients must send; LLMX_API_KEY keeps it out of the process list",
               o.access.api_key);
    flags.custom("--allow-origin", "ORIGIN", "let this site's pages use the server (CORS); may be repeated", "",
                 [&](const auto& flag, const auto& origin) { o.access.allow_origin(flag, origin); });
    flags.on_repeat(CommandLine::Repeat::kAdds, {"--allow-origin"});
    flags.section("Limits");
    flags.integer("-b --batch", "completions to run at once; 0 chooses", o.batch, 0, 4096);
    flags.integer("--queue", "completions that may wait for those", o.queue, 0, 65536);
    flags.integer("--context", "tokens of a prompt and its completion; 0: the model's, if the cache holds that",
                  o.context, 0);
    flags.integer("--cache-tokens", "tokens in the KV cache, which all requests share; 0 chooses", o.cache_tokens, 0);
    flags.integer("--batch-tokens", "tokens in one pass, of prompts and completions; 0 chooses", o.batch_tokens, 0,
                  16384);
    if (!flags.parse(arguments)) return false;

    if (o.name.empty()) o.name = o.model.model;
    if (flags.given("--api-key") && o.access.api_key.empty()) fail("--api-key is empty");
    if (const char* key = std::getenv("LLMX_API_KEY"); key && o.access.api_key.empty()) o.access.api_key = key;
    if (std::any_of(o.access.api_key.begin(), o.access.api_key.end(),
                    [](unsigned char c) { return c <= ' ' || c > '~'; })) {
        fail("the API key must be printable ASCII with no space, or clients could not send it");
    }
    return true;
}

DecoderPlan plan_for(const Options& o, const ModelConfig& config) {
    if (o.context > config.max_seq_len) fail("--context %d is more than the model's %d", o.context, config.max_seq_len);
    if (o.cache_tokens > 0 && o.cache_tokens < o.context) {
        fail("--cache-tokens %d is less than --context %d", o.cache_tokens, o.context);
    }
    const bool on_gpu = device::info().backend != "cpu";
    DecoderPlan plan{o.batch > 0 ? o.batch : on_gpu ? 64 : 32, o.context > 0 ? o.context : config.max_seq_len};
    plan.pass_rows = o.batch_tokens > 0 ? o.batch_tokens : on_gpu ? kGpuBatchTokens : kCpuBatchTokens;
    plan.padded = on_gpu;
    plan = with_pages(config, o.model.weights, plan, o.cache_tokens);
    // A context that was asked for is kept, and loading says so if it does not fit.
    plan.capacity = std::max(plan.capacity, o.context);
    plan.pages = std::max(plan.pages, plan.pages_per_slot());
    return plan;
}

}  // namespace

int serve_command(const std::vector<std::string>& arguments) {
    Options o;
    if (!parse(arguments, o)) return 0;
    HttpServer server(o.host, o.port);
    if (!server.on_loopback() && o.access.api_key.empty()) {
        fail("--host %s is open to other machines, so it needs a key: set LLMX_API_KEY or --api-key", o.host.c_str());
    }
    LoadedModel loaded(o.model);
    const ModelConfig& config = loaded.config();
    const DecoderPlan plan = plan_for(o, config);
    ServedModel served{o.name, loaded, plan.capacity};
    std::optional<ChatTemplate> chat;
    try {
        served.chat = &chat.emplace(loaded.tokenizer(), o.chat_template);
    } catch (const Error& error) {  // the other route needs none
        if (!o.chat_template.empty()) throw;
        served.why_no_chat = error.what();
        if (!loaded.tokenizer().config().chat_templates.empty()) notice("serving without chat: %s", error.what());
    }
    Model& model =
        loaded.load(memory_needed(config, plan), "Lower --batch, --context or --cache-tokens", plan.pass_rows);
    Scheduler scheduler(served, model, plan, o.queue);

    // Up to this size a body is read, so that its refusal can be in JSON.
    constexpr size_t kMaxBytesRead = 2 * kMaxBodyBytes;
    server.start([&](auto exchange) { route(std::move(exchange), served, o.access, scheduler); }, kMaxBytesRead);
    print(format("serving %s at %s/v1, with %d slots of %d tokens\n", printable(o.name).c_str(), server.url().c_str(),
                 plan.slots, plan.capacity));
    if (chat) notice("chat with it at %s/", server.url().c_str());
    notice("the slots share a cache of %s tokens", format_count(int64_t{plan.pages} * kPagePositions).c_str());
    if (o.context == 0 && served.context < config.max_seq_len) {
        notice("the model's context of %d tokens does not fit in it", config.max_seq_len);
    }
    while (server.poll(scheduler.idle())) scheduler.advance();
    scheduler.refuse_all(ApiError(503, "the server is stopping"));
    server.poll(false);
    return 0;
}

std::string server_library() { return http_library(); }

}  // namespace llmc
