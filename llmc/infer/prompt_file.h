// The rows that `llmx generate --prompts` reads, and the JSON Lines that it writes.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "llmc/infer/generator.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/io/row_input.h"

namespace llmc {

struct PromptRow {
    Json fields;  // as they were read
    Request request;
    std::set<std::string> own_settings{};  // those of "temperature", "stop" and the rest that the row gives
};

// A row's own settings replace those of `defaults`. Every row is checked, so that a bad one stops the run at once.
std::vector<PromptRow> read_prompt_file(const std::string& path, const InputOptions& options, const LoadedModel& model,
                                        const Request& defaults);

// The row's fields in their order, then what became of it. One of its own whose name is needed gains "given_".
std::string result_line(const PromptRow& row, const Update& whole, bool with_ids);

}  // namespace llmc
