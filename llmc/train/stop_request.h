// Turns signals and a time limit into a request that the loop answers between steps, where it can save.
#pragma once

#include <chrono>
#include <string>

namespace llmc {

// One at a time. SIGTERM, SIGINT, SIGUSR1, SIGHUP and SIGPIPE are caught while it lives, unless they were being
// ignored. A second SIGINT ends the process at once.
class StopRequest {
  public:
    explicit StopRequest(double max_seconds);  // 0: no limit
    ~StopRequest();
    StopRequest(const StopRequest&) = delete;
    StopRequest& operator=(const StopRequest&) = delete;

    bool noticed() const;  // by this rank
    bool made();           // on any rank; all of them ask together
    std::string cause() const;
    int exit_code() const;  // 128 + the signal, or 0 at the time limit

  private:
    double max_seconds_;
    bool made_ = false;
    int signal_ = 0;
    std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

}  // namespace llmc
