#include "llmc/watch/history.h"

#include <cinttypes>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"
#include "llmc/io/text_input.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/watch/run_log.h"

namespace llmc {
namespace {

void add(History& history, const char* name, Point point, double value) {
    std::vector<Point>& series = history.series[name];
    while (!series.empty() && series.back().step >= point.step) series.pop_back();
    point.value = std::isfinite(static_cast<float>(value)) ? static_cast<float>(value) : NAN;
    series.push_back(point);
}

void add_metrics_row(History& history, const Json& row) {
    const std::string& kind = row.at("kind").string();
    const int64_t step = row.at("step").integer(0);
    const Point point{static_cast<double>(step), row.number_or("tokens", NAN),
                      static_cast<float>(row.number_or("seconds", NAN))};
    const auto value = [&](const char* field) { return row.at(field).is_null() ? NAN : row.at(field).number(); };
    if (kind == "train") {
        add(history, "loss", point, value("loss"));
        for (const char* field : {"lr", "grad_norm", "tokens_per_second"}) {
            add(history, field, point, row.number_or(field, NAN));
        }
    } else if (kind == "val") {
        add(history, "val_loss", point, value("val_loss"));
    } else if (kind == "hellaswag") {
        add(history, "hellaswag", point, value("accuracy"));
    } else if (kind == "sample") {
        history.samples.push_back({step, row.at("text").string()});
    } else if (kind == "start") {
        for (const Json& setting : row.at("settings").members()) history.settings[setting.key()] = setting.string();
    }
}

// Older versions of llm.c write a training line without its rate and norm.
void add_main_log_line(History& history, const std::string& line, const std::string& where, int64_t step_tokens) {
    int step = 0, used = 0;
    double value = 0, rate = 0, norm = 0;
    const auto at = [&](int done) {
        return Point{static_cast<double>(done), step_tokens > 0 ? static_cast<double>(step_tokens) * done : NAN};
    };
    const auto whole = [&] { return line.find_first_not_of(" \t", used) == std::string::npos; };
    const char* text = line.c_str();
    if (const int found =
            std::sscanf(text, "s:%9d trl:%lf%n lr:%lf norm:%lf%n", &step, &value, &used, &rate, &norm, &used);
        found >= 2 && whole()) {
        add(history, "loss", at(step + 1), value);
        if (found < 4) return;
        add(history, "lr", at(step + 1), rate);
        add(history, "grad_norm", at(step + 1), norm);
    } else if (std::sscanf(text, "s:%9d tel:%lf%n", &step, &value, &used) == 2 && whole()) {
        add(history, "val_loss", at(step), value);
    } else if (std::sscanf(text, "s:%9d eval:%lf%n", &step, &value, &used) == 2 && whole()) {
        add(history, "hellaswag", at(step), value);
    } else {
        fail("%s is %s, which is a line of neither metrics.jsonl nor main.log", where.c_str(), quote(line).c_str());
    }
}

std::string log_in(const std::string& folder) {
    for (const char* name : {kMetricsName, kMainLogName}) {
        if (path_exists(join_path(folder, name))) return join_path(folder, name);
    }
    fail("%s holds neither %s nor %s; name the folder that a run had as --out", folder.c_str(), kMetricsName,
         kMainLogName);
}

// As opposed to saved again by an editor, with a byte-order mark, another encoding or other line ends.
bool is_as_written(const std::string& log) {
    const std::string start = first_bytes(log, 1 << 16);
    return (starts_with(start, "{\"") || starts_with(start, "s:")) && start.find('\r') == std::string::npos;
}

// A full disk, a crash or a write that is under way leaves part of a line, and the rest of the log is still good.
History read_log(const std::string& path, const TextOptions& options, int64_t step_tokens) {
    History history;
    TextInput input(path, options);
    int64_t number = 0, torn = 0;
    std::string first_problem;
    const auto take = [&](std::string_view line) {
        number++;
        line.remove_prefix(std::min(line.size(), line.find_first_not_of(" \t")));
        if (line.empty()) return;
        const std::string where = input.name() + " line " + std::to_string(number);
        try {
            if (line[0] == '{') return add_metrics_row(history, Json::parse(line, where));
            add_main_log_line(history, std::string(line), where, step_tokens);
        } catch (const Error& error) {
            if (torn++ == 0) first_problem = error.what();
        }
    };

    std::string text;
    while (input.read(text)) {
        size_t start = 0;
        for (size_t end; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
            take(std::string_view(text).substr(start, end - start));
        }
        text.erase(0, start);
        if (text.size() > kMaxJsonBytes) fail("%s has a line too long for a log", input.name().c_str());
    }
    take(text);
    if (history.series.empty() && torn > 0) throw Error(first_problem);
    if (history.series.empty()) fail("%s holds no step or validation yet", input.name().c_str());
    if (torn == 1) notice("note: passing over a damaged line: %s", first_problem.c_str());
    if (torn > 1) notice("note: passing over %" PRId64 " damaged lines; the first: %s", torn, first_problem.c_str());
    return history;
}

}  // namespace

History read_history(const std::string& path, int64_t step_tokens) {
    const std::string log = is_directory(path) ? log_in(path) : path;
    // A tear can split a character, and a crash can leave zero bytes, so a log as a run wrote it is not decoded.
    TextOptions options;
    options.raw = is_as_written(log);
    History history = read_log(log, options, step_tokens);
    history.name = path;
    return history;
}

}  // namespace llmc
