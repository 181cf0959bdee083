// device.h on a GPU: the stream, memory, copies and graphs.
#include "llmc/device.h"

#include <algorithm>
#include <cstring>

#include "llmc/cuda/common/launch_types.h"
#include "llmc/cuda/common/runtime.h"

namespace llmc {
namespace {

using cuda::check;

// Uploads pass through a ring of pinned buffers, so that the host can run ahead of the GPU.
class UploadRing {
  public:
    UploadRing() {
        check(cudaMallocHost(reinterpret_cast<void**>(&pinned_), kSlots * kSlotBytes), "allocate pinned memory");
        for (cudaEvent_t& event : read_)
            check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
    }

    void upload(char* to, const char* from, size_t bytes, cudaStream_t stream) {
        for (size_t done = 0; done < bytes; done += kSlotBytes, next_ = (next_ + 1) % kSlots) {
            const size_t piece = std::min(kSlotBytes, bytes - done);
            char* slot = pinned_ + next_ * kSlotBytes;
            check(cudaEventSynchronize(read_[next_]), "finish earlier work");
            std::memcpy(slot, from + done, piece);
            check(cudaMemcpyAsync(to + done, slot, piece, cudaMemcpyHostToDevice, stream), "copy to the GPU");
            check(cudaEventRecord(read_[next_], stream), "record an event");
        }
    }

  private:
    static constexpr size_t kSlots = 8, kSlotBytes = 1 << 20;
    char* pinned_ = nullptr;
    cudaEvent_t read_[kSlots] = {};
    size_t next_ = 0;
};

struct Runtime {
    int ordinal = 0;
    cudaStream_t stream = nullptr;
    UploadRing uploads;
    bool tf32 = true;
    bool warming_up = false, recording = false;
    bool sms_shared = false;
    unsigned* counters = nullptr;
    void* scratch = nullptr;
    size_t scratch_bytes = 0;
    bool scratch_in_graph = false;  // a recorded graph points into it, so it can be replaced but not freed
};

// Never destroyed: CUDA may be gone by the time that static destructors run.
Runtime* opened = nullptr;

Runtime& runtime() {
    if (opened == nullptr) device::open();
    return *opened;
}

struct Memory {
    size_t free = 0, total = 0;
};

Memory gpu_memory() {
    runtime();
    Memory memory;
    check(cudaMemGetInfo(&memory.free, &memory.total), "read the free memory");
    return memory;
}

}  // namespace

cudaStream_t cuda::stream() { return runtime().stream; }
bool cuda::warming_up() { return runtime().warming_up; }
bool cuda::tf32_allowed() { return runtime().tf32; }
void device::share_processors(bool shared) { runtime().sms_shared = shared; }
bool cuda::sms_shared() { return runtime().sms_shared; }
unsigned* cuda::counters() { return runtime().counters; }

void* cuda::scratch(size_t bytes) {
    Runtime& r = runtime();
    if (bytes > r.scratch_bytes) {
        if (r.recording) fail("an op asked for more scratch memory while a graph was being recorded");
        if (!r.scratch_in_graph) device::release(r.scratch);
        r.scratch = nullptr;
        r.scratch_bytes = 0;
        const size_t rounded = round_up(bytes, 16 << 20);
        r.scratch = device::allocate(rounded);
        r.scratch_bytes = rounded;
        r.scratch_in_graph = false;
    }
    r.scratch_in_graph |= r.recording;
    return r.scratch;
}

namespace device {

void open(const Options& options) {
    if (opened == nullptr || opened->ordinal != options.ordinal) {
        if (opened != nullptr) fail("this process already uses GPU %d", opened->ordinal);
        int count = 0;
        const cudaError_t status = cudaGetDeviceCount(&count);
        if (status != cudaSuccess) {
            fail("no usable GPU: %s. train_gpt2 and `llmx --device cpu` run on the CPU", cudaGetErrorString(status));
        }
        if (options.ordinal >= count) fail("there is no GPU %d: this machine has %d", options.ordinal, count);
        check(cudaSetDevice(options.ordinal), "open the GPU");
        cuda::kernel_arch();  // so that a GPU without code is refused before any work
        opened = new Runtime;
        opened->ordinal = options.ordinal;
        check(cudaStreamCreateWithFlags(&opened->stream, cudaStreamNonBlocking), "make a stream");
        opened->counters = static_cast<unsigned*>(allocate(cuda::kCounters * sizeof(unsigned)));
    }
    opened->tf32 = options.tf32;
}

int count() {
    int gpus = 0;
    return cudaGetDeviceCount(&gpus) == cudaSuccess ? gpus : 0;
}

size_t free_bytes() { return gpu_memory().free; }

size_t used_bytes() {
    const Memory memory = gpu_memory();
    return memory.total - memory.free;
}

void* allocate(size_t bytes) {
    runtime();
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        fail("out of GPU memory: %zu MiB more are needed and %zu MiB are free", bytes >> 20, free_bytes() >> 20);
    }
    check(status, "allocate memory");
    zero(memory, bytes);
    return memory;
}

void* reserve(size_t bytes) { return allocate(bytes); }
void release(void* memory) noexcept { cudaFree(memory); }
void discard(const void*, size_t) {}

void upload(void* to, const void* host, size_t bytes) {
    runtime().uploads.upload(static_cast<char*>(to), static_cast<const char*>(host), bytes, cuda::stream());
}

void download(void* host, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, cuda::stream()), "copy from the GPU");
    synchronize();
}

void copy(void* to, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, cuda::stream()), "copy on the GPU");
}

void zero(void* to, size_t bytes) { check(cudaMemsetAsync(to, 0, bytes, cuda::stream()), "clear memory"); }

void synchronize() { check(cudaStreamSynchronize(cuda::stream()), "run the queued kernels"); }

struct Graph::Recording {
    cudaGraphExec_t graph = nullptr;
    ~Recording() {
        if (graph != nullptr) cudaGraphExecDestroy(graph);
    }
};

// The first run is a warm-up, so that ops can make their plans and grow the scratch memory. It is recorded straight
// afterwards, while the GPU is busy with it.
void Graph::run(const std::function<void()>& body) {
    Runtime& r = runtime();
    if (recording_) return check(cudaGraphLaunch(recording_->graph, r.stream), "launch a graph");
    {
        const std::unique_ptr<bool, void (*)(bool*)> lower(&(r.warming_up = true), [](bool* flag) { *flag = false; });
        body();
    }

    check(cudaStreamBeginCapture(r.stream, cudaStreamCaptureModeRelaxed), "start recording a graph");
    r.recording = true;
    cudaGraph_t recorded = nullptr;
    const auto stop = [&] {
        r.recording = false;
        return cudaStreamEndCapture(r.stream, &recorded);
    };
    try {
        body();
    } catch (...) {
        if (stop() == cudaSuccess) cudaGraphDestroy(recorded);
        throw;
    }
    check(stop(), "record a graph");
    auto recording = std::make_shared<Recording>();
    // Otherwise NCCL's kernels would lose the priority of their stream.
    const cudaError_t status =
        cudaGraphInstantiateWithFlags(&recording->graph, recorded, cudaGraphInstantiateFlagUseNodePriority);
    cudaGraphDestroy(recorded);
    check(status, "build a graph");
    recording_ = std::move(recording);
}

std::shared_ptr<char> allocate_staging(size_t bytes) {
    void* memory = nullptr;
    if (cudaMallocHost(&memory, bytes) == cudaSuccess) return {static_cast<char*>(memory), cudaFreeHost};
    cudaGetLastError();
    return nullptr;
}

void* native_stream() { return cuda::stream(); }

}  // namespace device
}  // namespace llmc
