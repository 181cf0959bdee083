// The residual add and the LayerNorm after it. The kernels are in norm/forward_variants.cuh.
#include "dev/cuda/norm/forward_problem.cuh"

int main(int argc, char** argv) {
    using namespace llmc::lab;
    return run_lab(ForwardEntry</*kLayer=*/true, /*kFused=*/true>::named("fused_residual_forward"), argc, argv);
}
