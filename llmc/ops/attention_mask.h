// Which keys a query attends to. Every attention kernel of both back ends takes its mask and its loop bounds from here.
#pragma once

#include <cfloat>
#include <cstdint>

#include "llmc/base/dtype.h"

namespace llmc {

inline constexpr int kNoWindow = 1 << 30;

// The first and last position of the document that a position is in.
struct DocumentSpan {
    int first, last;
};

// Where the documents that are packed into each sequence lie, on the device. Null: a sequence is one document.
struct Documents {
    DocumentSpan* spans = nullptr;  // (sequences,length)
    int length = 0;
};

// The mask of one sequence. A query sees the unbroken run of keys from first_key(query) up to its own position, so a
// kernel walks the tiles from that key's to the diagonal, and tests single scores only in the tiles at those two ends.
// That is how a sliding window and document masks skip the tiles that they hide.
//
// Neither bound falls as its argument rises. Both are also asked about the padding of the last tiles, which counts as
// part of the last document.
struct AttentionMask {
    int window = kNoWindow;  // how many keys a query sees at most, its own included
    Documents documents{};

    // The earliest key that this query sees.
    LLMC_HOST_DEVICE int first_key(int query) const {
        const int in_document = documents.spans ? span_at(query).first : 0, in_window = query - window + 1;
        return in_window > in_document ? in_window : in_document;
    }
    // The latest query that sees this key. It may lie beyond the sequence's end.
    LLMC_HOST_DEVICE int last_query(int key) const {
        const int in_document = documents.spans ? span_at(key).last : INT32_MAX, in_window = key + window - 1;
        return in_window < in_document ? in_window : in_document;
    }
    LLMC_HOST_DEVICE const DocumentSpan& span_at(int position) const {
        return documents.spans[position < documents.length ? position : documents.length - 1];
    }

    // Where an online softmax starts its running maximum. It is finite because a whole tile may be hidden from a
    // query, and two infinities would then be subtracted.
    static constexpr float kInitialMax = -FLT_MAX;

    // The two ways of being hidden. The first also takes a CPU's vectors of positions, and answers for each lane.
    template <class Position>
    static LLMC_HOST_DEVICE auto in_future(Position query, Position key) {
        return key > query;
    }
    LLMC_HOST_DEVICE bool too_far_back(int query, int key) const { return key < first_key(query); }

    LLMC_HOST_DEVICE bool visible(int query, int key) const {
        return !in_future(query, key) && !too_far_back(query, key);
    }

    // One past the last query that sees this key, in a sequence of T.
    LLMC_HOST_DEVICE int end_query(int key, int T) const { return last_query(key) < T ? last_query(key) + 1 : T; }
};

}  // namespace llmc
