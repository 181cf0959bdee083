#include "llmc/watch/page.h"

#include <algorithm>

#include "llmc/base/dtype.h"
#include "llmc/io/file.h"
#include "llmc/io/json.h"

// Paths are from the checkout's root, where the compiler runs.
asm(R"(
    .pushsection .rodata
llmx_page_html:
    .incbin "llmc/watch/page.html"
    .byte 0
llmx_page_js:
    .incbin "llmc/watch/page.js"
    .byte 0
    .popsection
)");
extern "C" __attribute__((visibility("hidden"))) const char llmx_page_html[], llmx_page_js[];

namespace llmc {
namespace {

// Several to a pixel, which leaves room to zoom.
constexpr int64_t kMaxBuckets = 4000, kMaxSamples = 100;

// Neighbouring points become one, which keeps their least and greatest so that no spike is lost. `broken` lists the
// buckets that hold a value which was not finite.
Json series_to_json(const std::vector<Point>& points) {
    const auto size = static_cast<int64_t>(points.size());
    const int64_t width = ceil_div(size, kMaxBuckets);
    Json step = Json::array(), tokens = step, seconds = step, mean = step, low = step, high = step, broken = step;
    const Point* least = nullptr;
    for (int64_t first = 0; first < size; first += width) {
        const int64_t end = std::min(size, first + width);
        double sum = 0;
        float lowest = INFINITY, highest = -INFINITY;
        int64_t count = 0;
        for (int64_t i = first; i < end; i++) {
            const float value = points[i].value;
            if (std::isnan(value)) continue;
            sum += value, count++;
            lowest = std::min(lowest, value), highest = std::max(highest, value);
            if (!least || value < least->value) least = &points[i];
        }
        const Point& last = points[end - 1];
        step.push(last.step), tokens.push(last.tokens), seconds.push(last.seconds);
        mean.push(count > 0 ? static_cast<float>(sum / count) : NAN);
        if (width > 1) low.push(lowest), high.push(highest);
        if (count < end - first) broken.push(first / width);
    }
    Json series = Json::object();
    series.set("step", step).set("tokens", tokens).set("seconds", seconds).set("mean", mean).set("broken", broken);
    series.set("width", width).set("last", points.back().value);
    if (width > 1) series.set("low", low).set("high", high);
    if (least) series.set("least", least->value).set("least_step", least->step);
    return series;
}

Json run_to_json(const History& run) {
    Json settings = Json::array(), series = Json::object(), samples = Json::array();
    for (const auto& [name, value] : run.settings) settings.push(Json::array().push(name).push(value));
    for (const auto& [name, points] : run.series) series.set(name, series_to_json(points));
    const auto count = static_cast<int64_t>(run.samples.size());
    const int64_t stride = std::max<int64_t>(1, ceil_div(count, kMaxSamples));
    for (int64_t i = count > 0 ? (count - 1) % stride : 0; i < count; i += stride) {
        samples.push(Json::object().set("step", run.samples[i].step).set("text", run.samples[i].text));
    }
    return Json::object().set("name", run.name).set("settings", settings).set("series", series).set("samples", samples);
}

void fill(std::string& page, std::string_view marker, const std::string& content) {
    page.replace(page.find(marker), marker.size(), content);
}

}  // namespace

std::string plot_page(const std::vector<History>& runs) {
    Json all = Json::array();
    for (const History& run : runs) all.push(run_to_json(run));
    // With no "<", nothing in a name or a sample can end the element that holds the data.
    std::string data;
    for (const char letter : all.dump()) letter == '<' ? data += "\\u003c" : data += letter;
    std::string page = llmx_page_html;
    fill(page, "@SCRIPT@", llmx_page_js);
    fill(page, "@RUNS@", data);
    return page;
}

bool is_plot_page(const std::string& path) {
    return first_bytes(path, 1024).find("<title>llmx runs</title>") != std::string::npos;
}

}  // namespace llmc
