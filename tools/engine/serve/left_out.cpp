// Takes command.cpp's place in a build that found no libevent.
#include "llmc/base/error.h"
#include "tools/engine/commands.h"

namespace llmc {

int serve_command(const std::vector<std::string>&) {
    fail("llmx serve was left out of this build, which found no libevent; install libevent-dev and run make again");
}

std::string server_library() { return ""; }

}  // namespace llmc
