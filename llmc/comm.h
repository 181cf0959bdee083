// Data-parallel training (PyTorch's DDP). The processes of one job, called ranks, each hold the whole model and take a
// different part of the batch. Collectives then sum their gradients, so that all make the same update:
//
//   all-reduce       every rank gets the whole sum, and updates every weight
//   reduce-scatter   each rank gets the sum for its own shard, and updates only that (ZeRO-1) ...
//   all-gather       ... and then every rank gets the other shards' new weights
//
// A collective is a call that all ranks make together. Every rank must make the same ones in the same order, from the
// thread that called `run`. With one rank nothing is sent.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "llmc/device.h"

namespace llmc::comm {

// How the ranks find one another at the start.
enum class Rendezvous { FromLauncher, Mpi, Tcp, Folder };

// What the flags say. Whatever they leave out comes from mpirun's, torchrun's or Slurm's environment.
struct Options {
    Rendezvous rendezvous = Rendezvous::FromLauncher;
    int rank = -1, count = 0, per_node = 0;
    std::string address;  // rank 0's
    int port = 0;
    std::string folder;
    double timeout = 600;  // seconds that a rank waits for the others
};

struct Place {
    int rank = 0, count = 1;              // count is the world size
    int local_rank = 0, local_count = 1;  // on this node
};

// The flags that all ranks must agree on, by name. In the handshake, rank 0 turns away a peer whose values differ.
using Settings = std::map<std::string, std::string>;

// What the flags and the launcher say, before the rendezvous.
Place expected_place(const Options& options);

// Joins the other ranks in a rendezvous, calls open_device and then body, and returns body's exit code once all have
// finished. If one throws, dies or stalls, the others print why and exit with 1 wherever they are, since a collective
// that waits for a lost rank never returns.
int run(const Options& options, const Settings& settings, const std::function<void()>& open_device,
        const std::function<int()>& body);

const Place& place();
inline bool leads() { return place().rank == 0; }
std::string description();  // as in "NCCL 2.28.9, met by tcp"

// While one lives, this rank depends on the others, and the timeout runs. Collectives make their own; make one also
// around anything that may wait for the device while a collective is queued there.
class Waiting {
  public:
    Waiting();
    ~Waiting();
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
};

// ---- Collectives on device memory. These are ordered with the ops, and may be part of a device::Graph.

inline constexpr int kEveryRank = -1;

struct Buffer {
    void* memory;
    int64_t bytes;
    int owner;                  // the rank whose shard this is, or kEveryRank
    DType dtype = DType::FP32;  // of the values to sum: FP32, or BF16, in which each addition is rounded
};

// Starts to sum buffers over the ranks, overlapped with the ops that follow. Nothing may touch them until
// finish_reduce. With kEveryRank that is an all-reduce, which gives all ranks the same bits. Otherwise a buffer's owner
// gets its sum, and other ranks anything.
//
// Buffers of one size that lie end to end, one for each rank in order, travel as a single reduce-scatter or all-gather,
// which keeps every link of a ring busy. Any other buffer with an owner takes a reduce or a broadcast of its own.
void begin_reduce(const std::vector<Buffer>& buffers);
void finish_reduce();
// Copies each buffer from its owner to the other ranks.
void all_gather(const std::vector<Buffer>& buffers);

// Returns once all that is queued on the device has run. Call it before a download that follows a collective.
void wait_for_device();

// ---- Collectives on host values. These block, and give every rank the same result.

std::vector<std::string> gather(const std::string& own);  // every rank's, in their order
std::vector<int64_t> gather(int64_t own);
double sum(double own);
inline void barrier() { gather(int64_t{0}); }

}  // namespace llmc::comm
