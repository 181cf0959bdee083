// Reads a process's rank, the world size and rank 0's address from torchrun's, mpirun's or Slurm's variables.
#include <algorithm>
#include <charconv>
#include <cstring>

#include "llmc/base/error.h"
#include "llmc/comm/rendezvous.h"

namespace llmc::comm {
namespace {

constexpr int kLlmcPort = 12345, kLlmcRanksPerNode = 8;

struct Launcher {
    const char *rank, *count, *local_rank, *local_count;
    Rendezvous rendezvous;
};
// In this order, since each may run inside a later one. Slurm sets SLURM_NTASKS for a batch script too, where a lone
// process has nobody to wait for, and the step's count only under srun.
constexpr Launcher kTorchrun{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", Rendezvous::Tcp};
constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                            "OMPI_COMM_WORLD_LOCAL_SIZE", Rendezvous::Mpi};
constexpr Launcher kMpich{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", Rendezvous::Mpi};
constexpr Launcher kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
                          Rendezvous::Tcp};

const Launcher* find_launcher(const Environment& environment) {
    for (const Launcher* launcher : {&kTorchrun, &kOpenMpi, &kMpich, &kSlurm}) {
        if (environment(launcher->rank) && environment(launcher->count) && environment(launcher->local_rank)) {
            return launcher;
        }
    }
    return nullptr;
}

// Slurm follows a count with more, as in "8(x2),4".
int number(const Environment& environment, const char* name, int fallback) {
    const char* text = environment(name);
    if (text == nullptr) return fallback;
    int value = -1;
    const char* end = text + std::strcspn(text, "(,");
    if (std::from_chars(text, end, value).ptr != end || value < 0) fail("%s is '%s', not a whole number", name, text);
    return value;
}

// "gpu[07-10,12],other" opens with gpu07.
std::string first_host(const std::string& list) {
    std::string host;
    for (size_t at = 0; at < list.size() && list[at] != ','; at++) {
        if (list[at] != '[') {
            host += list[at];
            continue;
        }
        host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
        at = std::min(list.find(']', at), list.size());
    }
    return host;
}

Place find_place(const Options& options, const Launcher* launcher, const Environment& environment) {
    Place place;
    if (launcher) {
        place = {number(environment, launcher->rank, 0), number(environment, launcher->count, 1),
                 number(environment, launcher->local_rank, 0), number(environment, launcher->local_count, 1)};
    }
    if (options.count == 1) return {};
    if (options.count > 0) place.count = options.count;
    if (options.rank >= 0) place.rank = options.rank;
    if (place.rank >= place.count) fail("rank %d needs a -pn above it, and that is %d", place.rank, place.count);
    if (!launcher || options.per_node > 0 || options.rank >= 0) {
        const int per_node = options.per_node > 0 ? options.per_node : kLlmcRanksPerNode;
        place.local_rank = place.rank % per_node;
        place.local_count = std::min(place.count, per_node);
    }
    place.local_count = std::max(place.local_count, place.local_rank + 1);
    return place;
}

Rendezvous choose_rendezvous(const Options& options, const Launcher* launcher) {
    if (options.rendezvous != Rendezvous::FromLauncher) return options.rendezvous;
    if (launcher && launcher->rendezvous == Rendezvous::Mpi) return Rendezvous::Mpi;
    if (!options.folder.empty()) return Rendezvous::Folder;
    if (launcher || !options.address.empty()) return Rendezvous::Tcp;
    fail("-pn %d needs a way to meet: mpirun, srun or torchrun, -ps with rank 0's address, or -pf with a shared folder",
         options.count);
}

}  // namespace

Launch plan_launch(const Options& options, const Environment& environment) {
    const auto text = [&](const char* name) { return std::string(environment(name) ? environment(name) : ""); };
    const Launcher* launcher = find_launcher(environment);
    Launch launch;
    launch.place = find_place(options, launcher, environment);
    if (launch.place.count == 1) return launch;

    launch.rendezvous = choose_rendezvous(options, launcher);
    launch.address = options.address.empty() ? text("MASTER_ADDR") : options.address;
    if (launch.address.empty() && launcher == &kSlurm) launch.address = first_host(text("SLURM_STEP_NODELIST"));
    // torchrun itself listens on MASTER_PORT.
    launch.port = options.port > 0 ? options.port : number(environment, "MASTER_PORT", kLlmcPort - 1) % 65535 + 1;
    launch.folder = options.folder;
    // mpirun vouches for its ranks, and does not carry variables to other nodes unasked.
    if (launch.rendezvous != Rendezvous::Mpi) launch.token = text("LLMX_JOB_TOKEN");
    launch.timeout = options.timeout;
    if (launch.rendezvous == Rendezvous::Tcp && launch.address.empty()) fail("-pi tcp needs -ps, rank 0's address");
    if (launch.rendezvous == Rendezvous::Folder && launch.folder.empty()) fail("-pi fs needs -pf, a shared folder");
    return launch;
}

const char* name_of(Rendezvous rendezvous) {
    return rendezvous == Rendezvous::Mpi ? "mpi" : rendezvous == Rendezvous::Tcp ? "tcp" : "fs";
}

}  // namespace llmc::comm
