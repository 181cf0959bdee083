// How the Hopper weight gradient's work is shared out.
#include "llmc/cuda/matmul/stream_k.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "llmc/base/noise.h"

namespace llmc::cuda {
namespace {

TEST(StreamKPlan, EveryStepIsTakenOnceAndWorkersShareEvenly) {
    uint64_t rng = 1;
    for (int trial = 0; trial < 300; trial++) {
        const int workers = 1 + static_cast<int>(random_u32(rng) % 232),
                  tiles = 1 + static_cast<int>(random_u32(rng) % workers);
        const int steps = 1 + static_cast<int>(random_u32(rng) % 2048);
        SCOPED_TRACE(testing::Message() << tiles << " tiles, " << steps << " steps, " << workers << " workers");
        const StreamKPlan plan(tiles, steps, workers);
        ASSERT_LE(plan.count, StreamKPlan::kMaxRegions);
        std::vector<int> reached(tiles), loads(workers);
        int partials = 0;
        for (int c = 0; c < plan.count; c++) {
            const SplitK& region = plan.regions[c];
            ASSERT_EQ(region.first_partial, partials);
            for (int u = 0; u < region.partials(); u++, partials++) {
                const int first = region.split_start(u / region.tiles), end = region.split_start(u / region.tiles + 1);
                int& next = reached.at(region.first_tile + u % region.tiles);
                ASSERT_EQ(first, next);
                next = end;
                loads.at(region.first_worker + u % region.workers) += end - first;
            }
        }
        ASSERT_EQ(partials, plan.partials);
        ASSERT_EQ(reached, std::vector<int>(tiles, steps));
        // Each cut rounds by half a step, which a worker may meet once in each of its pieces.
        ASSERT_LE(*std::max_element(loads.begin(), loads.end()), tiles * steps / workers + workers / 2 + 2);
    }
}

}  // namespace
}  // namespace llmc::cuda
