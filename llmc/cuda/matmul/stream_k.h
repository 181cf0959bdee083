// Shares a product that has few tiles and very many steps equally among workers: a pure host function.
// Tiles by steps is a rectangle, which is cut up as Euclid's algorithm would. The workers of one cut move through the
// same steps together, so they share their operands in L2, and few tiles are left in more than three pieces.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc::cuda {

// Piece u of a cut is split u / tiles of tile u % tiles, and falls to worker u % workers.
struct SplitK {
    int first_tile, tiles;
    int first_step, steps, splits;
    int first_worker, workers;
    int first_partial;

    LLMC_HOST_DEVICE int partials() const { return tiles * splits; }
    LLMC_HOST_DEVICE int split_start(int split) const { return first_step + steps * split / splits; }
};

struct StreamKPlan {
    static constexpr int kMaxRegions = 12;  // enough for 232 workers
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
