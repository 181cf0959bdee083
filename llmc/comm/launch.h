// Who this process is in its job and how it meets the others, from the flags and from what its launcher has set.
#pragma once

#include "llmc/comm.h"

namespace llmc::comm {

struct Launch {
    Place place;                                       // MPI has the last word on it where the ranks meet by MPI
    Rendezvous rendezvous = Rendezvous::FromLauncher;  // which stays only for a lone process
    std::string address, folder;
    int port = 0;
    std::string token;  // LLMX_JOB_TOKEN
    double timeout = 0;
};

using Environment = std::function<const char*(const char* name)>;  // null for one that is not set

Launch plan_launch(const Options& options, const Environment& environment);

const char* name_of(Rendezvous rendezvous);

}  // namespace llmc::comm
