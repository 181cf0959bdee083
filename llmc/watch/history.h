// What a run's log says of it, read back from metrics.jsonl or from llm.c's main.log.
#pragma once

#include <cmath>
#include <map>
#include <string>
#include <vector>

namespace llmc {

// A field is NaN where the log does not say, and a value also where it was not finite.
struct Point {
    double step = 0, tokens = NAN;  // complete by then
    float seconds = NAN, value = NAN;
};

struct History {
    struct Sample {
        int64_t step;
        std::string text;
    };
    std::string name;
    std::map<std::string, std::string> settings;  // as of the last start
    // By name: loss, lr, grad_norm, tokens_per_second, val_loss and hellaswag. Steps rise.
    std::map<std::string, std::vector<Point>> series;
    std::vector<Sample> samples;
};

// `path` is a run's folder or either kind of log. main.log counts no tokens, so they come from `step_tokens` unless
// that is 0. Where a step occurs again, the later line wins. A torn line is left out, with a notice.
History read_history(const std::string& path, int64_t step_tokens);

}  // namespace llmc
