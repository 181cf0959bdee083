// What the fuzzer knows of each file format: how to make sound examples, and how the product reads one.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dev/test/support/files.h"

namespace llmc::test {

// Takes what the files hold at this moment as one example.
using KeepExample = std::function<void()>;

struct Format {
    std::string reader;              // formats that share one are fuzzed together
    std::vector<std::string> files;  // by name; an input holds them all
    void (*write_examples)(const TempDir& dir, const KeepExample& keep);
    // Reads the files to their end. It may throw an Error that names one, and nothing else.
    void (*read)(const TempDir& dir);
};

std::vector<Format> binary_formats();
std::vector<Format> text_formats();

// Ends the fuzzer, which saves the input.
void require(bool holds, const std::string& what);

}  // namespace llmc::test
