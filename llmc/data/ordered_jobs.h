// Runs jobs on several threads and hands over their results in the order they were given.
#pragma once

#include <sched.h>

#include <deque>
#include <functional>
#include <future>
#include <thread>
#include <utility>

namespace llmc {

// One more than the threads, so that none idles while the oldest job is awaited. 0 threads means every core.
inline int job_slots(int threads) {
    cpu_set_t allowed;
    if (threads == 0) {
        threads = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : static_cast<int>(std::thread::hardware_concurrency());
    }
    return threads <= 1 ? 1 : threads + 1;
}

// A job is told its slot, from 0 to `slots` - 1, and no two jobs run in one slot at once. A job's exception is thrown
// in its turn, so the first error is the same for any number of slots.
template <class Result>
class OrderedJobs {
  public:
    OrderedJobs(int slots, std::function<void(Result)> consume) : slots_(slots), consume_(std::move(consume)) {}

    // `bytes` is the size of the job's input. Waits while too much is in hand.
    template <class Job>
    void submit(size_t bytes, Job job) {
        while (running_.size() == slots_ || (!running_.empty() && bytes_ + bytes > kMaxBytes)) finish_oldest();
        const auto policy = slots_ == 1 ? std::launch::deferred : std::launch::async;
        running_.emplace_back(bytes, std::async(policy, std::move(job), static_cast<int>(submitted_++ % slots_)));
        bytes_ += bytes;
    }

    void finish() {
        while (!running_.empty()) finish_oldest();
    }

  private:
    static constexpr size_t kMaxBytes = size_t{160} << 20;

    void finish_oldest() {
        auto [bytes, result] = std::move(running_.front());
        running_.pop_front();
        bytes_ -= bytes;
        try {
            consume_(result.get());
        } catch (...) {
            running_.clear();
            throw;
        }
    }

    size_t slots_, submitted_ = 0, bytes_ = 0;
    std::function<void(Result)> consume_;
    std::deque<std::pair<size_t, std::future<Result>>> running_;
};

}  // namespace llmc
