// A stream-K schedule: shares a GEMM with few tiles and a very large K equally among workers. It is a pure host
// function.
//
// The work is a rectangle of tiles by steps of K, which is cut into regions. If there are at least as many tiles as
// workers, a region deals out whole rounds of tiles. If there are fewer, it is a split-K: each tile gets the same
// number of workers, who take their fair share of the steps and leave the rest to the workers left over. The rule then
// repeats on what remains. With 27 tiles and 66 workers:
//
//   54 workers, two to a tile, take the first 54/66 of the steps of all 27 tiles
//   12 workers take the remaining steps of 24 tiles, two tiles each
//   the same 12, four to a tile, take those of the last 3
//
// The usual stream-K gives each worker one run of the flattened work, so that all are at different steps. Here the
// workers of a region move through the same steps together, and share their operands in L2.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc::cuda {

// One region. It makes tiles * splits partial sums: partial u is split u / tiles of tile u % tiles, and falls to worker
// u % workers.
struct SplitK {
    int first_tile, tiles;
    int first_step, steps, splits;
    int first_worker, workers;
    int first_partial;

    LLMC_HOST_DEVICE int partials() const { return tiles * splits; }
    LLMC_HOST_DEVICE int split_start(int split) const { return first_step + steps * split / splits; }
};

struct StreamKPlan {
    static constexpr int kMaxRegions = 12;  // enough for 232 workers: the remainders shrink as in Euclid's algorithm
    SplitK regions[kMaxRegions];
    int count = 0, partials = 0;

    StreamKPlan(int tiles, int steps, int workers) : regions{} {
        for (int tile = 0, step = 0, worker = 0; tile < tiles && step < steps;) {
            const int tiles_left = tiles - tile, workers_left = workers - worker, steps_left = steps - step;
            SplitK region{tile, tiles_left, step, steps_left, 1, worker, workers_left, partials};
            if (tiles_left >= workers_left) {
                region.tiles -= tiles_left % workers_left;
                tile += region.tiles;
            } else {
                region.splits = workers_left / tiles_left;
                region.workers = region.partials();
                region.steps =
                    static_cast<int>((int64_t{steps_left} * region.workers + workers_left / 2) / workers_left);
                step += region.steps, worker += region.workers;
            }
            regions[count++] = region;
            partials += region.partials();
        }
    }
};

}  // namespace llmc::cuda
