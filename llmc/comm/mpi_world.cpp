// MPI as a rendezvous, as control channels, and as the transport of the CPU's collectives.
#include <mpi.h>

#include <algorithm>
#include <cstring>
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

void add_bf16(void* values, void* sums, int* count, MPI_Datatype*) { add_values(sums, values, *count, DType::BF16); }

class HostTransport final : public Transport {
  public:
    // MPI has no bf16, so those values go as 16-bit words, with an addition of our own.
    HostTransport() { check(MPI_Op_create(add_bf16, /*commute=*/1, &bf16_sum_), "define a sum"); }

    std::string name() const override { return "MPI"; }

    void begin_reduce(const std::vector<Buffer>& buffers) override {
        for (const Buffer& buffer : in_pieces(buffers)) check(start_sum(buffer), "start a sum");
        int done = 0;  // MPI moves data only while it is being called
        check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE), "sum");
    }

    void finish_reduce() override {
        check(MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE), "sum");
        requests_.clear();
        // In place, MPI's reduce-scatter leaves each rank's shard at the start of the buffer.
        for (const Buffer& buffer : scattered_) {
            const Buffer own = shard_of(buffer, place().rank);
            std::memmove(own.memory, buffer.memory, own.bytes);
        }
        scattered_.clear();
    }

    void all_gather(const std::vector<Buffer>& buffers) override {
        for (const Buffer& buffer : in_pieces(buffers)) {
            const int bytes = static_cast<int>(buffer.bytes);
            check(buffer.owner == kEachRank ? MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, buffer.memory,
                                                            bytes / place().count, MPI_BYTE, MPI_COMM_WORLD)
                                            : MPI_Bcast(buffer.memory, bytes, MPI_BYTE, buffer.owner, MPI_COMM_WORLD),
                  "gather");
        }
    }

  private:
    int start_sum(const Buffer& buffer) {
        const bool half = buffer.dtype == DType::BF16;
        MPI_Datatype type = half ? MPI_UINT16_T : MPI_FLOAT;
        MPI_Op sum = half ? bf16_sum_ : MPI_SUM;
        const auto count = static_cast<int>(buffer.bytes / size_of(buffer.dtype));
        void* memory = buffer.memory;
        MPI_Request* request = &requests_.emplace_back();
        if (buffer.owner == kEveryRank)
            return MPI_Iallreduce(MPI_IN_PLACE, memory, count, type, sum, MPI_COMM_WORLD, request);
        if (buffer.owner == kEachRank) {
            scattered_.push_back(buffer);
            return MPI_Ireduce_scatter_block(MPI_IN_PLACE, memory, count / place().count, type, sum, MPI_COMM_WORLD,
                                             request);
        }
        const bool root = buffer.owner == place().rank;
        return MPI_Ireduce(root ? MPI_IN_PLACE : memory, root ? memory : nullptr, count, type, sum, buffer.owner,
                           MPI_COMM_WORLD, request);
    }

    // MPI counts in int. A buffer of kEachRank's that is too long for that goes shard by shard.
    static std::vector<Buffer> in_pieces(const std::vector<Buffer>& buffers) {
        constexpr int64_t kPiece = 1 << 30;
        std::vector<Buffer> pieces;
        for (const Buffer& buffer : buffers) {
            const bool by_shard = buffer.owner == kEachRank && buffer.bytes > kPiece;
            for (int rank = 0; rank < (by_shard ? place().count : 1); rank++) {
                const Buffer part = by_shard ? shard_of(buffer, rank) : buffer;
                for (int64_t at = 0; at < part.bytes; at += kPiece) {
                    pieces.push_back({static_cast<char*>(part.memory) + at, std::min(kPiece, part.bytes - at),
                                      part.owner, part.dtype});
                }
            }
        }
        return pieces;
    }

    MPI_Op bf16_sum_ = MPI_OP_NULL;
    std::vector<MPI_Request> requests_;
    std::vector<Buffer> scattered_;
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
