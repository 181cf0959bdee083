// How much more memory this process may take before Linux ends it.
#pragma once

#include <sys/resource.h>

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

// Within a container's limit and ulimit's too. File pages do not count, as they are given up on demand.
inline uint64_t free_host_bytes() {
    const auto cgroup_room = [](const std::string& folder, const char* limit_file, const char* held_key) {
        const uint64_t limit = read_number(folder + limit_file, "", UINT64_MAX);
        return limit - std::min(limit, read_number(folder + "memory.stat", held_key, 0));
    };
    const auto ulimit_room = [](auto resource, const char* held_key) -> uint64_t {
        rlimit limit{};
        if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
        return limit.rlim_cur -
               std::min<uint64_t>(limit.rlim_cur, read_number("/proc/self/status", held_key, 0) * 1024);
    };
    return std::min({read_number("/proc/meminfo", "MemAvailable:", UINT64_MAX / 1024) * 1024,
                     cgroup_room("/sys/fs/cgroup/", "memory.max", "anon"),
                     cgroup_room("/sys/fs/cgroup/memory/", "memory.limit_in_bytes", "total_rss"),
                     ulimit_room(RLIMIT_AS, "VmSize:"), ulimit_room(RLIMIT_DATA, "VmData:")});
}

}  // namespace llmc
