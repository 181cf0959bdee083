// The greeting by which rank 0 lets the others in, over pipes of any kind.
#pragma once

#include "llmc/comm/launch.h"
#include "llmc/comm/pipe.h"

namespace llmc::comm {

// Waits until every other rank has shown the launch's token and these settings, and only then gives them `id`. It
// turns others away and goes on, since a stranger must not end the job. `accept` gives a new pipe, or null.
Pipes admit_peers(const std::function<std::unique_ptr<Pipe>()>& accept, const Launch& launch, const Settings& settings,
                  const std::string& id);
// The other side of that. Returns the id.
std::string greet_leader(Pipe& pipe, const Launch& launch, const Settings& settings);

// 128 random bits, in hexadecimal.
std::string fresh_word();

// "rank 3", or "ranks 1, 3 and 4", shortened if there are many.
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace llmc::comm
