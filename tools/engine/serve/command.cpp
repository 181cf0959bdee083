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
// A cache for all of a long context, in every slot, would take more memory than the model.
constexpr int kUsualContext = 2048;

struct Options {
    ModelFlags model;
    std::string name, host = "127.0.0.1", chat_template;
    Access access;
    int port = 8000, batch = 0, queue = 256, context = 0;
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
    flags.integer("--context", "tokens of a prompt and its completion; 0: the model's, up to 2048", o.context, 0);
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
    if (o.context > config.max_seq_len) fail("--context %d is more than the model's %d", o.context, config.max_seq_len);
    ServedModel served{o.name, loaded, o.context > 0 ? o.context : std::min(config.max_seq_len, kUsualContext)};
    std::optional<ChatTemplate> chat;
    try {
        served.chat = &chat.emplace(loaded.tokenizer(), o.chat_template);
    } catch (const Error& error) {  // the other route needs none
        if (!o.chat_template.empty()) throw;
        served.why_no_chat = error.what();
        if (!loaded.tokenizer().config().chat_templates.empty()) notice("serving without chat: %s", error.what());
    }
    const int usual_slots = device::info().backend == "cpu" ? 32 : 64;
    const DecoderPlan plan = o.batch > 0 ? DecoderPlan{o.batch, served.context}
                                         : halve_until_it_fits(config, o.model.weights, {usual_slots, served.context});
    Model& model = loaded.load(memory_needed(config, plan), "Lower --batch or --context");
    Scheduler scheduler(served, model, plan.slots, o.queue);

    // Up to this size a body is read, so that its refusal can be in JSON.
    constexpr size_t kMaxBytesRead = 2 * kMaxBodyBytes;
    server.start([&](auto exchange) { route(std::move(exchange), served, o.access, scheduler); }, kMaxBytesRead);
    print(format("serving %s at %s/v1, with %d slots of %d tokens\n", printable(o.name).c_str(), server.url().c_str(),
                 plan.slots, plan.capacity));
    if (chat) notice("chat with it at %s/", server.url().c_str());
    if (chat && o.context == 0 && served.context < config.max_seq_len) {
        notice("for longer chats, raise --context, up to %d; a lower --batch makes up the memory", config.max_seq_len);
    }
    while (server.poll(scheduler.idle())) scheduler.advance();
    scheduler.refuse_all(ApiError(503, "the server is stopping"));
    server.poll(false);
    return 0;
}

std::string server_library() { return http_library(); }

}  // namespace llmc
