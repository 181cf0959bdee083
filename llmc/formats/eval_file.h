// llm.c's multiple-choice file (hellaswag_val.bin).
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace llmc {

// The context and every ending hold at least one token, and `label` is the index of an ending.
struct EvalExample {
    std::vector<int> context;
    std::vector<std::vector<int>> endings;
    int label = 0;
};

// At least one example. An id of `vocab_size` or more is an Error.
std::vector<EvalExample> read_eval_file(const std::string& path, int vocab_size = INT32_MAX);
// The format has 16-bit ids, sizes and indices, and four endings to an example; what does not fit is an Error.
void write_eval_file(const std::string& path, const std::vector<EvalExample>& examples);

}  // namespace llmc
