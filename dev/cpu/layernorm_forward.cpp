// Races the variants of LayerNorm forward.
#include "dev/cpu/norm_races.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_race(lab::forward_race("LayerNorm forward", NormKind::Layer), argc, argv);
}
