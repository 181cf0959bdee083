// What dev/bench/norms_cpu.py times without Python in the loop: the shipped kernel, the scalar loop and copies.
#include "bindings/c/adapter.h"
#include "dev/cpu/variants.h"
#include "llmc/cpu/threads.h"

extern "C" {

void llmx_lab_use_openmp_threads() { llmc::cpu::use_openmp_threads(true); }

void llmx_lab_forward(const llmx_norm_forward_args* given, int scalar, int calls) {
    const llmc::NormForward args = llmc::abi::read(given);
    for (int i = 0; i < calls; i++)
        llmc::lab::forward(scalar != 0 ? llmc::lab::Step::Scalar : llmc::lab::Step::Shipped, args);
}

// `how` is a lab::Copy.
void llmx_lab_copy(void* to, const void* from, size_t bytes, int how, int calls) {
    for (int i = 0; i < calls; i++) llmc::lab::copy_bytes(to, from, bytes, static_cast<llmc::lab::Copy>(how));
}
}
