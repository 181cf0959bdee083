// The page that `llmx plot` writes: page.html with page.js and the runs' data inside it. It loads nothing else.
#pragma once

#include <string>
#include <vector>

#include "llmc/watch/history.h"

namespace llmc {

// Its size does not grow with the number of steps.
std::string plot_page(const std::vector<History>& runs);
bool is_plot_page(const std::string& path);  // whether it is one of those

}  // namespace llmc
