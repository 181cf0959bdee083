// Cuts a stream of text at the first stop string, however the pieces divide it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace llmc {

class StopFilter {
  public:
    explicit StopFilter(std::vector<std::string> stops = {});

    // What is safe to show: text that may yet turn out to begin a stop string is held back.
    std::string push(std::string_view piece);
    std::string finish();  // what was held back
    bool stopped() const { return stopped_; }

  private:
    std::vector<std::string> stops_;
    std::string held_;
    bool stopped_ = false;
};

}  // namespace llmc
