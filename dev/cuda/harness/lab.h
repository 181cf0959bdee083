// The harness of the kernel lab. An entry describes its problem and its numbered variants; the harness checks each
// variant against a reference, times them over their block sizes, and prints the table.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dev/cuda/harness/arrays.h"
#include "llmc/base/error.h"

namespace llmc::lab {

using Shape = std::vector<int64_t>;

struct Variant {
    int number;
    std::string change;            // what it does differently, in a line
    std::vector<int> block_sizes;  // {0} if it chooses its own
};

// Ends every switch over a variant's number, so that a number with no kernel is never timed as some other kernel.
class NoKernel : public Error {
  public:
    using Error::Error;
};
[[noreturn]] inline void no_kernel(int variant) {
    throw NoKernel(format("variant %d has no kernel; give it a case where the program launches its variants", variant));
}

// One op at one shape and precision. Its constructor asks for its arrays.
class Problem {
  public:
    virtual ~Problem() = default;

    virtual bool supports(int /*variant*/, int /*block_size*/) const { return true; }
    // Enqueues one call on the arrays of `set`. For a number that it does not know, it calls no_kernel.
    virtual void run(int variant, int block_size, int set, cudaStream_t stream) = 0;

    // From the inputs of set 0, in double precision. It is called before any variant runs.
    virtual void compute_reference() = 0;
    // Empty if the outputs of set 0 are right; otherwise the first wrong element.
    virtual std::string mismatch() = 0;
};

struct Entry {
    std::string name;
    std::string axes;  // such as "NxC"
    std::vector<Shape> shapes;
    std::vector<Variant> variants;
    std::function<double(const Shape&, DType)> bytes;  // that any kernel must move
    std::function<std::unique_ptr<Problem>(const Shape&, DType, Arrays&)> make;
    // For a compute-bound op, which gets TFLOP/s instead of a comparison with a copy.
    std::function<double(const Shape&)> flops = nullptr;
};

// For Entry::make, where the problem uses the trainer's floatX.
inline void require_build_type(DType asked, DType built) {
    if (asked != built) fail("this entry was built for %s; make's PRECISION chooses", name_of(built));
}

// For Entry::make, where the problem is a template on floatX.
template <template <class> class ProblemOf>
std::unique_ptr<Problem> make_problem(const Shape& shape, DType type, Arrays& arrays) {
    return with_dtype(type, [&](auto tag) -> std::unique_ptr<Problem> {
        return std::make_unique<ProblemOf<decltype(tag)>>(shape, arrays);
    });
}

// One variant at one block size.
struct Trial {
    const Variant* variant;
    int block_size;
    std::string fault;  // empty if it was right
};

// Runs each variant at each block size that it supports, on poisoned outputs between guards. It refuses an entry that
// runs anything for the number after its last variant.
std::vector<Trial> check_variants(const Entry& entry, const std::vector<Variant>& variants, const Shape& shape,
                                  DType type);

// The whole of an entry's `main`.
int run_lab(const Entry& entry, int argc, char** argv);
// The same for a program of several entries, whose first argument names one.
int run_named_entry(const std::vector<Entry>& entries, int argc, char** argv);

}  // namespace llmc::lab
