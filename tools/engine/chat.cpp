// llmx chat: a conversation in the terminal, or the answer to one from a file.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include "llmc/base/notice.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/infer/speed_report.h"
#include "llmc/io/line_input.h"
#include "llmc/io/standard_streams.h"
#include "llmc/io/utf8.h"
#include "llmc/text/conversation.h"
#include "llmc/text/reply_parser.h"
#include "tools/engine/commands.h"
#include "tools/engine/sampling_flags.h"

namespace llmc {
namespace {

constexpr const char* kUsage =
    R"(usage: llmx chat --model NAME [--system TEXT] [--messages FILE] [--device cpu|cuda] [options]

Each line of stdin is a message, and the replies go to stdout. /clear starts afresh, and /exit or Ctrl-D ends.
Sampling follows the model's own settings, if it has any, where no flag is given.)";

struct Options {
    ModelFlags model;
    std::optional<std::string> system;
    std::string messages, chat_template;
    Json variables = Json::object();
    Request request;
    int64_t seed = 1337;
    int context = 0;
    bool show_prompt = false, ids = false;
};

void declare_flags(CommandLine& flags, Options& o) {
    o.model.declare(flags);
    flags.integer("--context", "tokens of the conversation to hold; 0: the model's, up to 8192", o.context, 0);
    flags.section("Conversation");
    flags.custom("--system", "TEXT", "the system message", "", [&](const auto&, const auto& text) { o.system = text; });
    flags.text("--messages", "FILE", "answer this JSON list of messages, and exit; - is stdin", o.messages);
    flags.text("--chat-template", "FILE", "a Jinja template to use instead of the model's own", o.chat_template);
    flags.custom("--template-kwargs", "JSON", "variables for the template, such as {\"enable_thinking\": false}", "",
                 [&](const auto& flag, const auto& text) { (o.variables = Json::parse(text, flag)).members(); });
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--messages", "--chat-template"});
    o.request.rule = kPlainChatSampling;
    declare_sampling_flags(flags, o.request, o.seed);
    flags.section("Stopping");
    o.request.max_tokens = 0;
    flags.integer("-n --max-tokens", "the most tokens of a reply; 0 is as many as fit", o.request.max_tokens, 0);
    declare_stop_flag(flags, o.request);
    flags.section("Output");
    flags.toggle("--show-prompt", "print the prompt for --messages, and run nothing", o.show_prompt);
    flags.toggle("--ids", "print ids, separated by spaces, instead of text", o.ids);
}

void check_flags(const CommandLine& flags, const Options& o) {
    for (const auto& [flag, path] : {std::pair{"--messages", o.messages}, {"--chat-template", o.chat_template}}) {
        if (flags.given(flag) && path.empty()) fail("%s needs a file's name", flag);
    }
    if (o.show_prompt && o.messages.empty()) fail("--show-prompt goes with --messages");
    if (o.system && valid_utf8_length(*o.system) != o.system->size()) fail("--system is not UTF-8");
}

// The model's own settings, under those that were typed.
Request settings_for(const CommandLine& flags, const Request& typed, const LoadedModel& loaded) {
    Request request = loaded.chat_settings(kPlainChatSampling);
    if (flags.given("--temperature")) request.rule.temperature = typed.rule.temperature;
    if (flags.given("--top-k")) request.rule.top_k = typed.rule.top_k;
    if (flags.given("--top-p")) request.rule.top_p = typed.rule.top_p;
    for (const ProcessorField& field : kProcessorFields) {
        if (flags.given(field.flag)) request.processors.*field.member = typed.processors.*field.member;
    }
    request.processors.logit_bias = typed.processors.logit_bias;
    request.processors.check(loaded.config().vocab_size);
    if (flags.given("--stop")) request.stop_strings = typed.stop_strings;
    request.max_tokens = typed.max_tokens > 0 ? typed.max_tokens : INT32_MAX;
    request.reuse_cache = true;
    return request;
}

Json message(const char* role, const std::string& content) {
    return Json::object().set("role", role).set("content", content);
}

// --system takes the place of the file's system message.
Conversation first_conversation(const Options& o) {
    Conversation conversation = o.messages.empty() ? Conversation() : read_conversation_file(o.messages);
    for (const Json& variable : o.variables.members()) conversation.variables.set(variable.key(), variable);
    if (!o.system) return conversation;
    std::vector<Json> messages = conversation.messages.elements();
    if (!messages.empty() && messages[0].at("role").string() == "system") messages.erase(messages.begin());
    messages.insert(messages.begin(), message("system", *o.system));
    conversation.messages = Json::array(messages);
    return conversation;
}

std::string spaced(const std::vector<int>& ids, bool opens_line) {
    std::string text;
    for (const int id : ids) text += (text.empty() && opens_line ? "" : " ") + std::to_string(id);
    return text;
}

std::string shown_on(int descriptor, const std::string& text) {
    return ::isatty(descriptor) ? to_valid_utf8(text, Controls::kEscape) : text;
}

volatile std::sig_atomic_t interrupted = 0;

class Chat {
  public:
    Chat(const Options& options, const ChatTemplate& chat_template, Request settings, Generator& generator)
        : o_(options), template_(chat_template), settings_(std::move(settings)), generator_(generator) {}

    // Prints the reply as it comes, with its reasoning on stderr, and returns it as a message.
    Json answer(const jinja::Text& prompt) {
        Request request = settings_;
        request.prompt = template_.encode(prompt);
        request.rule.rng = rng_from_seed(static_cast<uint64_t>(o_.seed) + turns_++);
        const int64_t id = generator_.submit(std::move(request));
        const Json no_tools;  // calls are printed as the model spells them
        ReplyParser parser(no_tools, opens_reasoning(prompt));
        std::string reasoning, content;
        for (bool is_first = true, is_last = false; !is_last; is_first = false) {
            const Update update = generator_.step().at(0);
            is_last = update.finish != Finish::NotYet || interrupted;
            const ReplyPart part = parser.push(update.text, is_last);
            reasoning += part.reasoning;
            const bool ends_reasoning = !reasoning.empty() && content.empty() && (is_last || !part.content.empty());
            content += part.content;
            if (!o_.ids) {
                const std::string thought = shown_on(STDERR_FILENO, part.reasoning) + (ends_reasoning ? "\n\n" : "");
                std::fwrite(thought.data(), 1, thought.size(), stderr);
            }
            print((o_.ids ? spaced(update.tokens, is_first) : shown_on(STDOUT_FILENO, part.content)) +
                  (is_last ? "\n" : ""));
            if (update.finish == Finish::ContextFull)
                notice("stopped because the context of %d tokens is full", o_.context);
        }
        generator_.cancel(id);
        return message("assistant", content).set("reasoning_content", reasoning.empty() ? Json() : Json(reasoning));
    }

    void converse(const Conversation& opening) {
        LineInput input;
        if (input.is_terminal()) notice("/clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D ends");
        Conversation conversation = opening;
        for (std::optional<std::string> line; (line = input.read()) && *line != "/exit";) {
            if (*line == "/clear") conversation = opening, turns_ = 0;
            if (line->empty() || *line == "/clear") continue;
            Conversation longer = conversation;
            jinja::Text prompt;
            try {
                if (valid_utf8_length(*line) != line->size() || line->find('\0') != std::string::npos) {
                    fail("a message is not UTF-8 text");
                }
                longer.messages.push(message("user", *line));
                prompt = render_to_fit(longer, opening.messages.elements().size());
            } catch (const Error& error) {  // a person can try again, and keeps the conversation
                if (!input.is_terminal()) throw;
                notice("%s", error.what());
                continue;
            }
            interrupted = 0;
            const auto usual = input.is_terminal() ? std::signal(SIGINT, [](int) { interrupted = 1; }) : SIG_ERR;
            longer.messages.push(answer(prompt));
            if (usual != SIG_ERR) std::signal(SIGINT, usual);
            conversation = std::move(longer);
        }
    }

    void check_length(size_t tokens) const {
        if (tokens <= static_cast<size_t>(o_.context)) return;
        fail("the prompt has %zu tokens, and --context holds %d", tokens, o_.context);
    }

  private:
    // Forgets the oldest exchanges after the first `kept` messages, until the reply has a quarter of the context.
    jinja::Text render_to_fit(Conversation& conversation, size_t kept) const {
        const size_t most = o_.context - std::min(settings_.max_tokens, o_.context / 4);
        for (int forgotten = 0;; forgotten += 2) {
            jinja::Text prompt = template_.render(conversation);
            const size_t tokens = template_.encode(prompt).size();
            std::vector<Json> messages = conversation.messages.elements();
            if (tokens <= most || messages.size() == kept + 1) {
                check_length(tokens);
                if (forgotten > 0) notice("forgot the %d oldest messages, to stay within the context", forgotten);
                return prompt;
            }
            messages.erase(messages.begin() + kept, messages.begin() + kept + 2);
            conversation.messages = Json::array(messages);
        }
    }

    const Options& o_;
    const ChatTemplate& template_;
    const Request settings_;
    Generator& generator_;
    int turns_ = 0;
};

}  // namespace

int chat_command(const std::vector<std::string>& arguments) {
    Options o;
    CommandLine flags(kUsage);
    declare_flags(flags, o);
    if (!flags.parse(arguments)) return 0;
    check_flags(flags, o);
    const Conversation conversation = first_conversation(o);
    LoadedModel loaded(o.model);
    const ChatTemplate chat_template(loaded.tokenizer(), o.chat_template);
    const jinja::Text prompt = o.messages.empty() ? jinja::Text() : chat_template.render(conversation);
    if (o.show_prompt) {
        print(o.ids ? spaced(chat_template.encode(prompt), true) + "\n" : shown_on(STDOUT_FILENO, prompt.bytes));
        return 0;
    }

    const ModelConfig& config = loaded.config();
    if (o.context > config.max_seq_len) fail("--context %d is more than the model's %d", o.context, config.max_seq_len);
    if (o.context == 0) o.context = std::min(config.max_seq_len, kUsualChatContext);
    const Request settings = settings_for(flags, o.request, loaded);
    DecoderPlan plan{1, o.context};
    const Model& model = loaded.load(plan, "Lower --context");
    Generator generator(model, loaded.tokenizer(), plan);
    if (device::info().backend != "cpu") generator.warm_up();
    Chat chat(o, chat_template, settings, generator);
    if (o.messages.empty()) {
        chat.converse(conversation);
    } else {
        chat.check_length(chat_template.encode(prompt).size());
        chat.answer(prompt);
    }
    const GenerationCounts& counts = generator.counts();
    if (counts.cached_tokens > 0)
        notice("%lld prompt tokens came from the cache", static_cast<long long>(counts.cached_tokens));
    if (counts.new_tokens > 0) notice("%s", speed_report(counts, config, o.model.weights, device::info()).c_str());
    return 0;
}

}  // namespace llmc
