// Races the variants of LayerNorm backward.
#include "dev/cpu/norm_races.h"

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_race(lab::backward_race("LayerNorm backward", NormKind::Layer), argc, argv);
}
