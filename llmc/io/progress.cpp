#include "llmc/io/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

std::chrono::milliseconds period(bool terminal) { return std::chrono::milliseconds(terminal ? 200 : 10'000); }

bool stderr_can_redraw() {
    const char* kind = std::getenv("TERM");
    return ::isatty(STDERR_FILENO) && !(kind && std::strcmp(kind, "dumb") == 0);
}

size_t terminal_columns() {
    winsize size{};
    return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string format_duration(double seconds) {
    const long long whole = seconds > 0 ? std::llround(std::min(seconds, 1e12)) : 0;
    if (whole < 60) return format("%llds", whole);
    if (whole < 3600) return format("%lldm%02llds", whole / 60, whole % 60);
    return format("%lldh%02lldm", whole / 3600, whole / 60 % 60);
}

std::string format_bytes(uint64_t bytes) {
    if (bytes < 1000) return std::to_string(bytes) + " B";
    const char* prefix = "kMGTPE";
    double value = static_cast<double>(bytes) / 1000;
    for (; value >= 999.95; value /= 1000) prefix++;
    return format("%.1f %cB", value, *prefix);
}

std::string format_count(int64_t count) {
    std::string text = std::to_string(count);
    for (int at = static_cast<int>(text.size()) - 3; at > (count < 0 ? 1 : 0); at -= 3) text.insert(at, ",");
    return text;
}

Progress::Progress(const std::string& label, int64_t total, Unit unit, int64_t start)
    : label_(printable(label)),
      total_(total),
      start_(start),
      unit_(unit),
      terminal_(stderr_can_redraw()),
      began_(Clock::now()),
      next_(began_ + period(terminal_)) {}

std::string Progress::amount(int64_t n) const { return unit_ == Unit::kBytes ? format_bytes(n) : format_count(n); }

std::string Progress::eta(int64_t done, double seconds) const {
    return done > start_ ? ", ETA " + format_duration(seconds * (total_ - done) / (done - start_)) : "";
}

std::string Progress::line(int64_t done, double seconds, const std::string& note) const {
    std::string text = label_ + ": " + amount(done);
    if (total_ > 0) {
        const int percent = static_cast<int>(100.0 * std::min(done, total_) / total_);
        text += format(" of %s (%d%%)", amount(total_).c_str(), percent) + eta(done, seconds);
    }
    return note.empty() ? text : text + ", " + note;
}

// The layout follows from the width alone, so that nothing jumps as the figures change.
std::string Progress::bar(int64_t done, double seconds, const std::string& note, size_t columns) const {
    constexpr size_t kRoomForAll = 110;
    std::string text = line(done, seconds, note);
    if (total_ > 0) {
        const bool roomy = note.empty() || columns >= kRoomForAll;
        const double share = static_cast<double>(std::min(done, total_)) / static_cast<double>(total_);
        const size_t width = std::min<size_t>(columns / 6, 30), filled = static_cast<size_t>(share * width);
        text = (roomy ? label_ + " [" : "[") + std::string(filled, '#') + std::string(width - filled, '.') +
               format("] %d%%", static_cast<int>(100 * share));
        if (roomy) text += ", " + amount(done) + " of " + amount(total_);
        text += eta(done, seconds) + (note.empty() ? "" : ", " + note);
    }
    // A line that wrapped could not be erased.
    return text.substr(0, utf8_start(text, std::min(text.size(), columns - 1)));
}

void Progress::update(int64_t done, const std::string& note) {
    const Clock::time_point now = Clock::now();
    if (now < next_) return;
    next_ = now + period(terminal_);
    const double seconds = std::chrono::duration<double>(now - began_).count();
    if (terminal_) {
        std::fprintf(stderr, "\r%s\x1b[K", bar(done, seconds, note, terminal_columns()).c_str());
        drawn_ = true;
    } else {
        std::fprintf(stderr, "%s\n", line(done, seconds, note).c_str());
    }
}

void Progress::clear() {
    if (!std::exchange(drawn_, false)) return;
    std::fputs("\r\x1b[K", stderr);
    next_ = Clock::now();
}

}  // namespace llmc
