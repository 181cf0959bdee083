// What carries comm.h's collectives: NCCL between GPUs, and MPI or plain TCP where device memory is host memory.
#pragma once

#include "llmc/base/error.h"
#include "llmc/comm/rendezvous.h"

namespace llmc::comm {

// A transport's own error, which is most often the echo of another rank's.
class TransportError : public Error {
    using Error::Error;
};

// The owner of a buffer that is cut into equal shards, of which rank r owns the r-th.
inline constexpr int kEachRank = -2;

// Drops the empty buffers, and joins into one of kEachRank's those that make up such a buffer.
std::vector<Buffer> coalesce(const std::vector<Buffer>& buffers, int ranks);

// As much of a buffer as that rank owns, which may be all or none of it.
Buffer shard_of(const Buffer& buffer, int rank);

// sums += values, for transports that add on the host.
void add_values(void* sums, const void* values, int64_t count, DType dtype);

class Transport {
  public:
    virtual ~Transport() = default;
    virtual std::string name() const = 0;

    // Rank 0 makes an id, as text, and every rank then connects with it, once its device is open.
    virtual std::string make_id() { return ""; }
    virtual void connect(const std::string&) {}

    // As in comm.h, but the buffers are coalesced.
    virtual void begin_reduce(const std::vector<Buffer>& buffers) = 0;
    virtual void finish_reduce() {}
    virtual void all_gather(const std::vector<Buffer>& buffers) = 0;

    // A queued collective fails after its call has returned. This is that error, or empty. Any thread may ask.
    virtual std::string async_error() const { return ""; }
};

// The linker chooses among nccl.cpp, without_nccl.cpp and host_transport.cpp.
std::unique_ptr<Transport> make_transport(const Launch& launch);

// The job that mpirun started. The linker chooses between mpi_world.cpp and without_mpi.cpp.
namespace mpi {

// An Error unless MPI finds as many ranks as the launcher or the flags promised.
Place start(int promised_count);
// Only after all has gone well, since it waits for every rank.
void finish();

std::unique_ptr<Channel> channel_to(int rank);
std::unique_ptr<Transport> make_host_transport();

}  // namespace mpi
}  // namespace llmc::comm
