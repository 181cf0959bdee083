// Races the variants of RMSNorm backward.
#include "dev/cpu/norm_races.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_race(lab::backward_race("RMSNorm backward", NormKind::Rms), argc, argv);
}
