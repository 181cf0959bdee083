// Checks and times the variants of LayerNorm forward.
#include "dev/cpu/norm_benchmarks.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_benchmark(lab::forward_benchmark("LayerNorm forward", NormKind::Layer), argc, argv);
}
