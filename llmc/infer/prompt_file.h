// The JSON Lines that `llmx generate --prompts` reads and writes.
#pragma once

#include <string>
#include <vector>

#include "llmc/infer/generator.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/io/text_input.h"

namespace llmc {

struct PromptRow {
    Json fields;  // as they were read
    Request request;
};

// A row's own settings replace those of `defaults`. Every row is checked, so that a bad one stops the run at once.
std::vector<PromptRow> read_prompt_file(const std::string& path, const TextOptions& options, const LoadedModel& model,
                                        const Request& defaults);

// The row's fields, and what became of it.
std::string result_line(const PromptRow& row, const Update& whole, bool with_ids);

}  // namespace llmc
