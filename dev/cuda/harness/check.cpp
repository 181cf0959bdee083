// The checking half of the harness. It needs no timing, so it runs on the emulator too.
#include <algorithm>

#include "dev/cuda/harness/lab.h"
#include "llmc/cuda/common/launch_types.h"

namespace llmc::lab {
namespace {

// A switch whose default runs a kernel would pass every check, and then time that kernel under another's number.
void require_no_default_kernel(const Entry& entry, Problem& problem) {
    int unlisted = 1;
    for (const Variant& variant : entry.variants) unlisted = std::max(unlisted, variant.number + 1);
    try {
        problem.run(unlisted, entry.variants.at(0).block_sizes.at(0), 0, nullptr);
    } catch (const NoKernel&) {
        return;
    }
    fail("%s accepts variant %d, which it does not list; list it, or end the switch with no_kernel", entry.name.c_str(),
         unlisted);
}

}  // namespace

std::vector<Trial> check_variants(const Entry& entry, const std::vector<Variant>& variants, const Shape& shape,
                                  DType type) {
    Arrays arrays(1);
    const std::unique_ptr<Problem> problem = entry.make(shape, type, arrays);
    require_no_default_kernel(entry, *problem);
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
