// make reads the version from here. The Python package repeats it, and a test holds the two together.
#pragma once

namespace llmc {

constexpr const char* kLlmxVersion = "0.1.0";

}  // namespace llmc
