// RMSNorm forward. Against 4, variant 5 measures wide loads alone, 6 registers alone, and 8 both.
#include "dev/cuda/norm/forward_problem.cuh"

int main(int argc, char** argv) {
    using namespace llmc::lab;
    return run_lab(ForwardEntry</*kLayer=*/false, /*kFused=*/false>::named("rmsnorm_forward"), argc, argv);
}
