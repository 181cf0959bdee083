// libllmx_cpu.so: the CPU half of llmx_norm.h.
#include "bindings/c/adapter.h"
#include "llmc/cpu/norm.h"
#include "llmc/cpu/threads.h"

int llmx_cpu_abi_version(void) { return LLMX_ABI_VERSION; }

const char* llmx_cpu_last_error(void) { return llmc::abi::last_error; }

llmx_status llmx_cpu_norm_forward(const llmx_norm_forward_args* args) {
    return llmc::abi::forward(args, llmc::cpu::norm_forward);
}

llmx_status llmx_cpu_norm_backward_workspace(const llmx_norm_backward_args* args, size_t* bytes) {
    return llmc::abi::workspace(args, bytes, llmc::cpu::norm_backward_workspace);
}

llmx_status llmx_cpu_norm_backward(const llmx_norm_backward_args* args) {
    return llmc::abi::backward(args, llmc::cpu::norm_backward_workspace, llmc::cpu::norm_backward);
}

llmx_status llmx_cpu_set_threads(int threads) {
    return llmc::abi::attempt(LLMX_INVALID_ARGUMENT, [&] {
        if (threads < LLMX_THREADS_OPENMP) llmc::fail("threads is %d: give a count, or an LLMX_THREADS value", threads);
        llmc::cpu::use_openmp_threads(threads == LLMX_THREADS_OPENMP);
        llmc::cpu::set_thread_count(std::max(threads, 0));
    });
}
