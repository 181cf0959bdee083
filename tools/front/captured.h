// Runs another program and keeps what it prints.
#pragma once

#include <string>
#include <vector>

namespace llmc {

struct Captured {
    bool succeeded;
    std::string output;  // stdout and stderr together, or why it could not start

    std::vector<std::string> lines() const;
};

// The first word is a path, or is looked for on PATH. No shell is involved.
Captured capture(const std::vector<std::string>& words);

}  // namespace llmc
