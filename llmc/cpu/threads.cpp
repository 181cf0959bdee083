// The work-stealing thread pool. A loop ends when its tasks are done, not when every thread has passed a barrier as in
// OpenMP, so a worker that the system is not running delays nobody unless it holds a task.
#include "llmc/cpu/threads.h"

#include <sched.h>
#include <strings.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <system_error>
#include <thread>
#ifdef _OPENMP
#include <omp.h>
#endif

namespace llmc::cpu {
namespace {

constexpr int kMaxThreads = 512;

// ---- How many

int physical_cores() {
#ifdef __linux__
    cpu_set_t mask;
    if (sched_getaffinity(0, sizeof mask, &mask) == 0) {
        std::set<std::string> cores;
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &mask)) continue;
            std::string siblings = std::to_string(cpu);
            std::ifstream("/sys/devices/system/cpu/cpu" + siblings + "/topology/thread_siblings_list") >> siblings;
            cores.insert(siblings);
        }
        return static_cast<int>(cores.size());
    }
#endif
    return static_cast<int>(std::thread::hardware_concurrency());
}

// The tightest quota, in cores rounded up, of cgroup v1's root and of our v2 group and its parents.
int quota_cores() {
    int64_t cores = kMaxThreads, quota = 0, period = 0;
    const auto tighten = [&] {
        if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
    };
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
    tighten();
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        if (line.rfind("0::/", 0) != 0) continue;
        for (std::string group = line.substr(3);; group.erase(group.rfind('/'))) {
            if (std::ifstream("/sys/fs/cgroup" + group + "/cpu.max") >> quota >> period) tighten();
            if (group.empty()) break;
        }
    }
    return static_cast<int>(cores);
}

int default_threads() {
    const char* text = std::getenv("OMP_NUM_THREADS");
    const int wanted = text != nullptr ? std::atoi(text) : 0;
    return wanted > 0 ? wanted : usable_cores();
}

// ---- Waiting

// Long enough to bridge the gaps between ops, far shorter than a time slice.
std::chrono::microseconds spin_time() {
    const char* policy = std::getenv("OMP_WAIT_POLICY");
    return std::chrono::microseconds(policy != nullptr && strcasecmp(policy, "passive") == 0 ? 5 : 300);
}

// A condition that is awaited by spinning, then by sleeping.
class Signal {
  public:
    template <class Ready>
    void wait(Ready ready) {
        const auto deadline = std::chrono::steady_clock::now() + spin_;
        do {
            for (int i = 0; i < 64; i++) {
                if (ready()) return;
#ifdef __x86_64__
                __builtin_ia32_pause();
#endif
            }
        } while (std::chrono::steady_clock::now() < deadline);
        std::unique_lock lock(mutex_);
        sleepers_++;
        changed_.wait(lock, ready);
        sleepers_--;
    }

    void notify() {
        if (sleepers_ == 0) return;
        const std::lock_guard lock(mutex_);
        changed_.notify_all();
    }

  private:
    const std::chrono::microseconds spin_ = spin_time();
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
};

// ---- Placing

int current_cpu() {
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
}

// On a busy machine Linux wakes a worker on its waker's core, and is slow to part them. Pinning would part them too,
// but for good, whatever else came to run there.
void leave_cpu([[maybe_unused]] int cpu, [[maybe_unused]] int threads) {
#ifdef __linux__
    cpu_set_t mask;
    if (cpu != current_cpu() || sched_getaffinity(0, sizeof mask, &mask) != 0 || CPU_COUNT(&mask) < threads) return;
    cpu_set_t others = mask;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof mask, &mask);
#endif
}

// ---- Running

// One loop's tasks, dealt into a run for each thread.
class Loop {
  public:
    void deal(int64_t count, int threads, TaskFunction function, const void* context) {
        threads_ = threads;
        function_ = function;
        context_ = context;
        for (int t = 0; t < threads; t++) {
            runs_[t].next.store(count * t / threads, std::memory_order_relaxed);
            runs_[t].end = count * (t + 1) / threads;
        }
    }

    void work(int thread) {
        if (thread >= threads_) return;
        try {
            for (int i = 0; i < threads_; i++) {
                Run& run = runs_[(thread + i) % threads_];
                while (run.next.load(std::memory_order_relaxed) < run.end) {
                    const int64_t task = run.next.fetch_add(1, std::memory_order_relaxed);
                    if (task < run.end) function_(context_, task);
                }
            }
        } catch (...) {
            if (!failed_.exchange(true)) failure_ = std::current_exception();
        }
    }

    void rethrow_failure() {
        if (!failed_) return;
        failed_ = false;
        std::rethrow_exception(failure_);
    }

  private:
    struct alignas(64) Run {
        std::atomic<int64_t> next{0};
        int64_t end = 0;
    };
    int threads_ = 0;
    TaskFunction function_ = nullptr;
    const void* context_ = nullptr;
    std::atomic<bool> failed_{false};
    std::exception_ptr failure_;
    Run runs_[kMaxThreads];
};

class Pool {
  public:
    Loop loop;

    // Works on `loop` with whichever workers turn up in time.
    void run(int threads) {
        hire(threads - 1);
        const uint64_t number = door_ / kNextLoop + 1;
        caller_cpu_.store(current_cpu(), std::memory_order_relaxed);
        door_ = number * kNextLoop + kOpen;
        opened_.notify();
        loop.work(0);
        door_ -= kOpen;
        emptied_.wait([&] { return door_ % kOpen == 0; });
    }

    // Workers beyond this many sleep instead of spinning.
    void keep_awake(int workers) {
        awake_ = workers;
        recalled_.notify();
    }

  private:
    // door_ holds the loop's number, whether it may still be joined, and how many workers are inside.
    static constexpr uint64_t kOpen = 1 << 16, kNextLoop = 1 << 17;

    void hire(int workers) {
        try {
            for (; workers_ < workers; workers_++) std::thread(&Pool::serve, this, workers_ + 1).detach();
        } catch (const std::system_error&) {
            return;  // the threads that exist take over the missing ones' runs
        }
    }

    void serve(int thread) {
        for (uint64_t seen = 0;;) {
            if (thread > awake_) recalled_.wait([&] { return thread <= awake_; });
            opened_.wait([&] { return door_ / kNextLoop != seen; });
            leave_cpu(caller_cpu_.load(std::memory_order_relaxed), thread_count());
            uint64_t door = door_;
            while ((door & kOpen) != 0 && !door_.compare_exchange_weak(door, door + 1)) continue;
            seen = door / kNextLoop;
            if ((door & kOpen) == 0) continue;
            loop.work(thread);
            if (--door_ % kNextLoop == 0) emptied_.notify();
        }
    }

    int workers_ = 0;
    std::atomic<int> awake_{kMaxThreads};
    alignas(64) std::atomic<uint64_t> door_{0};
    std::atomic<int> caller_cpu_{-1};
    alignas(64) Signal opened_, emptied_, recalled_;
};

// Never destroyed: its workers outlive main.
Pool& pool() {
    static Pool* const instance = new Pool;
    return *instance;
}

std::atomic<int> chosen_threads{0};
std::atomic<bool> on_openmp{false}, running{false};

void work_together(int threads) {
#ifdef _OPENMP
    if (on_openmp) {
#pragma omp parallel num_threads(thread_count())
        pool().loop.work(omp_get_thread_num());
        return;
    }
#endif
    pool().run(threads);
}

}  // namespace

int usable_cores() { return std::max(1, std::min(physical_cores(), quota_cores())); }

int thread_count() {
    if (chosen_threads > 0) return chosen_threads;
#ifdef _OPENMP
    if (on_openmp) return std::min(omp_get_max_threads(), kMaxThreads);
#endif
    static const int threads = std::min(default_threads(), kMaxThreads);
    return threads;
}

void set_thread_count(int threads) {
    chosen_threads = std::min(threads, kMaxThreads);
    pool().keep_awake(thread_count() - 1);
}

void use_openmp_threads(bool use) { on_openmp = use; }

void* thread_scratch(size_t bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    thread_local std::unique_ptr<Line[]> lines;
    thread_local size_t capacity = 0;
    if (bytes > capacity) {
        const size_t count = std::max(bytes, capacity * 2) / sizeof(Line) + 1;
        lines.reset(new Line[count]);
        capacity = count * sizeof(Line);
    }
    return lines.get();
}

void run_tasks(int64_t count, TaskFunction function, const void* context) {
    const int threads = static_cast<int>(std::min<int64_t>(count, thread_count()));
    if (threads <= 1 || running.exchange(true)) {
        for (int64_t task = 0; task < count; task++) function(context, task);
        return;
    }
    struct Done {
        ~Done() { running.store(false, std::memory_order_release); }
    } const done;
    pool().loop.deal(count, threads, function, context);
    work_together(threads);
    pool().loop.rethrow_failure();
}

}  // namespace llmc::cpu
