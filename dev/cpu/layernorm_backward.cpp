// Checks and times the variants of LayerNorm backward.
#include "dev/cpu/norm_benchmarks.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_benchmark(lab::backward_benchmark("LayerNorm backward", NormKind::Layer), argc, argv);
}
