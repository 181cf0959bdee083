// What carries comm.h's exchanges: NCCL between GPUs, and MPI or plain TCP where device memory is host memory.
#pragma once

#include "llmc/base/error.h"
#include "llmc/comm/launch.h"

namespace llmc::comm {

// A transport's own error, which is most often the echo of another rank's.
class TransportError : public Error {
    using Error::Error;
};

class Transport {
  public:
    virtual ~Transport() = default;
    virtual std::string name() const = 0;

    // Rank 0 makes an id, as text, and every rank then connects with it, once its device is open.
    virtual std::string make_id() { return ""; }
    virtual void connect(const std::string&) {}

    // As in comm.h, but no run is empty.
    virtual void begin_reduce(const std::vector<Buffer>& buffers) = 0;
    virtual void finish_reduce() {}
    virtual void all_gather(const std::vector<Buffer>& buffers) = 0;

    // An error that has come up behind the host's back; empty if none has. Any thread may ask.
    virtual std::string trouble() const { return ""; }
};

// The linker chooses among nccl.cpp, without_nccl.cpp and host_transport.cpp.
std::unique_ptr<Transport> make_transport(const Launch& launch);

}  // namespace llmc::comm
