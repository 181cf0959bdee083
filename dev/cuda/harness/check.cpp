// The checking half of the harness. It needs no timing, so it runs on the emulator too.
#include "dev/cuda/harness/lab.h"
#include "llmc/cuda/common/launch_types.h"

namespace llmc::lab {

std::vector<Trial> check_variants(const Entry& entry, const std::vector<Variant>& variants, const Shape& shape,
                                  DType type) {
    Arrays arrays(1);
    const std::unique_ptr<Problem> problem = entry.make(shape, type, arrays);
    problem->compute_reference();
    std::vector<Trial> trials;
    for (const Variant& variant : variants) {
        for (const int block_size : variant.block_sizes) {
            if (!problem->supports(variant.number, block_size)) continue;
            arrays.reset();
            cuda::check(cudaDeviceSynchronize(), "fill the arrays");
            problem->run(variant.number, block_size, 0, nullptr);
            cuda::check(cudaDeviceSynchronize(), "run a variant");
            const std::string overrun = arrays.broken_guard();
            trials.push_back({&variant, block_size, overrun.empty() ? problem->mismatch() : overrun});
        }
    }
    return trials;
}

}  // namespace llmc::lab
