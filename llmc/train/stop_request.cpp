#include "llmc/train/stop_request.h"

#include <atomic>
#include <csignal>

#include "llmc/comm.h"

namespace llmc {
namespace {

struct Caught {
    int signal;
    const char* name;
    struct sigaction before;
};
// SIGPIPE is among them because Ctrl-C also ends the `tee` that reads our output.
Caught caught[] = {{SIGTERM, "SIGTERM", {}},
                   {SIGINT, "SIGINT", {}},
                   {SIGUSR1, "SIGUSR1", {}},
                   {SIGHUP, "SIGHUP", {}},
                   {SIGPIPE, "SIGPIPE", {}}};

std::atomic<int> first_signal{0};

void note_signal(int signal) {
    int none = 0;
    first_signal.compare_exchange_strong(none, signal);
}

}  // namespace

StopRequest::StopRequest(double max_seconds) : max_seconds_(max_seconds) {
    first_signal = 0;
    for (Caught& entry : caught) {
        ::sigaction(entry.signal, nullptr, &entry.before);
        if (entry.before.sa_handler == SIG_IGN) continue;  // as under nohup
        struct sigaction action {};
        action.sa_handler = note_signal;
        action.sa_flags = SA_RESTART | (entry.signal == SIGINT ? SA_RESETHAND : 0);
        ::sigaction(entry.signal, &action, nullptr);
    }
}

StopRequest::~StopRequest() {
    for (const Caught& entry : caught) ::sigaction(entry.signal, &entry.before, nullptr);
}

bool StopRequest::noticed() const {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began_;
    return first_signal != 0 || (max_seconds_ > 0 && elapsed.count() >= max_seconds_);
}

bool StopRequest::made() {
    constexpr int kNoRequest = -1;
    if (made_) return true;
    for (const int64_t request : comm::gather(noticed() ? first_signal.load() : kNoRequest)) {
        made_ |= request != kNoRequest;
        if (signal_ == 0 && request > 0) signal_ = static_cast<int>(request);
    }
    return made_;
}

std::string StopRequest::cause() const {
    for (const Caught& entry : caught) {
        if (entry.signal == signal_) return entry.name;
    }
    return "--max-time";
}

int StopRequest::exit_code() const { return signal_ == 0 ? 0 : 128 + signal_; }

}  // namespace llmc
