// Memory and ordering on whichever back end was linked. Ops and copies run in the order they are called, and on a GPU
// they run behind the host: only `download` and `synchronize` wait.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "llmc/base/dtype.h"

namespace llmc::device {

struct Options {
    int ordinal = 0;   // which GPU
    int threads = 0;   // CPU threads; 0: one per usable core
    bool tf32 = true;  // let an FP32 build use TF32 GEMMs
};

struct Info {
    std::string backend;    // "cpu" or "cuda"
    std::string name;       // the processor or the GPU
    std::string libraries;  // what it computes with, and their versions
    DType precision;        // floatX
    int processors;         // threads or SMs
    double peak_flops;      // dense GEMMs in floatX; an estimate on GPUs and CPUs that are not listed
    double peak_bandwidth;  // bytes a second; 0 if unknown
    int arch = 0;           // of the kernels that a GPU runs, such as 90
};

// Call before anything else here; it may be called again with other options. Throws if there is no usable device.
void open(const Options& options = {});
int count();  // of the devices that this process sees; it needs no `open`
Info info();
size_t free_bytes();
size_t used_bytes();      // everything this process holds on the device, the driver's share included
std::string telemetry();  // one line of load, clocks, power and temperature, as far as the device tells

void* allocate(size_t bytes);  // zeroed, aligned to 256; throws when it does not fit
void* reserve(size_t bytes);   // the same, but a CPU claims each page from the system only when it is first written
void release(void* memory) noexcept;
void discard(const void* memory, size_t bytes);         // its contents are no longer needed; a CPU gives the pages back
void upload(void* to, const void* host, size_t bytes);  // `host` may be reused on return
void download(void* host, const void* from, size_t bytes);
void copy(void* to, const void* from, size_t bytes);
void zero(void* to, size_t bytes);
void synchronize();

// ---- For code that moves data past the ops: checkpoints, and the collectives between ranks

// Host memory that `download` fills at full speed, which a GPU needs pinned. Null if it cannot be had.
std::shared_ptr<char> allocate_staging(size_t bytes);

// Whether kernels of another stream, which are NCCL's, may hold some SMs while the ops that follow run. A persistent
// kernel that deals its work out beforehand would then take twice as long, since its last blocks start when its first
// end. So while this is set, a GPU's GEMMs draw their tiles as they go, or else leave some SMs alone.
void share_processors(bool shared);

// The cudaStream_t that the ops run on. Only the CUDA back end has it.
void* native_stream();

// ---- Graphs and owned arrays

// A run of ops that is the same, pointers and sizes included, each time. A GPU replays it as one CUDA graph.
// `body` may call ops, `copy` and `zero`; whatever changes between runs must be in device memory.
class Graph {
  public:
    void run(const std::function<void()>& body);

  private:
    struct Recording;
    std::shared_ptr<Recording> recording_;
};

struct Releaser {
    void operator()(void* memory) const noexcept { release(memory); }
};

// An owned, zeroed array in device memory.
template <class T>
using Array = std::unique_ptr<T, Releaser>;

template <class T>
Array<T> make_array(size_t count) {
    return Array<T>(count == 0 ? nullptr : static_cast<T*>(allocate(count * sizeof(T))));
}

}  // namespace llmc::device
