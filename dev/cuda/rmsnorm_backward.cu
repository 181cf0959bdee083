// RMSNorm backward. The kernels are in norm/backward_variants.cuh.
#include "dev/cuda/norm/backward_problem.cuh"

int main(int argc, char** argv) {
    using namespace llmc::lab;
    return run_lab(BackwardEntry</*kLayer=*/false>::named("rmsnorm_backward"), argc, argv);
}
