// Something the user should know that is not an error: one line on stderr, so that stdout holds only results.
#pragma once

#include "llmc/error.h"

namespace llmc {

__attribute__((format(printf, 1, 2))) inline void notice(const char* pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    const std::string text = vformat(pattern, arguments);
    va_end(arguments);
    std::fflush(stdout);
    std::fprintf(stderr, "%s\n", text.c_str());
}

}  // namespace llmc
