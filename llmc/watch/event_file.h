// TensorBoard's event files: TFRecord frames around tensorflow.Event messages.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "llmc/watch/log_file.h"

namespace llmc {

// The event files that llmx has written in a folder, oldest first.
std::vector<std::string> event_file_names(const std::string& folder);

class EventFile {
  public:
    // Each process has a file of its own. A resumed run's opens by telling TensorBoard to forget
    // `first_step` and all later ones; a new run deletes the files of the last.
    EventFile(const std::string& folder, int first_step);

    void scalars(int step, const std::vector<std::pair<const char*, double>>& values);
    void text(int step, const char* tag, const std::string& text);

  private:
    void write_event(int step, const std::string& content);

    LogFile file_;
};

}  // namespace llmc
