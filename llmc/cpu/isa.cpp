// Asks the processor and LLMX_ISA which instruction set to use.
#include "llmc/cpu/isa.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "llmc/base/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace llmc::cpu {
namespace {

Isa isa_from_environment() {
    const char* wanted = std::getenv("LLMX_ISA");
    if (wanted == nullptr || *wanted == '\0') return best_isa();
    for (const Isa isa : {Isa::Portable, Isa::Avx2, Isa::Avx512}) {
        if (std::strcmp(wanted, name_of(isa)) == 0) return std::min(isa, best_isa());
    }
    fail("LLMX_ISA=%s is not an instruction set: choose portable, avx2 or avx512", wanted);
}

std::atomic<Isa>& choice() {
    static std::atomic<Isa> isa{isa_from_environment()};
    return isa;
}

bool is_zen5_or_later() {
#ifdef __x86_64__
    unsigned signature = 0, unused = 0;
    if (!__builtin_cpu_is("amd") || __get_cpuid(1, &signature, &unused, &unused, &unused) == 0) return false;
    const unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    return family >= 26;
#else
    return false;
#endif
}

}  // namespace

const char* name_of(Isa isa) { return isa == Isa::Avx512 ? "avx512" : isa == Isa::Avx2 ? "avx2" : "portable"; }

Isa best_isa() {
#ifdef __x86_64__
    // These also check that the system saves the registers. Every processor with AVX2 and FMA has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        return __builtin_cpu_supports("avx512f") ? Isa::Avx512 : Isa::Avx2;
    }
#endif
    return Isa::Portable;
}

Isa active_isa() { return choice().load(std::memory_order_relaxed); }

void set_isa(Isa isa) { choice() = std::min(isa, best_isa()); }

bool fetches_into_first_cache() {
    static const bool answer = is_zen5_or_later();  // a virtual machine takes microseconds to say
    return answer;
}

}  // namespace llmc::cpu
