#include "llmc/watch/run_log.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

// llm.c's log repeats the steps that its own resumes did again, so the lines to keep need not come first.
uint64_t cut_main_log(const std::string& path, int first_step) {
    if (is_stream(path)) return 0;
    std::string kept;
    bytes_of_leading_lines(path, [&](const std::string& line) {
        int step = 0;
        if (first_step > 0 && (std::sscanf(line.c_str(), "s:%9d", &step) != 1 || step < first_step))
            kept += line + "\n";
        return first_step > 0;
    });
    write_file(path, kept);
    return kept.size();
}

}  // namespace

std::vector<std::string> log_file_names(const std::string& folder) {
    std::vector<std::string> names = event_file_names(folder);
    for (const char* name : {kMainLogName, kMetricsName}) {
        if (path_exists(join_path(folder, name)) && !is_stream(join_path(folder, name))) names.emplace_back(name);
    }
    return names;
}

bool is_run_log(const std::string& path) {
    constexpr std::string_view kFirstRow = R"({"kind":"start","step":)";
    std::string start = first_bytes(path, 1 << 16);
    if (start.empty()) return false;
    start.erase(std::remove(start.begin(), start.end(), '\0'), start.end());  // a crash leaves those
    if (starts_with(kFirstRow, start) || starts_with("s:0 trl:", start) || starts_with("s:0 tel:", start)) return true;
    std::istringstream lines(start);
    for (std::string line; std::getline(lines, line);) {
        int used = 0;
        std::sscanf(line.c_str(), "s:%*9d %*4[trleva]:%n", &used);
        std::sscanf(line.c_str(), R"({"kind":"%*15[a-z]","step":%*9d,"tokens":%n)", &used);
        if (used > 0) return true;
    }
    return false;
}

// Rows open as `row` writes them, which is quicker to scan than to parse.
RunLog::Past RunLog::read_past(const std::string& path, int first_step, int64_t step_tokens) {
    Past past{0, 0, 0, ""};
    int last_step = 0;
    past.bytes = bytes_of_leading_lines(path, [&](const std::string& line) {
        char kind[16];
        int step = 0;
        long long tokens = 0;
        double seconds = 0;
        const char* opening = R"({"kind":"%15[a-z]","step":%9d,"tokens":%18lld,"seconds":%lf)";
        if (std::sscanf(line.c_str(), opening, kind, &step, &tokens, &seconds) != 4) return first_step > 0;
        if (step - (std::string_view(kind) == "train") >= first_step) return false;
        past.tokens = tokens, past.seconds = seconds, last_step = step;
        if (step == first_step) past.last_step_row = line;
        return true;
    });
    past.tokens += (first_step - last_step) * step_tokens;  // steps that left no row, as llm.c's do
    return past;
}

RunLog::RunLog(const std::string& folder, int first_step, int64_t step_tokens,
               const std::map<std::string, std::string>& settings)
    : past_(read_past(join_path(folder, kMetricsName), first_step, step_tokens)),
      first_step_(first_step),
      step_tokens_(step_tokens),
      main_(join_path(folder, kMainLogName), cut_main_log(join_path(folder, kMainLogName), first_step)),
      metrics_(join_path(folder, kMetricsName), past_.bytes),
      events_(folder, first_step) {
    try {
        if (!past_.last_step_row.empty()) write_step_events(Json::parse(past_.last_step_row, kMetricsName));
    } catch (const Error&) {  // one point of a chart is no reason not to resume
    }
    Json object = Json::object();
    std::string lines;
    for (const auto& [name, value] : settings) {
        object.set(name, value);
        lines += name + " " + value + "\n";
    }
    metrics_.append(row("start", first_step).set("settings", object).dump() + "\n");
    events_.text(first_step, "settings", to_valid_utf8(lines, Controls::kEscape));
}

Json RunLog::row(const char* kind, int step) const {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began_;
    Json row = Json::object();
    row.set("kind", kind).set("step", step).set("tokens", past_.tokens + (step - first_step_) * step_tokens_);
    row.set("seconds", std::round(1e3 * (past_.seconds + elapsed.count())) / 1e3);
    return row;
}

void RunLog::train(int step, const StepMetrics& m) {
    main_.append(format("s:%d trl:%.4f lr:%.6f norm:%.2f\n", step, m.loss, m.rate, m.grad_norm));
    Json line = row("train", step + 1);
    line.set("loss", m.loss).set("lr", m.rate).set("grad_norm", m.grad_norm);
    line.set("tokens_per_second", static_cast<float>(m.tokens_per_second));
    line.set("mfu", std::round(1e4 * m.share_of_peak) / 1e4);
    if (m.skipped) line.set("skipped", true);
    metrics_.append(line.dump() + "\n");
    write_step_events(line);
}

void RunLog::write_step_events(const Json& row) {
    const auto value = [&](const char* field) { return row.number_or(field, NAN); };
    events_.scalars(static_cast<int>(row.at("step").integer(0, INT32_MAX)),
                    {{"train/loss", value("loss")},
                     {"train/lr", value("lr")},
                     {"train/grad_norm", value("grad_norm")},
                     {"speed/tokens_per_second", value("tokens_per_second")},
                     {"speed/mfu", value("mfu")}});
}

void RunLog::validation(int step, float loss) {
    main_.append(format("s:%d tel:%.4f\n", step, loss));
    metrics_.append(row("val", step).set("val_loss", loss).dump() + "\n");
    events_.scalars(step, {{"val/loss", loss}});
}

void RunLog::hellaswag(int step, double accuracy) {
    main_.append(format("s:%d eval:%.4f\n", step, accuracy));
    metrics_.append(row("hellaswag", step).set("accuracy", accuracy).dump() + "\n");
    events_.scalars(step, {{"val/hellaswag", accuracy}});
}

void RunLog::sample(int step, const std::string& text) {
    metrics_.append(row("sample", step).set("text", text).dump() + "\n");
    events_.text(step, "sample", text);
}

void RunLog::sync() {
    main_.sync();
    metrics_.sync();
}

}  // namespace llmc
