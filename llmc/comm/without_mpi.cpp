// mpi_world.h in a build that found no MPI.
#include "llmc/comm/mpi_world.h"

namespace llmc::comm::mpi {

Place start(int) { fail("this build has no MPI. Install Open MPI and build again, or meet by -pi tcp or -pi fs"); }
void finish() {}
std::unique_ptr<Pipe> pipe_to(int) { return nullptr; }
std::unique_ptr<Transport> make_host_transport() { return nullptr; }

}  // namespace llmc::comm::mpi
