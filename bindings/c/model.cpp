// llmx_model.h over the services. It holds no floatX, so one object serves every back end.
#include <algorithm>
#include <cmath>
#include <mutex>
#include <optional>

#include "bindings/c/calls.h"
#include "bindings/c/llmx_model.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/text/conversation.h"
#include "llmc/text/reply_parser.h"

namespace llmc::abi {
namespace {

// The sizes of version 1, the least that a caller may send.
constexpr size_t kFirstLoadSize = offsetof(llmx_load_options, threads) + sizeof(int32_t);
constexpr size_t kFirstGenerateSize = offsetof(llmx_generate_options, bias_values) + sizeof(float*);

// A back end has one stream, or one pool of threads, for the whole process. No callback runs with this held.
std::mutex engine;

template <class Body>
llmx_status attempt_alone(llmx_status failure, const Body& body) {
    const std::lock_guard lock(engine);
    return attempt(failure, body);
}

template <class T>
T* required(T* pointer, const char* name) {
    if (pointer == nullptr) fail("%s is null", name);
    return pointer;
}

template <class T>
std::vector<T> read_array(const T* values, size_t count, const char* name) {
    return count == 0 ? std::vector<T>() : std::vector<T>(required(values, name), values + count);
}

std::string_view read_bytes(const char* text, size_t bytes, const char* name) {
    return bytes == 0 ? std::string_view() : std::string_view(required(text, name), bytes);
}

ModelFlags flags_for(const char* name, const llmx_load_options& options) {
    if (*required(name, "name") == '\0') fail("the model's name is empty; give a file, a folder or a hub name");
    const auto formats = weight_formats();
    std::vector<std::string> words;
    words.reserve(formats.size());
    for (const auto& [word, format] : formats) words.push_back(word);
    const size_t chosen = parse_choice("weights", options.weights ? options.weights : "native", words);
    parse_integer("threads", std::to_string(options.threads), 0, 4096);  // as --threads
    return {name, options.tokenizer ? options.tokenizer : "", formats[chosen].second, options.threads};
}

DecoderPlan plan_for(const ModelConfig& config, int context) {
    if (context < 0 || context > config.max_seq_len) {
        fail("context is %d, and the model holds up to %d tokens", context, config.max_seq_len);
    }
    return {1, context > 0 ? context : std::min(config.max_seq_len, kUsualChatContext)};
}

// `request` has the model's own settings, which the caller's replace. Generator::submit checks their ranges.
Request with_options(Request request, const llmx_generate_options* given) {
    const llmx_generate_options o =
        given ? read_versioned("generate", given, kFirstGenerateSize) : llmx_generate_defaults();
    LogitsProcessors& processors = request.processors;
    for (const auto& [setting, value] : {std::pair{&request.rule.temperature, o.temperature},
                                         {&request.rule.top_p, o.top_p},
                                         {&processors.min_p, o.min_p},
                                         {&processors.repetition_penalty, o.repetition_penalty},
                                         {&processors.presence_penalty, o.presence_penalty},
                                         {&processors.frequency_penalty, o.frequency_penalty}}) {
        if (!std::isnan(value)) *setting = value;
    }
    if (o.top_k >= 0) request.rule.top_k = o.top_k;
    if (o.max_tokens != 0) request.max_tokens = o.max_tokens;
    if (o.ignore_eot != 0) request.stop_tokens.clear();
    request.rule.rng = rng_from_seed(o.seed);
    if (o.stop_count < 0) fail("stop_count is %d", o.stop_count);
    if (o.stop != nullptr) request.stop_strings.clear();
    for (const char* stop : read_array(o.stop, o.stop_count, "stop")) {
        request.stop_strings.emplace_back(required(stop, "a stop string"));
    }
    const std::vector<int> ids = read_array(o.bias_ids, o.bias_count, "bias_ids");
    const std::vector<float> values = read_array(o.bias_values, o.bias_count, "bias_values");
    for (size_t i = 0; i < ids.size(); i++) processors.logit_bias[ids[i]] = values[i];
    return request;
}

// A model with one slot, and the reply that it is writing.
class Session {
  public:
    Session(const char* name, const llmx_load_options& options) : loaded_(flags_for(name, options)) {
        if (options.chat_template) template_.emplace(loaded_.tokenizer(), options.chat_template);
        DecoderPlan plan = plan_for(loaded_.config(), options.context);
        const Model& model = loaded_.load(plan, "Give a smaller context");
        generator_.emplace(model, loaded_.tokenizer(), plan);
    }

    const std::vector<int>& tokenize(std::string_view text, bool as_prompt) {
        return ids_ = as_prompt ? loaded_.encode_prompt(text) : loaded_.tokenizer().encode(text);
    }
    const std::string& detokenize(const std::vector<int>& ids) { return decoded_ = loaded_.tokenizer().decode(ids); }

    void generate(std::string_view prompt, const llmx_generate_options* options) {
        Request request = loaded_.chat_settings({});
        request.starts_text = false;
        request.prompt = loaded_.encode_prompt(prompt);
        start(with_options(std::move(request), options));
    }

    void chat(const char* messages, const llmx_generate_options* options) {
        const Conversation conversation = read_conversation(Json::parse(required(messages, "messages"), "messages"));
        if (!template_) template_.emplace(loaded_.tokenizer());  // only now, as a model without one can still generate
        const jinja::Text prompt = template_->render(conversation);
        Request request = loaded_.chat_settings(kPlainChatSampling);
        request.max_tokens = INT32_MAX;
        request.reuse_cache = true;
        request.prompt = template_->encode(prompt);
        start(with_options(std::move(request), options));
        tools_ = conversation.tools;
        parser_.emplace(tools_, opens_reasoning(prompt));
    }

    const llmx_piece* next() {
        if (generator_->idle()) return nullptr;
        update_ = generator_->step().at(0);
        const bool is_last = update_.finish != Finish::NotYet;
        part_ = parser_ ? parser_->push(update_.text, is_last) : ReplyPart{"", update_.text, {}};
        Json calls = Json::array();
        for (const ToolCall& call : part_.calls) {
            calls.push(Json::object().set("name", call.name).set("arguments", call.arguments));
        }
        calls_ = calls.dump();
        piece_ = {sizeof piece_,
                  update_.tokens.data(),
                  update_.tokens.size(),
                  part_.content.c_str(),
                  part_.content.size(),
                  part_.reasoning.c_str(),
                  part_.reasoning.size(),
                  part_.calls.empty() ? nullptr : calls_.c_str(),
                  is_last ? name_of(update_.finish) : nullptr};
        return &piece_;
    }

    void stop() { generator_->cancel(request_); }

  private:
    // A request that is refused leaves the previous reply going.
    void start(Request request) {
        const int64_t submitted = generator_->submit(std::move(request));
        stop();
        request_ = submitted;
        parser_.reset();
    }

    LoadedModel loaded_;
    std::optional<ChatTemplate> template_;
    std::optional<Generator> generator_;
    int64_t request_ = -1;
    Json tools_;
    std::optional<ReplyParser> parser_;  // of a chat's reply

    // What the caller's pointers point into.
    std::vector<int> ids_;
    std::string decoded_, calls_;
    Update update_{};
    ReplyPart part_;
    llmx_piece piece_{};
};

Session& session_of(llmx_model* model) { return *reinterpret_cast<Session*>(required(model, "model")); }

llmx_status stream(llmx_model* model, llmx_piece_callback callback, void* user) {
    for (const llmx_piece* piece = nullptr;;) {
        const llmx_status status = llmx_model_next(model, &piece);
        if (piece == nullptr) return status;
        if (callback(piece, user) != 0) return attempt_alone(LLMX_BACKEND_ERROR, [&] { session_of(model).stop(); });
    }
}

}  // namespace
}  // namespace llmc::abi

using namespace llmc::abi;

int llmx_model_abi_version() { return LLMX_MODEL_ABI_VERSION; }
const char* llmx_model_last_error() { return last_error; }
int llmx_model_device_count() { return llmc::device::count(); }

llmx_status llmx_model_load(const char* name, const llmx_load_options* options, llmx_model** model) {
    return attempt_alone(LLMX_INVALID_ARGUMENT, [&] {
        *required(model, "model") = nullptr;
        const llmx_load_options read = options ? read_versioned("load", options, kFirstLoadSize) : llmx_load_defaults();
        *model = reinterpret_cast<llmx_model*>(new Session(name, read));
    });
}

void llmx_model_free(llmx_model* model) {
    const std::lock_guard lock(engine);
    delete reinterpret_cast<Session*>(model);
}

llmx_status llmx_model_tokenize(llmx_model* model, const char* text, size_t bytes, int as_prompt, const int32_t** ids,
                                size_t* count) {
    return attempt(LLMX_INVALID_ARGUMENT, [&] {
        const std::vector<int>& result = session_of(model).tokenize(read_bytes(text, bytes, "text"), as_prompt != 0);
        if (ids == nullptr || count == nullptr) llmc::fail("ids or count is null");
        *ids = result.data(), *count = result.size();
    });
}

llmx_status llmx_model_detokenize(llmx_model* model, const int32_t* ids, size_t count, const char** text,
                                  size_t* bytes) {
    return attempt(LLMX_INVALID_ARGUMENT, [&] {
        const std::string& result = session_of(model).detokenize(read_array(ids, count, "ids"));
        if (text == nullptr || bytes == nullptr) llmc::fail("text or bytes is null");
        *text = result.c_str(), *bytes = result.size();
    });
}

llmx_status llmx_model_generate(llmx_model* model, const char* prompt, size_t bytes,
                                const llmx_generate_options* options, llmx_piece_callback callback, void* user) {
    const llmx_status status = attempt_alone(
        LLMX_INVALID_ARGUMENT, [&] { session_of(model).generate(read_bytes(prompt, bytes, "prompt"), options); });
    return status == LLMX_OK && callback ? stream(model, callback, user) : status;
}

llmx_status llmx_model_chat(llmx_model* model, const char* messages, const llmx_generate_options* options,
                            llmx_piece_callback callback, void* user) {
    const llmx_status status = attempt_alone(LLMX_INVALID_ARGUMENT, [&] { session_of(model).chat(messages, options); });
    return status == LLMX_OK && callback ? stream(model, callback, user) : status;
}

llmx_status llmx_model_next(llmx_model* model, const llmx_piece** piece) {
    return attempt_alone(model && piece ? LLMX_BACKEND_ERROR : LLMX_INVALID_ARGUMENT, [&] {
        *required(piece, "piece") = nullptr;
        *piece = session_of(model).next();
    });
}
