// Column sums in an order that does not depend on the threads.
#include "llmc/cpu/elementwise.h"

#include <vector>

namespace llmc::cpu {

void add_column_sums(float* sums, const float* values, int64_t N, int C) {
    if (sums == nullptr || N == 0) return;
    constexpr int64_t kRows = 64;
    const int64_t chunks = ceil_div(N, kRows);
    thread_local std::vector<float> storage;
    if (storage.size() < static_cast<size_t>(chunks * C)) storage.resize(chunks * C);
    float* partials = storage.data();
    parallel_chunks(N, kRows, [&](int64_t begin, int64_t end) {
        LLMC_FOR_ISA(sum_columns)(partials + begin / kRows * C, values + begin * C, end - begin, C);
    });
    for (int64_t chunk = 0; chunk < chunks; chunk++) LLMC_FOR_ISA(add)(sums, sums, partials + chunk * C, C);
}

}  // namespace llmc::cpu
