// Pipes through a shared folder: a file for each direction, which the peer makes under a name never used before.
#pragma once

#include "llmc/comm/pipe.h"

namespace llmc::comm {

std::unique_ptr<Pipe> connect_through_folder(const std::string& folder, int rank);
// Rank 0's end of a pipe that nobody has written to yet; null if there is none. It may be a dead job's.
std::unique_ptr<Pipe> accept_from_folder(const std::string& folder);

}  // namespace llmc::comm
