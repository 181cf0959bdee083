// HellaSwag's rows as eval examples.
#pragma once

#include <string>
#include <vector>

#include "llmc/formats/eval_file.h"
#include "llmc/io/row_input.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

// Rows have "ctx", "endings" and "label". As in llm.c, each ending is encoded alone, with a space in front.
std::vector<EvalExample> read_hellaswag(const std::string& path, const Tokenizer& tokenizer,
                                        const InputOptions& options = {});

// Whether `path` is a file whose first row has HellaSwag's fields, and not `other_field`.
bool is_hellaswag(const std::string& path, const InputOptions& options, const std::string& other_field);

}  // namespace llmc
