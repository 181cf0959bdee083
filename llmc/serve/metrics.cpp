#include "llmc/serve/metrics.h"

#include "llmc/base/error.h"

namespace llmc {
namespace {

std::string sample(const std::string& name, double value) { return format("llmx_%s %.15g\n", name.c_str(), value); }

std::string heading(const char* name, const char* type, const char* help) {
    return format("# HELP llmx_%s %s\n# TYPE llmx_%s %s\n", name, help, name, type);
}

}  // namespace

void Histogram::add(double seconds) {
    for (size_t i = 0; i < kBounds.size(); i++) within_[i] += seconds <= kBounds[i];
    count_++;
    sum_ += seconds;
}

std::string Histogram::samples(const std::string& name) const {
    std::string text;
    for (size_t i = 0; i < kBounds.size(); i++)
        text += sample(name + format("_bucket{le=\"%g\"}", kBounds[i]), within_[i]);
    return text + sample(name + "_bucket{le=\"+Inf\"}", count_) + sample(name + "_sum", sum_) +
           sample(name + "_count", count_);
}

std::string Metrics::text(const Generator& generator, int slots, int waiting) const {
    const GenerationCounts& counts = generator.counts();
    std::string text =
        heading("requests_total", "counter", "Completion requests by how they ended, and refusals on any path.");
    for (const auto& [outcome, count] :
         {std::pair{"answered", answered}, {"abandoned", abandoned}, {"failed", failed}, {"refused", refused}}) {
        text += sample(format("requests_total{outcome=\"%s\"}", outcome), count);
    }
    const auto add = [&](const char* name, const char* type, const char* help, double value) {
        text += heading(name, type, help) + sample(name, value);
    };
    add("prefill_tokens_total", "counter", "Tokens of prompts that were read into the cache.", counts.prefill_tokens);
    add("cached_tokens_total", "counter", "Tokens of prompts that the prefix cache had.", counts.cached_tokens);
    add("generated_tokens_total", "counter", "Tokens that were drawn.", counts.new_tokens);
    add("prefill_seconds_total", "counter", "Time spent reading prompts.", counts.prefill_seconds);
    add("decode_seconds_total", "counter", "Time spent drawing tokens.", counts.decode_seconds);
    add("slots", "gauge", "Choices that can run at once.", slots);
    add("running", "gauge", "Choices that are running.", generator.running());
    add("waiting", "gauge", "Choices that wait for a slot or for pages.", waiting);
    add("pages", "gauge", "Pages in the KV cache.", generator.pages().size());
    add("pages_in_use", "gauge", "Pages that running choices hold.", generator.pages().in_use());
    add("pages_cached", "gauge", "Other pages that the prefix cache keeps.", generator.pages().cached());
    add("preemptions_total", "counter", "Times that a choice gave up its pages for an older one.", counts.preemptions);
    const auto add_histogram = [&](const char* name, const char* help, const Histogram& histogram) {
        text += heading(name, "histogram", help) + histogram.samples(name);
    };
    add_histogram("time_to_first_token_seconds", "From a request's arrival to its first token.", first_token);
    add_histogram("request_duration_seconds", "From a request's arrival to the end of its answer.", whole_answer);
    return text;
}

}  // namespace llmc
