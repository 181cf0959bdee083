// Measures how fast the back end's threads can read memory, as the ceiling for decoding.
// Prints the best of several access patterns over 1 GiB, in bytes a second. Its one argument is the threads.
#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "llmc/base/error.h"
#include "llmc/cpu/elementwise.h"
#include "llmc/device.h"

namespace llmc::cpu {
namespace {

constexpr int64_t kFloats = 1 << 28, kChunk = 1 << 20, kLine = 16, kAhead = 512;

// Reads one word of each cache line, along several streams at once.
template <int Streams>
float touch_lines(const float* values, int64_t count) {
    const int64_t length = count / Streams;
    uint32_t bits = 0;
    for (int64_t i = 0; i < length; i += kLine) {
        for (int stream = 0; stream < Streams; stream++) {
            const float* line = values + stream * length + i;
            __builtin_prefetch(line + kAhead);
            bits |= bit_cast<uint32_t>(*line);
        }
    }
    return bit_cast<float>(bits);
}

int run(int threads) {
    device::open();
    set_thread_count(threads);
    const auto values = device::make_array<float>(kFloats + kAhead);
    parallel_chunks(kFloats, kChunk, [&](int64_t begin, int64_t) { std::fill_n(values.get() + begin, kChunk, 1.0f); });
    double best = 0;
    for (int turn = 0; turn < 3; turn++) {
        for (const auto read :
             {LLMC_FOR_ISA(sum_of_squares), touch_lines<1>, touch_lines<2>, touch_lines<4>, touch_lines<8>}) {
            const auto start = std::chrono::steady_clock::now();
            parallel_chunks(kFloats, kChunk, [&](int64_t begin, int64_t) {
                if (read(values.get() + begin, kChunk) < 1) fail("read back something that was not written");
            });
            const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
            best = std::max(best, kFloats * sizeof(float) / elapsed.count());
        }
    }
    std::printf("%.0f\n", best);
    return 0;
}

}  // namespace
}  // namespace llmc::cpu

int main(int argc, char** argv) {
    return llmc::report_errors([&] { return llmc::cpu::run(argc > 1 ? std::max(0, std::atoi(argv[1])) : 0); });
}
