// Shares a product that has few tiles and very many steps equally among workers: a pure host function.
// Tiles by steps is a rectangle, which is cut up as Euclid's algorithm would. The workers of one cut move through the
// same steps together, so they share their operands in L2, and few tiles are left in more than three pieces.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc::cuda {

// Piece u of a cut is split u / tiles of tile u % tiles, and falls to worker u % workers.
struct Cut {
    int first_tile, tiles;
    int first_step, steps, splits;
    int first_worker, workers;
    int first_piece;

    LLMC_HOST_DEVICE int pieces() const { return tiles * splits; }
    LLMC_HOST_DEVICE int split_start(int split) const { return first_step + steps * split / splits; }
};

struct SplitPlan {
    static constexpr int kMaxCuts = 12;  // enough for 232 workers
    Cut cuts[kMaxCuts];
    int count = 0, pieces = 0;

    SplitPlan(int tiles, int steps, int workers) : cuts{} {
        for (int tile = 0, step = 0, worker = 0; tile < tiles && step < steps;) {
            const int tiles_left = tiles - tile, workers_left = workers - worker, steps_left = steps - step;
            Cut cut{tile, tiles_left, step, steps_left, 1, worker, workers_left, pieces};
            if (tiles_left >= workers_left) {
                cut.tiles -= tiles_left % workers_left;
                tile += cut.tiles;
            } else {
                cut.splits = workers_left / tiles_left;
                cut.workers = cut.pieces();
                cut.steps = static_cast<int>((int64_t{steps_left} * cut.workers + workers_left / 2) / workers_left);
                step += cut.steps, worker += cut.workers;
            }
            cuts[count++] = cut;
            pieces += cut.pieces();
        }
    }
};

}  // namespace llmc::cuda
