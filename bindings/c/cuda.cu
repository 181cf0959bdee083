// libllmx_cuda.so: the CUDA half of llmx_norm.h.
#include "bindings/c/adapter.h"
#include "llmc/layernorm.cuh"

int llmx_cuda_abi_version(void) { return LLMX_ABI_VERSION; }

const char* llmx_cuda_last_error(void) { return llmc::abi::last_error; }

llmx_status llmx_cuda_norm_forward(const llmx_norm_forward_args* args, void* stream) {
    return llmc::abi::forward(args, [stream](const llmc::NormForward& checked) {
        llmc::cuda::norm_forward(checked, static_cast<cudaStream_t>(stream));
    });
}

llmx_status llmx_cuda_norm_backward_workspace(const llmx_norm_backward_args* args, size_t* bytes) {
    return llmc::abi::workspace(args, bytes, llmc::cuda::norm_backward_workspace);
}

llmx_status llmx_cuda_norm_backward(const llmx_norm_backward_args* args, void* stream) {
    return llmc::abi::backward(args, llmc::cuda::norm_backward_workspace, [stream](const llmc::NormBackward& checked) {
        llmc::cuda::norm_backward(checked, static_cast<cudaStream_t>(stream));
    });
}
