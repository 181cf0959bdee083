// The codec of OpenAI's /v1/completions: the fields that are its own, and its choices' JSON.
#pragma once

#include <string>

#include "llmc/serve/api_request.h"

namespace llmc {

// Throws an ApiError, also for a setting that it knows and does not implement.
ApiRequest parse_completion_request(const std::string& body, const ServedModel& model);

}  // namespace llmc
