// How the Hopper weight gradient's work is shared out.
#include "llmc/cuda/matmul/stream_k.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "llmc/base/noise.h"

namespace llmc::cuda {
namespace {

TEST(SplitPlan, EveryStepIsTakenOnceAndWorkersShareEvenly) {
    uint64_t rng = 1;
    for (int trial = 0; trial < 300; trial++) {
        const int workers = 1 + static_cast<int>(random_u32(rng) % 232),
                  tiles = 1 + static_cast<int>(random_u32(rng) % workers);
        const int steps = 1 + static_cast<int>(random_u32(rng) % 2048);
        SCOPED_TRACE(testing::Message() << tiles << " tiles, " << steps << " steps, " << workers << " workers");
        const SplitPlan plan(tiles, steps, workers);
        ASSERT_LE(plan.count, SplitPlan::kMaxCuts);
        std::vector<int> reached(tiles), loads(workers);
        int pieces = 0;
        for (int c = 0; c < plan.count; c++) {
            const Cut& cut = plan.cuts[c];
            ASSERT_EQ(cut.first_piece, pieces);
            for (int u = 0; u < cut.pieces(); u++, pieces++) {
                const int first = cut.split_start(u / cut.tiles), end = cut.split_start(u / cut.tiles + 1);
                int& next = reached.at(cut.first_tile + u % cut.tiles);
                ASSERT_EQ(first, next);
                next = end;
                loads.at(cut.first_worker + u % cut.workers) += end - first;
            }
        }
        ASSERT_EQ(pieces, plan.pieces);
        ASSERT_EQ(reached, std::vector<int>(tiles, steps));
        // Each cut rounds by half a step, which a worker may meet once in each of its pieces.
        ASSERT_LE(*std::max_element(loads.begin(), loads.end()), tiles * steps / workers + workers / 2 + 2);
    }
}

}  // namespace
}  // namespace llmc::cuda
