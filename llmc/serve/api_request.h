// What the routes that generate text share: a request in the scheduler's terms, the fields that all of them take, and
// the codec by which each writes its own JSON.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/infer/generator.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/io/json.h"

namespace llmc {

// docs/serving.md states these.
constexpr size_t kMaxBodyBytes = 1 << 20;
constexpr int kMaxChoices = 128, kMaxLogprobs = 20, kMaxStops = 16, kMaxStopBytes = 256;

// A refusal, as OpenAI's clients expect it.
class ApiError : public Error {
  public:
    ApiError(int http_status, const std::string& message, std::string field = "", std::string kind = "")
        : Error(message), status(http_status), param(std::move(field)), code(std::move(kind)) {}
    std::string json() const;

    const int status;
    const std::string param, code;
};

// Any other failure is the server's: a 503 if memory ran out, since that may pass, and otherwise a 500.
ApiError as_api_error(const std::exception& error);

class ChatTemplate;

struct ServedModel {
    std::string name;
    const LoadedModel& loaded;
    int context;  // the most tokens of a prompt and its completion together
    const ChatTemplate* chat = nullptr;
    std::string why_no_chat{};  // if that is null
};

// The 404 for any other name.
void check_model_name(const std::string& name, const ServedModel& model);

// The stretch of one choice that has not been written yet. A whole answer has one for each choice, and a stream many.
struct ChoicePart {
    int index = 0;
    bool opening = true;  // nothing came before it
    // In an opening, if the request scores its prompts. The choices of one prompt share them.
    std::shared_ptr<const std::vector<Logprobs>> prompt_logprobs{};
    std::string text{};
    std::vector<Logprobs> logprobs{};
    Finish finish = Finish::NotYet;
};

struct ApiRequest;

// How a route spells the answer to one request.
class Codec {
  public:
    virtual ~Codec() = default;
    // The members that come before "choices" in the answer, or in each of its events. One of them is "id".
    virtual Json new_heading() const = 0;
    // An element of "choices", as JSON text; empty if there is nothing to tell. A choice's parts come in order.
    virtual std::string encode(const ApiRequest& request, const ChoicePart& part) = 0;
};

struct ApiRequest {
    std::vector<std::vector<int>> prompts;
    int n = 1;         // choices for each prompt
    Request settings;  // all but the prompt and the random state
    uint64_t seed = 0;
    bool stream = false, stream_usage = false;
    std::unique_ptr<Codec> codec;

    int choices() const { return static_cast<int>(prompts.size()) * n; }
    int64_t prompt_tokens() const;
    Request for_choice(int index) const;
};

// Reads the fields of a body that all routes take into `request`, and gives each other one that is not null to
// `read_own`, along with the body. An Error from either becomes the ApiError that names the field. One for which that
// returns false is ignored and logged, since clients send many that only some servers know.
using FieldReader = std::function<bool(const Json& field, const Json& body)>;
void read_fields(const std::string& body, const ServedModel& model, ApiRequest& request, const FieldReader& read_own);
// For a setting that would otherwise be ignored.
void require_default(const Json& field, bool has_default);
// Throws the ApiError for too many choices, or for one that the context cannot hold.
void check_sizes(const ApiRequest& request, int context);

// ---- What the codecs spell alike

std::string random_id(const char* prefix);
Json finish_reason(Finish finish);
// A model may have spare rows beyond its tokenizer, and those spell nothing.
std::string bytes_of(int id, const Tokenizer& tokenizer);
std::string name_by_id(int id);
// A token that is not whole characters is spelled as OpenAI does it: bytes:\xe2\x80.
std::string spelling(int id, const Tokenizer& tokenizer);

}  // namespace llmc
