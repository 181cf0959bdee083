// The emulator runs CUDA kernels, unedited, on a CPU. Each CUDA thread is a fiber that runs until it must wait for
// another; each warp runs as far ahead of the others as it can, so a missing barrier shows as a wrong result. Shared
// memory starts as NaNs, and a barrier or shuffle that not every thread reaches stops the program.
// It checks indexing, tails and reductions; not speed, memory ordering, TMA or cuBLASLt.
#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_) {}
};

namespace emulator {

// Work that a thread has started and not yet waited for, in the groups that it committed.
class Deferred {
  public:
    void add(std::function<void()> work) { open_.push_back(std::move(work)); }
    void commit() { groups_.push_back(std::exchange(open_, {})); }
    void finish_all_but(size_t pending) {
        for (; groups_.size() > pending; groups_.erase(groups_.begin())) {
            for (const auto& work : groups_.front()) work();
        }
    }

  private:
    std::vector<std::function<void()>> open_;
    std::vector<std::vector<std::function<void()>>> groups_;
};

struct Thread {
    dim3 thread_index, block_index, block_size, grid_size;
    int lane;
    Deferred copies, wgmmas;
};

// The CUDA thread that is running.
extern thread_local Thread* current;

struct Grid {
    dim3 grid, block;
    size_t shared_bytes;
    int warp_size;
    int cluster;
    bool cooperative;
};

// Blocks that may wait for each other (a cluster, or a cooperative grid) each get an operating-system thread.
void run_grid(const Grid& grid, const std::function<void()>& kernel);

// Every lane of the warp offers up to kLaneBytes. Returns all lanes' offers, valid until the warp's next exchange.
inline constexpr size_t kLaneBytes = 32;
struct Offer {
    alignas(8) unsigned char bytes[kLaneBytes];
};
const Offer* warp_exchange(const void* mine, size_t bytes);

// Barrier 0 with `threads` 0 is __syncthreads. Returns how many of the threads voted true.
int block_barrier(int id, int threads, bool wait = true, bool vote = false);
void cluster_barrier();
void pause();

// The dynamic shared memory of this block, or of the block with that rank in its cluster.
void* shared_memory(int cluster_rank = -1);

[[noreturn]] void stop(const char* reason);

}  // namespace emulator
