// Which keys a query attends to. Every attention kernel of both back ends takes its mask and its loop bounds from here.
#pragma once

#include <cstdint>

#include "llmc/base/dtype.h"

namespace llmc {

// The mask of one sequence. A query sees the unbroken run of keys from first_key(query) up to its own position, so a
// kernel walks the tiles from that key's to the diagonal, and tests single scores only in the tiles at those two ends.
//
// It is causal and nothing more, so the bounds are constants and cost no instruction. A narrower mask, such as a
// sliding window or one of packed documents, changes the first three members alone. Neither bound may fall as its
// argument rises, and both are also asked about the padding of the last tiles, beyond the sequence's end.
struct AttentionMask {
    // The earliest key that this query sees.
    LLMC_HOST_DEVICE int first_key(int /*query*/) const { return 0; }
    // The latest query that sees this key. It may lie beyond the sequence's end.
    LLMC_HOST_DEVICE int last_query(int /*key*/) const { return INT32_MAX; }
    // Where an online softmax starts its running maximum. It must be finite (-FLT_MAX) once first_key can hide a whole
    // tile from a query, since two infinities would then be subtracted.
    static constexpr float kInitialMax = -INFINITY;

    // The two ways of being hidden. The first also takes a CPU's vectors of positions, and answers for each lane.
    template <class Position>
    static LLMC_HOST_DEVICE auto in_future(Position query, Position key) {
        return key > query;
    }
    // Unsigned, so that the compiler knows that no key comes before position 0.
    LLMC_HOST_DEVICE bool too_far_back(int query, int key) const {
        return static_cast<unsigned>(key) < static_cast<unsigned>(first_key(query));
    }

    // Both positions count from `origin`. A kernel can choose one that makes `query` a compile-time constant, and the
    // causal test is then a single comparison.
    LLMC_HOST_DEVICE bool visible(int query, int key, int origin = 0) const {
        return !in_future(query, key) && !too_far_back(origin + query, origin + key);
    }

    // One past the last query that sees this key, in a sequence of T.
    LLMC_HOST_DEVICE int end_query(int key, int T) const { return last_query(key) < T ? last_query(key) + 1 : T; }
};

}  // namespace llmc
