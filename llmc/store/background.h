// Jobs that run one after another on a thread of their own.
#pragma once

#include <functional>
#include <future>

namespace llmc {

// Once a job throws, the later ones are dropped, and `idle` and `wait` throw the same. It is destroyed only after the
// last has ended.
class Background {
  public:
    void add(std::function<void()> job) {
        last_ = std::async(std::launch::async, [before = std::move(last_), job = std::move(job)]() mutable {
            if (before.valid()) before.get();
            job();
        });
    }

    bool idle() {
        if (last_.valid() && last_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
        wait();
        return true;
    }

    void wait() {
        if (last_.valid()) last_.get();
    }

  private:
    std::future<void> last_;
};

}  // namespace llmc
