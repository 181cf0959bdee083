// What the transports share: the arithmetic of their buffers.
#include "llmc/comm/transport.h"

namespace llmc::comm {

std::vector<Buffer> coalesce(const std::vector<Buffer>& buffers, int ranks) {
    std::vector<Buffer> joined;
    for (size_t i = 0; i < buffers.size(); i++) {
        const Buffer& first = buffers[i];
        if (first.bytes == 0) continue;
        bool equal_shards = i + ranks <= buffers.size();
        for (int rank = 0; equal_shards && rank < ranks; rank++) {
            const Buffer& shard = buffers[i + rank];
            equal_shards = shard.owner == rank && shard.bytes == first.bytes && shard.dtype == first.dtype &&
                           shard.memory == static_cast<char*>(first.memory) + rank * first.bytes;
        }
        joined.push_back(equal_shards ? Buffer{first.memory, ranks * first.bytes, kEachRank, first.dtype} : first);
        if (equal_shards) i += ranks - 1;
    }
    return joined;
}

Buffer shard_of(const Buffer& buffer, int rank) {
    if (buffer.owner == kEachRank) {
        const int64_t bytes = buffer.bytes / place().count;
        return {static_cast<char*>(buffer.memory) + rank * bytes, bytes, rank, buffer.dtype};
    }
    return {buffer.memory, buffer.owner == kEveryRank || buffer.owner == rank ? buffer.bytes : 0, rank, buffer.dtype};
}

void add_values(void* sums, const void* values, int64_t count, DType dtype) {
    with_dtype(dtype, [&](auto tag) {
        using T = decltype(tag);
        T* to = static_cast<T*>(sums);
        for (int64_t i = 0; i < count; i++) to[i] = narrow<T>(widen(to[i]) + widen(static_cast<const T*>(values)[i]));
    });
}

}  // namespace llmc::comm
