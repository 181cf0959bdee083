// Checks and times the variants of RMSNorm forward.
#include "dev/cpu/norm_benchmarks.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_benchmark(lab::forward_benchmark("RMSNorm forward", NormKind::Rms), argc, argv);
}
