// Who may ask the server for what, and where each path leads.
#pragma once

#include "llmc/serve/scheduler.h"

namespace llmc {

// An empty `api_key` admits this machine's own programs alone. Every failure becomes an answer.
void route(std::unique_ptr<HttpExchange> exchange, const ServedModel& model, const std::string& api_key,
           Scheduler& scheduler);

}  // namespace llmc
