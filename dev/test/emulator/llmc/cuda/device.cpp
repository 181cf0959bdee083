// Replaces llmc/cuda/device.cpp in the emulator: device memory is host memory, and nothing runs behind the host.
#include "llmc/device.h"

#include "llmc/comm.h"
#include "llmc/cuda/common/launch.cuh"
#include "llmc/cuda/common/runtime.h"

namespace llmc {
namespace {

device::Options options;
bool shared_sms = false;
unsigned zeroed_counters[cuda::kCounters];

void forbid_while_recording() {
    if (emulator::recording) emulator::stop("a graph cannot hold an allocation, or a wait for the device");
}

// For a dry run: addresses that differ, with nothing behind them.
void* unbacked(size_t bytes) {
    static uintptr_t next = uintptr_t{1} << 44;
    return reinterpret_cast<void*>(std::exchange(next, next + round_up(static_cast<int64_t>(bytes) + 1, 256)));
}

}  // namespace

cudaStream_t cuda::stream() { return nullptr; }
bool cuda::warming_up() { return false; }
bool cuda::tf32_allowed() { return options.tf32; }
void device::share_processors(bool shared) { shared_sms = shared; }
bool cuda::sms_shared() { return shared_sms; }
unsigned* cuda::counters() { return zeroed_counters; }

// Fresh NaNs of exactly that size each time, so that an op cannot lean on what the last one left.
void* cuda::scratch(size_t bytes) {
    if (emulator::dry_run) return unbacked(bytes);
    static std::shared_ptr<void> latest;
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "allocate scratch memory");
    latest.reset(memory, cudaFree);
    if (emulator::recording) emulator::enqueue([kept = latest, bytes] { cudaMemset(kept.get(), 0xff, bytes); });
    return memory;
}

namespace device {

void open(const Options& wanted) {
    options = wanted;
    emulator::limits.arch = 90;
    emulator::limits = cuda::as_named_card(emulator::limits);
}
int count() { return 1; }
size_t free_bytes() { return size_t{8} << 30; }
size_t used_bytes() { return 0; }

void* allocate(size_t bytes) {
    forbid_while_recording();
    if (emulator::dry_run) return unbacked(bytes);
    void* memory = nullptr;
    cuda::check(cudaMalloc(&memory, bytes), "allocate memory");
    zero(memory, bytes);
    return memory;
}

void* reserve(size_t bytes) { return allocate(bytes); }
void release(void* memory) noexcept {
    if (!emulator::dry_run) cudaFree(memory);
}
void discard(const void*, size_t) {}
void synchronize() { forbid_while_recording(); }

void upload(void* to, const void* host, size_t bytes) {
    synchronize();
    copy(to, host, bytes);
}
void download(void* host, const void* from, size_t bytes) {
    if (emulator::dry_run) std::memset(host, 0, bytes);
    upload(host, from, bytes);
}
void copy(void* to, const void* from, size_t bytes) {
    emulator::enqueue([=] { cudaMemcpy(to, from, bytes, cudaMemcpyDefault); });
}
void zero(void* to, size_t bytes) {
    emulator::enqueue([=] { cudaMemset(to, 0, bytes); });
}

struct Graph::Recording {
    std::vector<emulator::Work> work;
};

// As on a GPU, so that an argument that changes between replays is found out here.
void Graph::run(const std::function<void()>& body) {
    if (recording_) {
        for (const emulator::Work& work : recording_->work) work();
        return;
    }
    body();
    if (emulator::dry_run) return;
    if (comm::place().count > 1) return;  // collectives here run on the host, and cannot be recorded
    recording_ = std::make_shared<Recording>();
    emulator::recording = &recording_->work;
    body();
    emulator::recording = nullptr;
}

std::shared_ptr<char> allocate_staging(size_t bytes) { return make_array<char>(bytes); }

}  // namespace device
}  // namespace llmc
