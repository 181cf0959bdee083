#include "llmc/infer/stop_filter.h"

#include <algorithm>
#include <utility>

namespace llmc {

StopFilter::StopFilter(std::vector<std::string> stops) : stops_(std::move(stops)) {}

std::string StopFilter::push(std::string_view piece) {
    if (stopped_) return "";
    held_ += piece;

    // The stop that is complete soonest wins, and then the longest, so the cut does not depend on the pieces.
    std::pair<size_t, size_t> end_and_start{std::string::npos, std::string::npos};
    for (const std::string& stop : stops_) {
        const size_t start = held_.find(stop);
        if (start != std::string::npos) end_and_start = std::min(end_and_start, {start + stop.size(), start});
    }
    if (end_and_start.second != std::string::npos) {
        stopped_ = true;
        return std::exchange(held_, "").substr(0, end_and_start.second);
    }

    const auto may_begin_stop = [&](size_t start) {
        const std::string_view tail = std::string_view(held_).substr(start);
        return std::any_of(stops_.begin(), stops_.end(),
                           [&](std::string_view stop) { return stop.substr(0, tail.size()) == tail; });
    };
    size_t safe = 0;
    while (safe < held_.size() && !may_begin_stop(safe)) safe++;
    std::string shown = held_.substr(0, safe);
    held_.erase(0, safe);
    return shown;
}

std::string StopFilter::finish() { return std::exchange(held_, ""); }

}  // namespace llmc
