// Which of its kernels each op has taken, for --profile and `llmx doctor`. An op with one kernel says nothing.
#pragma once

#include <map>
#include <set>
#include <string>

#include "llmc/base/notice.h"

namespace llmc {

inline std::map<std::string, std::set<std::string>> kernels_in_use;

// A last resort gives `why_slow`, which the user is told once.
inline void note_kernel(const char* op, const char* kernel, const char* why_slow = nullptr) {
    if (kernels_in_use[op].insert(kernel).second && why_slow != nullptr)
        notice("note: %s runs without tensor cores, and so is slow: %s", op, why_slow);
}

}  // namespace llmc
