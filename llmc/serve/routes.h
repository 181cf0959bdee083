// Where each path leads.
#pragma once

#include "llmc/serve/access.h"
#include "llmc/serve/scheduler.h"

namespace llmc {

// Every failure becomes an answer.
void route(std::unique_ptr<HttpExchange> exchange, const ServedModel& model, const Access& access,
           Scheduler& scheduler);

}  // namespace llmc
