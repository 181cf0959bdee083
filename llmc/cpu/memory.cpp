// The memory half of device.h: host memory, in huge pages where it is large.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "llmc/base/error.h"
#include "llmc/base/host_memory.h"
#include "llmc/cpu/threads.h"
#include "llmc/device.h"

namespace llmc::device {
namespace {

constexpr size_t kAlignment = 256, kHugePage = size_t{2} << 20;
constexpr size_t kMinMapped = kHugePage / 2;
constexpr int64_t kCopyChunk = 1 << 20;

// The large allocations: where each was mapped, by the aligned address that was handed out.
struct Mappings {
    std::mutex mutex;
    std::map<void*, std::pair<void*, size_t>> regions;
};

Mappings& mappings() {
    static Mappings* const instance = new Mappings;  // static arrays may be released after it would be destroyed
    return *instance;
}

void* map_zeroed(size_t bytes) {
    if (bytes > free_bytes()) return nullptr;
    const size_t mapped = bytes + kHugePage;
    void* region = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) return nullptr;
    char* memory = static_cast<char*>(region) + -reinterpret_cast<uintptr_t>(region) % kHugePage;
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    const std::lock_guard lock(mappings().mutex);
    mappings().regions[memory] = {region, mapped};
    return memory;
}

// The system would grant any amount and kill us later, so pages are claimed at once, where the next allocation sees it.
void claim(char* memory, size_t bytes) {
    cpu::parallel_chunks(bytes, kHugePage, [&](int64_t begin, int64_t end) {
        for (int64_t page = begin; page < end; page += 4096) memory[page] = 0;
    });
}

void* allocate_zeroed(size_t bytes) {
    const size_t padded = round_up(bytes + (bytes == 0), kAlignment);
    void* memory = std::aligned_alloc(kAlignment, padded);
    return memory != nullptr ? std::memset(memory, 0, padded) : nullptr;
}

}  // namespace

size_t free_bytes() {
    const uint64_t installed = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    return std::min(installed, free_host_bytes());
}

size_t used_bytes() { return read_number("/proc/self/status", "VmRSS:", 0) * 1024; }

void* reserve(size_t bytes) {
    void* memory = bytes >= kMinMapped ? map_zeroed(bytes) : allocate_zeroed(bytes);
    if (memory == nullptr) {
        fail("out of memory: %zu MiB more are needed and %zu MiB are free; use a smaller batch or model", bytes >> 20,
             free_bytes() >> 20);
    }
    return memory;
}

void* allocate(size_t bytes) {
    void* memory = reserve(bytes);
    if (bytes >= kMinMapped) claim(static_cast<char*>(memory), bytes);
    return memory;
}

void release(void* memory) noexcept {
    const std::lock_guard lock(mappings().mutex);
    const auto entry = mappings().regions.extract(memory);
    if (entry.empty()) return std::free(memory);
    munmap(entry.mapped().first, entry.mapped().second);
}

void discard(const void* memory, size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE), lead = -reinterpret_cast<uintptr_t>(memory) % page;
    if (bytes < lead + page) return;
    char* first = static_cast<char*>(const_cast<void*>(memory)) + lead;
    const size_t length = (bytes - lead) / page * page;
#ifdef MADV_NOHUGEPAGE
    madvise(first, length, MADV_NOHUGEPAGE);  // or the system would fill the holes to make huge pages again
#endif
    madvise(first, length, MADV_DONTNEED);
}

void copy(void* to, const void* from, size_t bytes) {
    cpu::parallel_chunks(bytes, kCopyChunk, [&](int64_t begin, int64_t end) {
        std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin, end - begin);
    });
}

void upload(void* to, const void* host, size_t bytes) { copy(to, host, bytes); }

void download(void* host, const void* from, size_t bytes) { copy(host, from, bytes); }

void zero(void* to, size_t bytes) {
    cpu::parallel_chunks(bytes, kCopyChunk, [&](int64_t begin, int64_t end) {
        std::memset(static_cast<char*>(to) + begin, 0, end - begin);
    });
}

std::shared_ptr<char> allocate_staging(size_t bytes) {
    try {
        return make_array<char>(bytes);
    } catch (const Error&) {
        return nullptr;
    }
}

}  // namespace llmc::device
