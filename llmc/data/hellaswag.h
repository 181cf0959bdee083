// HellaSwag's JSON Lines as eval examples.
#pragma once

#include <string>
#include <vector>

#include "llmc/formats/eval_file.h"
#include "llmc/io/text_input.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

// Rows have "ctx", "endings" and "label". As in llm.c, each ending is encoded alone, with a space in front.
std::vector<EvalExample> read_hellaswag(const std::string& path, const Tokenizer& tokenizer,
                                        const TextOptions& options = {});

}  // namespace llmc
