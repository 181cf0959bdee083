// Progress with an ETA, on stderr. A terminal gets a bar, redrawn. Anything else gets a plain line every ten
// seconds, so short jobs print nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace llmc {

std::string format_duration(double seconds);  // "42s", "3m05s", "2h10m"
std::string format_bytes(uint64_t bytes);     // "512 B", "10.8 MB"
std::string format_count(int64_t count);      // "305,260"

class Stopwatch {
  public:
    double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count(); }

  private:
    std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

// For use by one thread at a time.
class Progress {
  public:
    enum class Unit { kCount, kBytes };

    // A `total` of 0 means unknown. `start` is what was done before, as by a resumed run; the ETA leaves it out.
    Progress(const std::string& label, int64_t total, Unit unit = Unit::kCount, int64_t start = 0);
    ~Progress() { clear(); }
    Progress(const Progress&) = delete;
    Progress& operator=(const Progress&) = delete;

    // Cheap enough to call often. `note` ends the line, as in "loss 3.21".
    void update(int64_t done, const std::string& note = "");
    // Erases the terminal's line until the next update. Call it before printing anything else.
    void clear();
    // What `update` shows after `seconds`: as a plain line, and on a terminal of this width.
    std::string line(int64_t done, double seconds, const std::string& note) const;
    std::string bar(int64_t done, double seconds, const std::string& note, size_t columns) const;

  private:
    using Clock = std::chrono::steady_clock;
    std::string amount(int64_t n) const;
    std::string eta(int64_t done, double seconds) const;

    std::string label_;
    int64_t total_, start_;
    Unit unit_;
    bool terminal_, drawn_ = false;
    Clock::time_point began_, next_;
};

}  // namespace llmc
