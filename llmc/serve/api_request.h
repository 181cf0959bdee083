// The body of a request to OpenAI's /v1/completions, checked and turned into requests for the generator.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/infer/generator.h"
#include "llmc/infer/loaded_model.h"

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

struct ServedModel {
    std::string name;
    const LoadedModel& loaded;
    int context;  // the most tokens of a prompt and its completion together
};

struct ApiRequest {
    struct Prompt {
        std::string text;
        std::vector<int> ids;
    };
    std::vector<Prompt> prompts;
    int n = 1;         // choices for each prompt
    Request settings;  // all but the prompt and the random state
    uint64_t seed = 0;
    std::optional<int> logprobs;  // how many of the likeliest tokens to list
    bool echo = false, stream = false, stream_usage = false;

    int choices() const { return static_cast<int>(prompts.size()) * n; }
    Request for_choice(int index) const;
};

// Throws an ApiError, also for a setting that would be ignored.
ApiRequest parse_api_request(const std::string& body, const ServedModel& model);
// The 404 for any other name.
void check_model_name(const std::string& name, const ServedModel& model);

}  // namespace llmc
