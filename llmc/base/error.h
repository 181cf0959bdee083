// The one error type. Bad input throws it with the file or flag, what was found and what to do; only `main` exits.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

#include "llmc/base/printable.h"

namespace llmc {

class Error : public std::runtime_error {
  public:
    using std::runtime_error::runtime_error;
};

inline std::string vformat(const char* pattern, va_list arguments) {
    va_list counted;
    va_copy(counted, arguments);
    const int length = std::vsnprintf(nullptr, 0, pattern, counted);
    va_end(counted);
    std::string text(length > 0 ? length : 0, '\0');
    std::vsnprintf(text.data(), text.size() + 1, pattern, arguments);
    return text;
}

// printf into a string.
__attribute__((format(printf, 1, 2))) inline std::string format(const char* pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    std::string text = vformat(pattern, arguments);
    va_end(arguments);
    return text;
}

[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fail(const char* pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    const std::string text = vformat(pattern, arguments);
    va_end(arguments);
    throw Error(text);
}

// The body of every `main`: returns body's exit code, or prints what it threw as one line and returns 1.
template <class Body>
int report_errors(Body body) {
    try {
        return body();
    } catch (const std::bad_alloc&) {
        std::fflush(stdout);
        std::fputs("error: out of host memory\n", stderr);
    } catch (const std::exception& error) {
        std::fflush(stdout);
        std::fprintf(stderr, "error: %s\n", printable(error.what()).c_str());
    }
    return 1;
}

}  // namespace llmc
