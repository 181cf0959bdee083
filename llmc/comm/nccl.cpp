// The transport between GPUs. Collectives run on a stream of their own, so that they overlap the ops:
//
//   ops' stream   backward of block 11 --+-- backward of block 10 --+-- ... ------------------+-- update
//                                   fork |                     fork |                         | join
//   NCCL's stream                        +-- all-reduce of 11 ------+-- all-reduce of 10 ... -+
//
// The forks and the join are events, so the host never waits, and a CUDA graph records the whole as two branches.
// Every call is in place. For ncclReduceScatter and ncclAllGather that means that a rank names its own shard of the
// buffer as where the sums go, or where its weights come from.
#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <fstream>

#include "llmc/comm/transport.h"
#include "llmc/device.h"

namespace llmc::comm {
namespace {

void check(cudaError_t status, const char* action) {
    if (status != cudaSuccess) fail("CUDA failed to %s: %s", action, cudaGetErrorString(status));
}

std::string explain(ncclResult_t status, const char* action) {
    const std::string detail = ncclGetLastError(nullptr);
    return format("NCCL failed to %s: %s%s%s", action, ncclGetErrorString(status), detail.empty() ? "" : ": ",
                  detail.c_str());
}

void check(ncclResult_t status, const char* action) {
    if (status != ncclSuccess) throw TransportError(explain(status, action));
}

// NCCL reads its files of settings later, and lets the environment win. So ours must not hide what they set.
void set_default(const std::string& name, const char* value) {
    const char *named = std::getenv("NCCL_CONF_FILE"), *home = std::getenv("HOME");
    const std::string own = named ? named : format("%s/.nccl.conf", home ? home : "");
    for (const std::string& path : {own, std::string("/etc/nccl.conf")}) {
        std::ifstream file(path);
        for (std::string line; std::getline(file, line);) {
            if (line.rfind(name + "=", 0) == 0) return;
        }
    }
    ::setenv(name.c_str(), value, 0);
}

class NcclTransport final : public Transport {
  public:
    // Left to itself, NCCL may choose a tree or NVLink's in-switch sums (NVLS), and add in another order from one call
    // to the next. A ring's order is fixed. The user's own settings stand.
    NcclTransport() {
        set_default("NCCL_ALGO", "Ring");
        set_default("NCCL_NVLS_ENABLE", "0");
    }

    // NCCL waits here for the graphs that hold its calls, so those must be gone.
    ~NcclTransport() override {
        if (communicator_ != nullptr) ncclCommDestroy(communicator_);
    }

    std::string name() const override {
        int version = 0;
        ncclGetVersion(&version);
        return format("NCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
    }

    std::string make_id() override {
        ncclUniqueId id{};
        check(ncclGetUniqueId(&id), "make an id");
        std::string text;
        for (const char byte : id.internal) text += format("%02x", static_cast<unsigned char>(byte));
        return text;
    }

    void connect(const std::string& text) override {
        ncclUniqueId id{};
        if (text.size() != 2 * sizeof id.internal)
            fail("rank 0 does not use NCCL: all ranks must run on GPUs, or none");
        for (size_t i = 0; i < sizeof id.internal; i++) {
            id.internal[i] = static_cast<char>(std::stoi(text.substr(2 * i, 2), nullptr, 16));
        }
        ops_ = static_cast<cudaStream_t>(device::native_stream());
        int least = 0, greatest = 0;  // a collective gets SMs ahead of the ops that are queued
        check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "read the stream priorities");
        check(cudaStreamCreateWithPriority(&own_, cudaStreamNonBlocking, greatest), "make a stream");
        for (cudaEvent_t* event : {&fork_, &join_}) {
            check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "make an event");
        }
        ncclComm_t communicator = nullptr;
        check(ncclCommInitRank(&communicator, place().count, id, place().rank), "connect");
        communicator_ = communicator;
    }

    void begin_reduce(const std::vector<Buffer>& buffers) override {
        device::share_processors(true);
        as_one_launch(buffers, [&](const Buffer& buffer) {
            const ncclDataType_t type = buffer.dtype == DType::BF16 ? ncclBfloat16 : ncclFloat;
            const size_t width = size_of(buffer.dtype), count = buffer.bytes / width;
            if (buffer.owner == kEveryRank)
                return ncclAllReduce(buffer.memory, buffer.memory, count, type, ncclSum, communicator_, own_);
            if (buffer.owner != kEachRank)
                return ncclReduce(buffer.memory, buffer.memory, count, type, ncclSum, buffer.owner, communicator_,
                                  own_);
            const Buffer shard = shard_of(buffer, place().rank);
            return ncclReduceScatter(buffer.memory, shard.memory, shard.bytes / width, type, ncclSum, communicator_,
                                     own_);
        });
    }

    void finish_reduce() override {
        order(own_, join_, ops_);
        device::share_processors(false);
    }

    void all_gather(const std::vector<Buffer>& buffers) override {
        as_one_launch(buffers, [&](const Buffer& buffer) {
            if (buffer.owner == kEachRank) {
                const Buffer shard = shard_of(buffer, place().rank);
                return ncclAllGather(shard.memory, buffer.memory, shard.bytes, ncclChar, communicator_, own_);
            }
            return ncclBroadcast(buffer.memory, buffer.memory, buffer.bytes, ncclChar, buffer.owner, communicator_,
                                 own_);
        });
        order(own_, join_, ops_);
    }

    std::string async_error() const override {
        ncclResult_t status = ncclSuccess;
        if (communicator_ != nullptr) ncclCommGetAsyncError(communicator_, &status);
        return status == ncclSuccess || status == ncclInProgress ? "" : explain(status, "exchange");
    }

  private:
    static void order(cudaStream_t first, cudaEvent_t event, cudaStream_t second) {
        check(cudaEventRecord(event, first), "record an event");
        check(cudaStreamWaitEvent(second, event, 0), "wait for an event");
    }

    template <class Call>
    void as_one_launch(const std::vector<Buffer>& buffers, Call call) {
        order(ops_, fork_, own_);
        check(ncclGroupStart(), "start a group");
        for (const Buffer& buffer : buffers) check(call(buffer), "queue an exchange");
        check(ncclGroupEnd(), "launch an exchange");
    }

    std::atomic<ncclComm_t> communicator_{nullptr};
    cudaStream_t ops_ = nullptr, own_ = nullptr;
    cudaEvent_t fork_ = nullptr, join_ = nullptr;
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Launch&) { return std::make_unique<NcclTransport>(); }

}  // namespace llmc::comm
