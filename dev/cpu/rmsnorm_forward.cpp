// Races the variants of RMSNorm forward.
#include "dev/cpu/norm_races.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_race(lab::forward_race("RMSNorm forward", NormKind::Rms), argc, argv);
}
