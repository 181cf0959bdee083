// Checks a norm's arguments, and divides its rows among threads. The kernels themselves are in simd/norm_*.cpp.
#include "llmc/cpu/norm.h"

#include <algorithm>

#include "llmc/cpu/norm_kernels.h"
#include "llmc/cpu/threads.h"
#include "llmc/ops/norm_check.h"

namespace llmc::cpu {
namespace {

// Measured on Zen 5 with a 32 MB last-level cache.
constexpr int64_t kTaskElements = 16 << 10;   // a few microseconds of work
constexpr int64_t kStreamedBytes = 16 << 20;  // input and output no longer fit the cache together

constexpr int64_t kTasksPerThread = 4;  // lets the others take over from a thread that starts late
constexpr int64_t kLineFloats = 16;

Stores stores_for(int64_t elements, DType dtype) {
    return elements * static_cast<int64_t>(size_of(dtype)) >= kStreamedBytes ? Stores::Streamed : Stores::Cached;
}

// Calls body(begin, end) over `count` items of `elements` elements each, on as many threads as pay.
template <class Body>
void parallelize(int64_t count, int64_t elements, const Body& body) {
    const int threads = count > 1 && count * elements >= kNormThreadedElements ? thread_count() : 1;
    if (threads == 1) return body(0, count);
    const int64_t chunk = std::max(ceil_div(kTaskElements, elements), ceil_div(count, threads * kTasksPerThread));
    parallel_chunks(count, chunk, body);
}

// Backward sums its columns over chunks of rows, then adds the chunks up in order. The shape alone decides the chunks,
// so the bits are the same for any number of threads. The workspace is (chunks, sums that are wanted, width) floats.
struct Partials {
    static constexpr int64_t kMinRows = 16, kMaxChunks = 128;

    int64_t rows, chunks;  // rows in a chunk
    int64_t width, pitch;  // floats in one partial row, and in all of a chunk's

    explicit Partials(const NormBackward& a)
        : rows(std::max({kMinRows, ceil_div(kTaskElements, a.C), ceil_div(a.layout.count(), kMaxChunks)})),
          chunks(ceil_div(a.layout.count(), rows)),
          width(round_up(a.C, kLineFloats)),
          pitch(width * ((a.dweight != nullptr) + (a.dbias != nullptr) + (a.dinp_sum != nullptr))) {}

    // With room to start on a cache line.
    size_t bytes() const { return chunks * pitch == 0 ? 0 : (chunks * pitch + kLineFloats) * sizeof(float); }

    ColumnSums of_chunk(const NormBackward& a, int64_t chunk) const {
        if (bytes() == 0) return {};
        const size_t skipped = -reinterpret_cast<uintptr_t>(a.workspace) / sizeof(float) % kLineFloats;
        float* next = static_cast<float*>(a.workspace) + skipped + chunk * pitch;
        const auto take = [&](const void* wanted) { return wanted != nullptr ? (next += width) - width : nullptr; };
        return {take(a.dweight), take(a.dbias), take(a.dinp_sum)};
    }
};

void add_up_columns(const NormBackward& a, const Partials& partials) {
    const auto add = LLMC_FOR_ISA(norm_add_partials);
    const ColumnSums first = partials.of_chunk(a, 0);
    parallelize(partials.width / kLineFloats, partials.chunks * kLineFloats, [&](int64_t from, int64_t to) {
        const int64_t begin = from * kLineFloats, end = std::min(to * kLineFloats, a.C);
        if (a.dweight != nullptr) add(a, a.dweight, first.dweight, partials.chunks, partials.pitch, begin, end);
        if (a.dbias != nullptr) add(a, a.dbias, first.dbias, partials.chunks, partials.pitch, begin, end);
        if (a.dinp_sum != nullptr) add(a, a.dinp_sum, first.dinp_sum, partials.chunks, partials.pitch, begin, end);
    });
}

}  // namespace

void norm_forward(const NormForward& args) {
    check(args);
    const int64_t N = args.layout.count();
    if (N == 0) return;
    const auto rows = LLMC_FOR_ISA(norm_forward_rows);
    const Stores stores = stores_for(N * args.C, args.dtype);
    parallelize(N, args.C, [&](int64_t begin, int64_t end) { rows(args, begin, end, stores); });
}

size_t norm_backward_workspace(const NormBackward& args) {
    norm_check::shape(args.layout, args.C);
    return Partials(args).bytes();
}

void norm_backward(const NormBackward& args) {
    check(args);
    const Partials partials(args);
    if (partials.bytes() > 0 && (args.workspace == nullptr || reinterpret_cast<uintptr_t>(args.workspace) % 16 != 0)) {
        fail("norm: the column sums need a workspace of %zu bytes, aligned to 16", partials.bytes());
    }
    const int64_t N = args.layout.count();
    const auto rows = LLMC_FOR_ISA(norm_backward_rows);
    const Stores stores = stores_for(N * args.C, args.dtype);
    parallelize(partials.chunks, partials.rows * args.C, [&](int64_t first, int64_t last) {
        for (int64_t chunk = first; chunk < last; chunk++) {
            const int64_t begin = chunk * partials.rows;
            rows(args, begin, std::min(begin + partials.rows, N), partials.of_chunk(args, chunk), stores);
        }
    });
    if (partials.pitch > 0) add_up_columns(args, partials);
}

}  // namespace llmc::cpu
