#include "dev/test/emulator/fibers.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

namespace emulator {

thread_local Thread* current = nullptr;

namespace {

constexpr size_t kStackBytes = 256 << 10;

#ifdef __x86_64__
// swapcontext makes a system call, which would be most of the run time.
struct Context {
    void* stack_pointer;
};
extern "C" void emulator_switch(Context* from, Context* to);
asm(R"(
    .pushsection .text
    .type emulator_switch, @function
emulator_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");

void prepare(Context& context, char* stack, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + kStackBytes) - 8;  // six registers, the entry, its return address
    frame[6] = reinterpret_cast<void*>(entry);
    frame[7] = nullptr;
    context.stack_pointer = frame;
}
#else
using Context = ucontext_t;
void emulator_switch(Context* from, Context* to) { swapcontext(from, to); }

void prepare(Context& context, char* stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack = {stack, 0, kStackBytes};
    makecontext(&context, entry, 0);
}
#endif

struct Fiber : Thread {
    Context context;
    int index = 0;
    bool finished = true;
    const unsigned* awaited = nullptr;  // it sleeps while *awaited is still `seen`
    unsigned seen = 0;
};

struct Barrier {
    int arrived = 0, votes = 0, last_votes = 0;
    unsigned generation = 0;

    void release() {
        last_votes = votes;
        arrived = votes = 0;
        generation++;
    }
};

struct Warp {
    Barrier barrier;
    Offer offers[2][64];  // by the generation's parity: a lane may be one exchange ahead of the others
};

// Blocks that are resident together.
struct ResidentBlocks {
    const Grid& grid;
    const std::function<void()>& kernel;
    std::vector<void*> shared;
    std::vector<std::atomic<uint64_t>> cluster_arrivals;
};

struct Block {
    ResidentBlocks* resident = nullptr;
    int member = 0, alive = 0;
    bool paused = false;  // the fiber that ran last is polling
    Context scheduler;
    std::vector<std::unique_ptr<Fiber>> fibers;
    std::vector<Warp> warps;
    Barrier barriers[16];
};

thread_local Block* block = nullptr;

Fiber& fiber() { return *static_cast<Fiber*>(current); }
void yield() { emulator_switch(&fiber().context, &block->scheduler); }

void sleep_until_released(const Barrier& barrier) {
    fiber().awaited = &barrier.generation;
    fiber().seen = barrier.generation;
    yield();
}

void fiber_main() {
    for (;;) {
        block->resident->kernel();
        fiber().finished = true;
        Barrier& all = block->barriers[0];  // threads that have returned no longer count
        if (--block->alive > 0 && all.arrived == block->alive) all.release();
        yield();
    }
}

// Blocks keep their fibers' stacks, and are lent to whichever thread needs one.
Block* block_for(int member) {
    static std::mutex mutex;
    static auto* blocks = new std::deque<Block>;
    const std::lock_guard<std::mutex> lock(mutex);
    while (static_cast<int>(blocks->size()) <= member) blocks->emplace_back();
    return &(*blocks)[member];
}

dim3 unflatten(uint64_t index, dim3 size) {
    return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
            static_cast<unsigned>(index / size.x / size.y)};
}

void start_fibers(const Grid& grid, uint64_t block_index, int threads) {
    while (static_cast<int>(block->fibers.size()) < threads) {
        // Stacks that all ended at a page's end would share a few sets of the cache, and each switch would miss it.
        const size_t stagger = block->fibers.size() * 576 % 4096;
        void* stack = mmap(nullptr, kStackBytes + stagger, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (stack == MAP_FAILED) stop("no memory for a fiber's stack");
        block->fibers.push_back(std::make_unique<Fiber>());
        prepare(block->fibers.back()->context, static_cast<char*>(stack) + stagger, fiber_main);
    }
    for (int t = 0; t < threads; t++) {
        Fiber& f = *block->fibers[t];
        f.thread_index = unflatten(t, grid.block);
        f.block_index = unflatten(block_index, grid.grid);
        f.block_size = grid.block;
        f.grid_size = grid.grid;
        f.lane = t % grid.warp_size;
        f.copies = f.wgmmas = {};
        f.index = t;
        f.finished = false;
        f.awaited = nullptr;
    }
    block->alive = threads;
    block->warps.resize((threads + grid.warp_size - 1) / grid.warp_size);
    for (Barrier& barrier : block->barriers) barrier = {};
}

struct Activity {
    bool advanced = false, polled = false;
};

// Runs the lanes of one warp until none can go on.
void run_warp(int first, int end, Activity& activity) {
    for (bool advanced = true; advanced;) {
        advanced = false;
        bool polled = false;
        for (int t = first; t < end; t++) {
            Fiber& f = *block->fibers[t];
            if (f.finished || (f.awaited != nullptr && *f.awaited == f.seen)) continue;
            f.awaited = nullptr;
            block->paused = false;
            current = &f;
            emulator_switch(&block->scheduler, &f.context);
            (block->paused ? polled : advanced) = true;
        }
        activity.advanced |= advanced && !polled;
        activity.polled |= polled;
        if (polled) return;
    }
}

void run_block(ResidentBlocks& resident, int member, uint64_t block_index, bool backwards) {
    const Grid& grid = resident.grid;
    const int threads = static_cast<int>(grid.block.x * grid.block.y * grid.block.z);
    block = block_for(member);
    block->resident = &resident;
    block->member = member;
    start_fibers(grid, block_index, threads);
    const int warps = static_cast<int>(block->warps.size());
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
    while (block->alive > 0) {
        Activity activity;
        for (int i = 0; i < warps; i++) {
            const int first = (backwards ? warps - 1 - i : i) * grid.warp_size;
            run_warp(first, std::min(threads, first + grid.warp_size), activity);
        }
        if (activity.advanced) continue;
        if (!activity.polled) stop("threads wait at a barrier or shuffle that the others never reach");
        if (std::chrono::steady_clock::now() > deadline) stop("a block has been polling for minutes");
        std::this_thread::yield();
    }
}

}  // namespace

void run_grid(const Grid& grid, const std::function<void()>& kernel) {
    const uint64_t blocks = uint64_t{grid.grid.x} * grid.grid.y * grid.grid.z;
    const uint64_t threads = uint64_t{grid.block.x} * grid.block.y * grid.block.z;
    if (grid.grid.x > 0x7fffffff || grid.grid.y > 65535 || grid.grid.z > 65535 || threads == 0 || threads > 1024 ||
        grid.grid.x % grid.cluster != 0) {
        stop("a GPU would refuse this grid or block size");
    }
    const int members = grid.cooperative ? static_cast<int>(blocks) : grid.cluster;
    ResidentBlocks resident{grid, kernel, std::vector<void*>(members), std::vector<std::atomic<uint64_t>>(members)};
    for (void*& shared : resident.shared) {
        if (posix_memalign(&shared, 1024, std::max<size_t>(grid.shared_bytes, 1)) != 0) stop("no shared memory");
    }
    for (uint64_t first = 0; first < blocks; first += members) {
        const bool backwards = first / members % 2 == 1;  // of the warps: a race may need either order to show
        for (void* shared : resident.shared) std::memset(shared, 0xff, grid.shared_bytes);
        std::vector<std::thread> others;
        for (int m = 1; m < members; m++) others.emplace_back(run_block, std::ref(resident), m, first + m, m % 2 == 1);
        run_block(resident, 0, first, backwards);
        for (std::thread& other : others) other.join();
    }
    for (void* shared : resident.shared) std::free(shared);
}

const Offer* warp_exchange(const void* mine, size_t bytes) {
    const int warp_size = block->resident->grid.warp_size;
    Warp& warp = block->warps[fiber().index / warp_size];
    Offer* offers = warp.offers[warp.barrier.generation % 2];
    if (bytes > 0) std::memcpy(offers[current->lane].bytes, mine, bytes);
    if (++warp.barrier.arrived == warp_size) {
        warp.barrier.release();
    } else {
        sleep_until_released(warp.barrier);
    }
    return offers;
}

int block_barrier(int id, int threads, bool wait, bool vote) {
    Barrier& barrier = block->barriers[id];
    barrier.votes += vote;
    if (++barrier.arrived == (threads > 0 ? threads : block->alive)) {
        barrier.release();
        if (wait) yield();  // keeps the order of the warps
    } else if (wait) {
        sleep_until_released(barrier);
    }
    return barrier.last_votes;
}

void cluster_barrier() {
    const Grid& grid = block->resident->grid;
    const uint64_t threads = uint64_t{grid.block.x} * grid.block.y * grid.block.z * grid.cluster;
    std::atomic<uint64_t>& arrivals = block->resident->cluster_arrivals[block->member / grid.cluster];
    const uint64_t goal = (arrivals++ / threads + 1) * threads;
    while (arrivals < goal) pause();
}

void pause() {
    block->paused = true;
    yield();
}

void* shared_memory(int cluster_rank) {
    const int cluster = block->resident->grid.cluster;
    return block->resident->shared[cluster_rank < 0 ? block->member : block->member / cluster * cluster + cluster_rank];
}

void stop(const char* reason) {
    std::fprintf(stderr, "emulator: %s\n", reason);
    std::abort();
}

}  // namespace emulator
