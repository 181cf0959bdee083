// MPI as a rendezvous, as control channels, and as the transport of the CPU's collectives.
#include <mpi.h>

#include <algorithm>
#include <deque>

#include "llmc/comm/transport.h"

namespace llmc::comm::mpi {
namespace {

MPI_Comm messages = MPI_COMM_NULL;  // apart from the collectives, since the watchdog's thread uses it

void check(int status, const char* action) {
    if (status == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    MPI_Error_string(status, text, &length);
    throw TransportError(format("MPI failed to %s: %s", action, text));
}

// It never closes: mpirun itself ends the job when a rank dies.
class MpiChannel final : public Channel {
  public:
    explicit MpiChannel(int rank) : rank_(rank) {}

  private:
    void write(const std::string& bytes) override {
        const std::string& kept = sent_.emplace_back(bytes);
        MPI_Request request = MPI_REQUEST_NULL;
        const int status =
            MPI_Isend(kept.data(), static_cast<int>(kept.size()), MPI_CHAR, rank_, 0, messages, &request);
        if (status == MPI_SUCCESS) MPI_Request_free(&request);
    }

    bool read(std::string& bytes) override {
        MPI_Status status;
        int arrived = 0, count = 0;
        if (MPI_Iprobe(rank_, 0, messages, &arrived, &status) != MPI_SUCCESS) return false;
        if (!arrived) return true;
        MPI_Get_count(&status, MPI_CHAR, &count);
        bytes.resize(bytes.size() + count);
        return MPI_Recv(&bytes[bytes.size() - count], count, MPI_CHAR, rank_, 0, messages, &status) == MPI_SUCCESS;
    }

    const int rank_;
    std::deque<std::string> sent_;  // MPI may read them at any later time
};

class HostTransport final : public Transport {
  public:
    std::string name() const override { return "MPI"; }

    void begin_reduce(const std::vector<Buffer>& buffers) override {
        for_each_piece(buffers, [&](char* memory, int bytes, int owner) {
            const int count = bytes / static_cast<int>(sizeof(float));
            MPI_Request* request = &requests_.emplace_back();
            const void* from = owner == kEveryRank || owner == place().rank ? MPI_IN_PLACE : memory;
            check(owner == kEveryRank ? MPI_Iallreduce(from, memory, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, request)
                                      : MPI_Ireduce(from, from == memory ? nullptr : memory, count, MPI_FLOAT, MPI_SUM,
                                                    owner, MPI_COMM_WORLD, request),
                  "start a sum");
        });
        int done = 0;  // MPI moves data only while it is being called
        check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE), "sum");
    }

    void finish_reduce() override {
        check(MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE), "sum");
        requests_.clear();
    }

    void all_gather(const std::vector<Buffer>& buffers) override {
        for_each_piece(buffers, [](char* memory, int bytes, int owner) {
            check(MPI_Bcast(memory, bytes, MPI_BYTE, owner, MPI_COMM_WORLD), "broadcast");
        });
    }

  private:
    // MPI counts in int.
    template <class Visit>
    static void for_each_piece(const std::vector<Buffer>& buffers, Visit visit) {
        constexpr int64_t kPiece = 1 << 28;
        for (const Buffer& buffer : buffers) {
            for (int64_t at = 0; at < buffer.bytes; at += kPiece) {
                visit(static_cast<char*>(buffer.memory) + at, static_cast<int>(std::min(kPiece, buffer.bytes - at)),
                      buffer.owner);
            }
        }
    }

    std::vector<MPI_Request> requests_;
};

}  // namespace

Place start(int promised_count) {
    int threads = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threads);
    if (threads != MPI_THREAD_MULTIPLE) fail("this MPI cannot serve two threads; meet by -pi tcp or -pi fs instead");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    Place own;
    MPI_Comm_rank(MPI_COMM_WORLD, &own.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &own.count);
    if (own.count != promised_count) {
        fail("MPI sees %d of the job's %d ranks. Start them with mpirun or srun --mpi=pmix, or meet by -pi tcp",
             own.count, promised_count);
    }
    MPI_Comm node = MPI_COMM_NULL;
    check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, own.rank, MPI_INFO_NULL, &node), "find the node");
    MPI_Comm_rank(node, &own.local_rank);
    MPI_Comm_size(node, &own.local_count);
    MPI_Comm_free(&node);
    check(MPI_Comm_dup(MPI_COMM_WORLD, &messages), "make a communicator");
    return own;
}

void finish() { MPI_Finalize(); }
std::unique_ptr<Channel> channel_to(int rank) { return std::make_unique<MpiChannel>(rank); }
std::unique_ptr<Transport> make_host_transport() { return std::make_unique<HostTransport>(); }

}  // namespace llmc::comm::mpi
