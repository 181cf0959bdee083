// The rendezvous: how processes that were started apart find one another and become a process group. Each learns its
// rank from the flags or its launcher, and opens a control channel to rank 0. Their handshake is:
//
//   rank 0                                   each other rank
//   kChallenge: a random nonce         -->
//                                      <--   kHello: the nonce, its rank, the job's token, a hash of each setting
//   (waits until all have joined)
//   kWelcome: the transport's id       -->   (with NCCL, the ncclUniqueId that ncclCommInitRank needs)
//
// The nonce shows that a hello is from a live process, and not a file that an earlier job left. The settings catch a
// rank that was started with other flags, which would otherwise hang in its first collective.
#pragma once

#include "llmc/comm.h"
#include "llmc/comm/channel.h"

namespace llmc::comm {

// ---- Who this process is in its job, from the flags and from what its launcher has set

struct Launch {
    Place place;                                       // MPI has the last word on it in a rendezvous by MPI
    Rendezvous rendezvous = Rendezvous::FromLauncher;  // which stays only for a lone process
    std::string address, folder;
    int port = 0;
    std::string token;  // LLMX_JOB_TOKEN
    double timeout = 0;
};

using Environment = std::function<const char*(const char* name)>;  // null for one that is not set

Launch plan_launch(const Options& options, const Environment& environment);

const char* name_of(Rendezvous rendezvous);

// ---- The handshake, over channels of any kind

// Rank 0's side. It waits until every other rank has shown the launch's token and these settings, and only then gives
// them `id`. It turns others away and goes on, since a stranger must not end the job. `accept` gives a new channel, or
// null.
Channels accept_handshakes(const std::function<std::unique_ptr<Channel>()>& accept, const Launch& launch,
                           const Settings& settings, const std::string& id);
// Another rank's side. Returns the id.
std::string shake_hands(Channel& channel, const Launch& launch, const Settings& settings);

// 128 random bits, in hexadecimal.
std::string make_nonce();

// "rank 3", or "ranks 1, 3 and 4", shortened if there are many.
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace llmc::comm
