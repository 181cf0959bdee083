// What takes the place of mpi_world.cpp in a build that found no MPI.
#include "llmc/comm/transport.h"

namespace llmc::comm::mpi {

Place start(int) { fail("this build has no MPI. Install Open MPI and build again, or meet by -pi tcp or -pi fs"); }
void finish() {}
std::unique_ptr<Channel> channel_to(int) { return nullptr; }
std::unique_ptr<Transport> make_host_transport() { return nullptr; }

}  // namespace llmc::comm::mpi
