// The CPU lab's one harness: it reads the flags, checks each variant, and times them in turn beside a baseline.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/dtype.h"
#include "llmc/cpu/isa.h"

namespace llmc::lab {

struct Shape {
    int64_t N, C;
    DType dtype;
};

// An (N,C) tensor of random values, many times over, so that successive calls can each meet memory that is not cached.
class Operand {
  public:
    Operand(const Shape& shape, int64_t copies);
    void* at(int64_t call) const { return memory_.get() + call % copies_ * pitch_; }

  private:
    int64_t copies_, pitch_;
    std::shared_ptr<char> memory_;
};

struct Candidate {
    int number;                          // 0: a baseline, of which the fastest is shown
    cpu::Isa isa;                        // it is left out on a processor without this
    std::string idea;                    // what changed
    std::function<std::string()> check;  // what is wrong with its results, if anything
    std::function<void(int64_t call)> run;
};

struct Benchmark {
    const char* title;
    int tensors;  // how many (N,C) tensors a call reads or writes
    std::function<std::vector<Candidate>(const Shape& shape, int64_t copies)> candidates;
    const char* shapes = "1x4096,64x768,256x768,8192x768";
};

// Plain copies that move as many bytes as `tensors` tensors hold, half read and half written.
std::vector<Candidate> copies_of_equal_bytes(const Shape& shape, int64_t copies, int tensors);

// A lab program's main. Fails if any variant gives a wrong result.
int run_benchmark(const Benchmark& benchmark, int argc, char** argv);

}  // namespace llmc::lab
