// The job that mpirun started. The linker chooses between mpi_world.cpp and without_mpi.cpp.
#pragma once

#include "llmc/comm/pipe.h"
#include "llmc/comm/transport.h"

namespace llmc::comm::mpi {

// An Error unless MPI finds as many ranks as the launcher or the flags promised.
Place start(int promised_count);
// Only after all has gone well, since it waits for every rank.
void finish();

std::unique_ptr<Pipe> pipe_to(int rank);
std::unique_ptr<Transport> make_host_transport();

}  // namespace llmc::comm::mpi
