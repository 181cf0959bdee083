// The transport of a CUDA build that found no NCCL.
#include "llmc/comm/transport.h"

std::unique_ptr<llmc::comm::Transport> llmc::comm::make_transport(const Launch& launch) {
    fail("this build has no NCCL, which %d GPUs need. Install it, or name its folder in NCCL_DIR, and build again",
         launch.place.count);
}
