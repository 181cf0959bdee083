// Something the user should know that is not an error: one line on stderr, so that stdout holds only results.
// It is escaped as errors are, so a file's name needs no care of its own.
#pragma once

#include <set>

#include "llmc/base/error.h"

namespace llmc {

// On all ranks of a job but the first, which would only repeat it.
inline bool notices_muted = false;

__attribute__((format(printf, 1, 2))) inline void notice(const char* pattern, ...) {
    if (notices_muted) return;
    va_list arguments;
    va_start(arguments, pattern);
    const std::string text = vformat(pattern, arguments);
    va_end(arguments);
    std::fflush(stdout);
    std::fprintf(stderr, "%s\n", printable(text).c_str());
}

// For what is found on opening a file, which one command may do several times. Call it from the main thread.
inline void notice_once(const std::string& text) {
    static std::set<std::string> said;
    if (said.insert(text).second) notice("%s", text.c_str());
}

}  // namespace llmc
