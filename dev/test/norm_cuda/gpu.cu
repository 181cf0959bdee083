// The one object of these tests that holds kernels.
#include "dev/test/norm_cuda/gpu.h"
#include "llmc/layernorm.cuh"

namespace llmc::norm_test {

using cuda::check;

namespace {
cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }
}  // namespace

void Gpu::forward(const NormForward& args) {
    with_dtype(args.dtype, [&](auto tag) { cuda::norm::forward<decltype(tag)>(args, as_stream(stream_), limits); });
}

void Gpu::backward(const NormBackward& args) {
    with_dtype(args.dtype, [&](auto tag) { cuda::norm::backward<decltype(tag)>(args, as_stream(stream_), limits); });
}

size_t Gpu::backward_workspace(const NormBackward& args) { return cuda::norm::workspace_bytes(args, limits); }

void* Gpu::allocate(size_t bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "allocate");
    return memory;
}

void Gpu::release(void* memory) { cudaFree(memory); }

void Gpu::upload(void* to, const void* host, size_t bytes) {
    check(cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, as_stream(stream_)), "upload");
}

void Gpu::download(void* host, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, as_stream(stream_)), "download");
    check(cudaStreamSynchronize(as_stream(stream_)), "run the kernels");
}

void Gpu::clear(void* memory, size_t bytes) { check(cudaMemsetAsync(memory, 0, bytes, as_stream(stream_)), "clear"); }

#ifdef __CUDACC__

bool Gpu::is_emulator() { return false; }

Gpu::Gpu() : limits(cuda::norm::current_limits()) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream), "make a stream");
    stream_ = stream;
}

Gpu::~Gpu() { cudaStreamDestroy(as_stream(stream_)); }

size_t Gpu::free_bytes() {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "ask for free memory");
    return free;
}

void Gpu::replay_as_graph(const std::function<void()>& calls) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    check(cudaStreamBeginCapture(as_stream(stream_), cudaStreamCaptureModeGlobal), "record a graph");
    calls();
    check(cudaStreamEndCapture(as_stream(stream_), &graph), "record a graph");
    check(cudaGraphInstantiateWithFlags(&runnable, graph, 0), "prepare a graph");
    check(cudaGraphLaunch(runnable, as_stream(stream_)), "replay a graph");
    check(cudaStreamSynchronize(as_stream(stream_)), "replay a graph");
    cudaGraphExecDestroy(runnable);
    cudaGraphDestroy(graph);
}

#else

bool Gpu::is_emulator() { return true; }

Gpu::Gpu() : limits(cuda::norm::current_limits()) { limits.max_cluster = cuda::norm::kMaxCluster; }
Gpu::~Gpu() = default;
size_t Gpu::free_bytes() { fail("the emulator has no memory of its own"); }
void Gpu::replay_as_graph(const std::function<void()>&) { fail("the emulator has no graphs"); }

#endif

}  // namespace llmc::norm_test
