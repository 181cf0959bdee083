// How much more memory this process may take before Linux ends it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

namespace llmc {

// The number after `key` in a file of "key number" lines, or the file's first number if the key is empty.
inline uint64_t read_number(const std::string& path, const std::string& key, uint64_t fallback) {
    std::ifstream file(path);
    for (std::string word; !key.empty() && file >> word && word != key;) continue;
    uint64_t number = 0;
    return file >> number ? number : fallback;
}

// Within a container's limit and that of `ulimit -v` too. File pages do not count, as they are given up on demand.
inline uint64_t free_host_bytes() {
    const auto cgroup_room = [](const std::string& folder, const char* limit_file, const char* held_key) {
        const uint64_t limit = read_number(folder + limit_file, "", UINT64_MAX);
        return limit - std::min(limit, read_number(folder + "memory.stat", held_key, 0));
    };
    // The line is "Max address space BYTES", or "unlimited".
    const uint64_t address_limit = read_number("/proc/self/limits", "space", UINT64_MAX);
    const uint64_t address_room =
        address_limit - std::min(address_limit, read_number("/proc/self/status", "VmSize:", 0) * 1024);
    return std::min({read_number("/proc/meminfo", "MemAvailable:", UINT64_MAX / 1024) * 1024,
                     cgroup_room("/sys/fs/cgroup/", "memory.max", "anon"),
                     cgroup_room("/sys/fs/cgroup/memory/", "memory.limit_in_bytes", "total_rss"), address_room});
}

}  // namespace llmc
