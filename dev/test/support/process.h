// Runs one of our programs as a user would.
#pragma once

#include <string>
#include <vector>

namespace llmc::test {

struct Outcome {
    int exit_code;  // 128 + the signal if one ended it
    std::string out, err;
};

// No shell is involved. `directory` is where it starts; empty means here.
Outcome run(const std::vector<std::string>& command, const std::string& input = "", const std::string& directory = "");

// The message of the Error that body throws, or "" if it throws none.
template <class Body>
std::string error_of(Body body) {
    try {
        body();
    } catch (const std::exception& error) {
        return error.what();
    }
    return "";
}

inline bool contains(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

}  // namespace llmc::test
