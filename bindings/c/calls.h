// What every C function of ours does: it reads a struct that may have grown, and turns errors into a status.
#pragma once

#include <algorithm>
#include <cstring>

#include "bindings/c/llmx_norm.h"
#include "llmc/base/error.h"

namespace llmc::abi {

inline constexpr size_t kLargestSize = 4096;

inline thread_local char last_error[2048];

class Unsupported : public Error {
  public:
    using Error::Error;
};

// Runs body. What it throws becomes last_error and the status `failure`.
template <class Body>
llmx_status attempt(llmx_status failure, const Body& body) noexcept {
    try {
        body();
        return LLMX_OK;
    } catch (const std::exception& error) {
        std::snprintf(last_error, sizeof last_error, "%s", error.what());
        return dynamic_cast<const Unsupported*>(&error) != nullptr ? LLMX_UNSUPPORTED : failure;
    }
}

// An older caller's missing fields are zero. A newer caller's extra fields must be.
template <class Args>
Args read_versioned(const char* call, const Args* given, size_t least) {
    if (given == nullptr) fail("%s: args is null", call);
    const size_t size = given->size;
    if (size < least || size > kLargestSize) fail("%s: args.size is %zu; start from the header's defaults", call, size);
    const auto* bytes = reinterpret_cast<const unsigned char*>(given);
    for (size_t i = sizeof(Args); i < size; i++) {
        if (bytes[i] != 0) throw Unsupported(format("%s: byte %zu of args is set, and needs a newer library", call, i));
    }
    Args args{};
    std::memcpy(&args, given, std::min(size, sizeof args));
    return args;
}

}  // namespace llmc::abi
