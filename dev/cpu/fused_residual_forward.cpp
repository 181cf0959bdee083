// Checks and times the variants of residual add + LayerNorm.
#include "dev/cpu/norm_benchmarks.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_benchmark(lab::forward_benchmark("residual add + LayerNorm", NormKind::Layer, true), argc, argv);
}
