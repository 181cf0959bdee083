// Keeps subnormal numbers out of a kernel.
#pragma once

#include "llmc/cpu/simd/vec.h"

namespace llmc::cpu::LLMC_ISA {

// Subnormals count as 0 while this lives. They arise from tiny probabilities and decayed moments, and cost some
// processors a hundred cycles each.
class [[maybe_unused]] FlushSubnormals {
#ifdef __x86_64__
  public:
    LLMC_INLINE FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_ | 0x8040u); }
    LLMC_INLINE ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }

  private:
    const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

}  // namespace llmc::cpu::LLMC_ISA
