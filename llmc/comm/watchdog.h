// A thread that ends this process, with the cause, once another rank has failed, died or stalled. Without it, a
// collective would wait for that rank for ever. News goes over the control channels to rank 0, which passes it on.
//
// An error arrives as a message, and a death as a closed channel. A stall is harder to place, since every healthy rank
// times out alike. So rank 0 then asks who is waiting, and blames those that do not answer.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "llmc/comm/channel.h"
#include "llmc/comm/transport.h"

namespace llmc::comm {

class Watchdog {
  public:
    Watchdog(Channels channels, const Transport& transport, double timeout);
    ~Watchdog();

    // The timeout runs from the outermost of these, and anew from each inner one's end.
    void begin_wait() { depth_++; }
    void end_wait() { waits_ended_++, depth_--; }

    // Either ends the watch, and tells the others that this rank is leaving.
    void say_goodbye();
    void say_failed(const std::string& cause);

  private:
    void watch();
    void stop();
    void hear(int rank);
    void judge_wait(double waited);
    void send_to_all(Kind kind, const std::string& text = "");
    [[noreturn]] void end_process(const std::string& cause);

    Channels channels_;
    const Transport& transport_;
    const double timeout_, grace_;
    std::atomic<int> depth_{0};
    std::atomic<uint64_t> waits_ended_{0};

    std::vector<bool> left_, also_waiting_;  // by rank
    std::optional<Deadline> verdict_due_, async_error_due_;

    std::mutex mutex_;
    std::condition_variable wake_;
    bool stopping_ = false;
    std::thread thread_;
};

}  // namespace llmc::comm
