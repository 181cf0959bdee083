// What a run writes down as it goes: llm.c's main.log, metrics.jsonl and TensorBoard's events (docs/watching.md).
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "llmc/watch/event_file.h"
#include "llmc/watch/log_file.h"

namespace llmc {

class Json;

constexpr const char* kMainLogName = "main.log";
constexpr const char* kMetricsName = "metrics.jsonl";

// The names of those files that a folder holds, but for pipes and devices.
std::vector<std::string> log_file_names(const std::string& folder);
// Whether it is a main.log or a metrics.jsonl that a run wrote, however damaged.
bool is_run_log(const std::string& path);

struct StepMetrics {
    float loss, rate, grad_norm;
    double tokens_per_second, share_of_peak;
    bool skipped;
};

// `step` is the number of steps that were complete when the step, validation or sample began.
class RunLog {
  public:
    // Keeps only what was written before `first_step` began. The run writes the rest again, so that a resumed run's
    // logs are those of an unbroken one.
    RunLog(const std::string& folder, int first_step, int64_t step_tokens,
           const std::map<std::string, std::string>& settings);

    void train(int step, const StepMetrics& metrics);
    void validation(int step, float loss);
    void hellaswag(int step, double accuracy);
    void sample(int step, const std::string& text);
    void sync();  // to disk

  private:
    // What metrics.jsonl holds from before a resume.
    struct Past {
        uint64_t bytes;
        int64_t tokens;
        double seconds;
        std::string last_step_row;  // of the step that ended at `first_step`, if it is there
    };
    static Past read_past(const std::string& path, int first_step, int64_t step_tokens);
    Json row(const char* kind, int step) const;
    void write_step_events(const Json& row);

    const Past past_;
    const int first_step_;
    const int64_t step_tokens_;
    const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
    LogFile main_, metrics_;
    EventFile events_;
};

}  // namespace llmc
