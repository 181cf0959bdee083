// Races the variants of residual add + LayerNorm.
#include "dev/cpu/norm_races.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_race(lab::forward_race("residual add + LayerNorm", NormKind::Layer, true), argc, argv);
}
