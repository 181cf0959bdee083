// LayerNorm forward. The kernels are in norm/forward_variants.cuh.
#include "dev/cuda/norm/forward_problem.cuh"

int main(int argc, char** argv) {
    using namespace llmc::lab;
    return run_lab(ForwardEntry</*kLayer=*/true, /*kFused=*/false>::named("layernorm_forward"), argc, argv);
}
