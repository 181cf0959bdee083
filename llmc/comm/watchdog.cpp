#include "llmc/comm/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "llmc/base/printable.h"
#include "llmc/comm/rendezvous.h"

namespace llmc::comm {
namespace {

// Time is counted in these, so that it stands still while the whole job is suspended.
constexpr std::chrono::duration<double> kTick(0.1);

}  // namespace

Watchdog::Watchdog(Channels channels, const Transport& transport, double timeout)
    : channels_(std::move(channels)),
      transport_(transport),
      timeout_(timeout),
      grace_(std::clamp(timeout / 2, 0.5, 2.0)),
      left_(channels_.size()),
      thread_([this] { watch(); }) {}

Watchdog::~Watchdog() { stop(); }

void Watchdog::stop() {
    if (!thread_.joinable()) return;
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
}

void Watchdog::say_goodbye() {
    stop();
    send_to_all(kGoodbye);
}

void Watchdog::say_failed(const std::string& cause) {
    stop();
    send_to_all(kFailed, cause);
}

void Watchdog::send_to_all(Kind kind, const std::string& text) {
    for (const auto& channel : channels_) {
        if (channel) channel->send(kind, text);
    }
}

void Watchdog::end_process(const std::string& cause) {
    send_to_all(kFailed, cause);
    channels_.clear();
    // Past stdio, whose locks the main thread may hold.
    const std::string line = "error: " + printable(cause) + "\n";
    [[maybe_unused]] const ssize_t put = ::write(STDERR_FILENO, line.data(), line.size());
    ::_exit(1);
}

void Watchdog::watch() {
    std::unique_lock lock(mutex_);
    double waited = 0;
    for (uint64_t ended = 0; !wake_.wait_for(lock, kTick, [&] { return stopping_; });) {
        for (size_t rank = 0; rank < channels_.size(); rank++) {
            if (channels_[rank] && !left_[rank]) hear(static_cast<int>(rank));
        }
        const uint64_t ended_before = std::exchange(ended, waits_ended_);
        waited = depth_ > 0 && ended == ended_before ? waited + kTick.count() : 0;
        judge_wait(waited);

        // Another rank's own account, if one comes, says more than the transport can.
        if (const std::string async_error = transport_.async_error(); !async_error.empty()) {
            if (!async_error_due_) async_error_due_.emplace(grace_);
            if (async_error_due_->passed()) end_process(format("rank %d: %s", place().rank, async_error.c_str()));
        }
    }
}

void Watchdog::hear(int rank) {
    Channel& channel = *channels_[rank];
    while (const std::optional<Message> message = channel.receive()) {
        if (message->kind == kFailed) end_process(message->text);
        if (message->kind == kGoodbye) left_[rank] = true;
        if (message->kind == kRollCall && depth_ > 0) channel.send(kAlsoWaiting);
        if (message->kind == kAlsoWaiting && verdict_due_) also_waiting_[rank] = true;
        if (message->kind == kTimedOut) judge_wait(timeout_);
    }
    if (channel.closed() && !left_[rank])
        end_process(format("rank %d was killed, or crashed, or its node is gone", rank));
}

// The ranks that hold the job up are those that are not waiting themselves.
void Watchdog::judge_wait(double waited) {
    if (!verdict_due_ && waited >= timeout_) {
        verdict_due_.emplace(leads() ? grace_ : 2 * grace_);
        also_waiting_.assign(channels_.size(), false);
        send_to_all(leads() ? kRollCall : kTimedOut);
    }
    if (!verdict_due_ || !verdict_due_->passed()) return;
    also_waiting_[0] = leads() && depth_ > 0;
    std::vector<int> stalled;
    for (size_t rank = 0; rank < also_waiting_.size(); rank++) {
        if (!also_waiting_[rank]) stalled.push_back(static_cast<int>(rank));
    }
    end_process((stalled.empty() ? "a device or the network stalled: every rank"
                                 : name_ranks(stalled) + " stalled: the others") +
                format(" waited %g s, which --rank-timeout sets", timeout_));
}

}  // namespace llmc::comm
