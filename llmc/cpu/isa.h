// Which instruction set the kernels of llmc/cpu/simd run in. Each of those files is compiled once for each set, into
// the namespace llmc::cpu::LLMC_ISA.
#pragma once

namespace llmc::cpu {

enum class Isa { Portable, Avx2, Avx512 };  // each needs more of the processor than the one before

const char* name_of(Isa isa);  // "portable", "avx2" or "avx512"
Isa best_isa();                // the widest that this processor runs
// best_isa(), or lower if LLMX_ISA or set_isa asks. Throws if LLMX_ISA is not one of the names.
Isa active_isa();
void set_isa(Isa isa);  // capped at best_isa()

// Whether the first cache can have enough misses in flight to be fetched into from memory, beside streamed stores. The
// norms reach 90% of a copy that way on Zen 5, but 55% on Zen 4.
bool fetches_into_first_cache();

}  // namespace llmc::cpu

// Inside llmc::cpu, LLMC_PER_ISA(void f(int);) declares every set's f, and LLMC_FOR_ISA(f)(1) calls the active one.
#ifdef __x86_64__
#define LLMC_PER_ISA(...) \
    namespace portable {  \
    __VA_ARGS__           \
    }                     \
    namespace avx2 {      \
    __VA_ARGS__           \
    }                     \
    namespace avx512 {    \
    __VA_ARGS__           \
    }
#define LLMC_FOR_ISA(name)                                                             \
    (::llmc::cpu::active_isa() == ::llmc::cpu::Isa::Avx512 ? ::llmc::cpu::avx512::name \
     : ::llmc::cpu::active_isa() == ::llmc::cpu::Isa::Avx2 ? ::llmc::cpu::avx2::name   \
                                                           : ::llmc::cpu::portable::name)
#else
#define LLMC_PER_ISA(...) \
    namespace portable {  \
    __VA_ARGS__           \
    }
#define LLMC_FOR_ISA(name) (::llmc::cpu::portable::name)
#endif
