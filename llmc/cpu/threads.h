// Parallel loops. Which thread runs a task varies, so a result must depend on the task's index alone.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc::cpu {

// Physical cores in this process's affinity mask, capped by its cgroup's quota.
int usable_cores();
int thread_count();
void set_thread_count(int threads);  // 0, the default: OMP_NUM_THREADS if that is set, otherwise usable_cores()

// For a library inside a program that keeps OpenMP threads spinning, as PyTorch does: run on those, as many as OpenMP
// allows the caller, instead of competing with them. Does nothing in a build without OpenMP.
void use_openmp_threads(bool use);

// At least `bytes` of the calling thread's own, aligned to 64 and valid until it asks again.
void* thread_scratch(size_t bytes);

using TaskFunction = void (*)(const void* context, int64_t task);
void run_tasks(int64_t count, TaskFunction function, const void* context);

// Calls body(task) for each task in [0, count), and rethrows the first exception. A thread starts on its own run of
// neighbouring tasks, then helps the others. A loop started while another is running stays on the calling thread.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
    if (count == 1) return body(int64_t{0});
    run_tasks(
        count, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); }, &body);
}

// Calls body(begin, end) on [0, count) cut at the multiples of `chunk`, whatever the number of threads.
template <class Body>
void parallel_chunks(int64_t count, int64_t chunk, const Body& body) {
    parallel_for(ceil_div(count, chunk), [&](int64_t task) {
        const int64_t begin = task * chunk;
        body(begin, count - begin < chunk ? count : begin + chunk);
    });
}

}  // namespace llmc::cpu
