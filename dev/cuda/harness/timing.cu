// Each candidate's calls are recorded once as a CUDA graph, and the graphs are replayed between pairs of events.
#include <algorithm>
#include <deque>

#include "dev/cuda/harness/timing.h"
#include "llmc/cuda_utils.cuh"

namespace llmc::lab {
namespace {

using cuda::check;

// One candidate's calls, recorded.
class Replay {
  public:
    Replay(const Call& call, int sets, int calls, cudaStream_t stream) : stream_(stream) {
        cudaGraph_t graph = nullptr;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "record a graph");
        for (int i = 0; i < calls; i++) call(i % sets, stream);
        check(cudaStreamEndCapture(stream, &graph), "record a graph");
        check(cudaGraphInstantiateWithFlags(&runnable_, graph, 0), "prepare a graph");
        check(cudaGraphDestroy(graph), "prepare a graph");
        check(cudaEventCreate(&start_), "make an event");
        check(cudaEventCreate(&stop_), "make an event");
    }
    ~Replay() {
        cudaGraphExecDestroy(runnable_);
        cudaEventDestroy(start_);
        cudaEventDestroy(stop_);
    }
    Replay(const Replay&) = delete;
    Replay& operator=(const Replay&) = delete;

    void enqueue() {
        check(cudaEventRecord(start_, stream_), "record an event");
        check(cudaGraphLaunch(runnable_, stream_), "replay a graph");
        check(cudaEventRecord(stop_, stream_), "record an event");
    }
    double milliseconds() const {
        float elapsed = 0;
        check(cudaEventElapsedTime(&elapsed, start_, stop_), "read a time");
        return elapsed;
    }

  private:
    cudaStream_t stream_;
    cudaGraphExec_t runnable_ = nullptr;
    cudaEvent_t start_ = nullptr, stop_ = nullptr;
};

__global__ void copy_kernel(float* to, const float* from, int64_t packs) {
    cuda::pdl_launch_dependents();
    cuda::pdl_wait();
    const int64_t pack = cuda::global_thread();
    if (pack < packs) cuda::store128(to + 4 * pack, cuda::load128(from + 4 * pack));
}

}  // namespace

int cold_sets(double bytes) {
    // Arrays are padded, so the cap of 16,384 still passes the cache on all but the tiniest shapes.
    return static_cast<int>(std::clamp(std::ceil(4.0 * cuda::device_limits().l2_bytes / bytes), 2.0, 16384.0));
}

std::vector<Timing> benchmark(const std::vector<Call>& candidates, int sets, double bytes, int repeats) {
    constexpr double kGraphBytes = 3e9;  // a millisecond on an H100, which hides the start of a replay
    const auto wanted = static_cast<int64_t>(std::clamp(kGraphBytes / bytes, 4.0, 500.0));
    const auto calls = static_cast<int>(round_up(wanted, sets));
    check(cudaDeviceSynchronize(), "fill the arrays");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream), "make a stream");
    std::deque<Replay> replays;
    for (const Call& call : candidates) replays.emplace_back(call, sets, calls, stream);

    std::vector<std::vector<double>> samples(candidates.size());
    for (int repeat = -1; repeat < repeats; repeat++) {  // the first round warms up
        for (Replay& replay : replays) replay.enqueue();
        check(cudaStreamSynchronize(stream), "run the kernels");
        for (size_t i = 0; repeat >= 0 && i < replays.size(); i++) {
            samples[i].push_back(1e3 * replays[i].milliseconds() / calls);
        }
    }
    check(cudaStreamDestroy(stream), "release a stream");

    std::vector<Timing> timings;
    for (std::vector<double>& times : samples) {
        std::sort(times.begin(), times.end());
        const double median = times[times.size() / 2];
        timings.push_back({median, (times[times.size() * 3 / 4] - times[times.size() / 4]) / median});
    }
    return timings;
}

std::vector<Call> copies(Arrays& arrays, double bytes) {
    const int64_t packs = ceil_div(static_cast<int64_t>(bytes), 32);
    const Array* from = &arrays.input("the copy's source", DType::FP32, 4 * packs);
    const Array* to = &arrays.output("the copy's target", DType::FP32, 4 * packs);
    const Call by_driver = [=](int set, cudaStream_t stream) {
        check(cudaMemcpyAsync(to->at(set), from->at(set), 16 * packs, cudaMemcpyDeviceToDevice, stream), "copy");
    };
    const Call by_kernel = [=](int set, cudaStream_t stream) {
        cuda::launch(copy_kernel, cuda::with_pdl(cuda::thread_per_item(packs, stream)), to->at<float>(set),
                     from->at<float>(set), packs);
    };
    return {by_driver, by_kernel};
}

std::string gpu_name() {
    int device = 0;
    cudaDeviceProp properties;
    check(cudaGetDevice(&device), "find a GPU");
    check(cudaGetDeviceProperties(&properties, device), "read the GPU's name");
    return properties.name;
}

}  // namespace llmc::lab
