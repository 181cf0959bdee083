// How much a training step slows while another kernel holds an eighth of the SMs, as NCCL's do during the backward
// pass.
#include <cstdio>

#include "llmc/base/noise.h"
#include "llmc/cuda_utils.cuh"
#include "llmc/gpt2.h"
#include "llmc/io/command_line.h"
#include "llmc/io/progress.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"
#include "llmc/train/step_profile.h"

namespace llmc::bench {
namespace {

using cuda::check;

// A block takes all of its SM's shared memory, so that nothing else runs there. It gives up after about ten seconds.
__global__ void hold_kernel(const volatile int* released) {
    for (int polls = 0; polls < 100000 && !*released; polls++) __nanosleep(100000);
}

class HeldSms {
  public:
    explicit HeldSms(int count) {
        check(cudaMallocHost(&released_, sizeof(int)), "allocate pinned memory");
        check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
        *released_ = 0;
        cuda::launch(hold_kernel,
                     {dim3(count), 1, static_cast<size_t>(cuda::device_limits().shared_per_block), stream_}, released_);
    }
    ~HeldSms() {
        *static_cast<volatile int*>(released_) = 1;
        cudaStreamSynchronize(stream_);
        cudaStreamDestroy(stream_);
        cudaFreeHost(released_);
    }
    HeldSms(const HeldSms&) = delete;
    HeldSms& operator=(const HeldSms&) = delete;

  private:
    int* released_ = nullptr;
    cudaStream_t stream_ = nullptr;
};

int run(const std::vector<std::string>& arguments) {
    std::string descriptor = "d12";
    int steps = 5;
    bool profiles = false;
    BatchPlan plan{64, 1024, true};
    CommandLine flags("usage: held_sms [flags]");
    flags.text("-e --model", "DESCRIPTOR", "such as d12 or llama:d12", descriptor);
    flags.integer("-b --batch-size", "sequences of 1,024 tokens", plan.B, 1);
    flags.integer("-x --steps", "timed steps", steps, 1);
    flags.toggle("--profile", "also time each op, in the first case and the last", profiles);
    if (!flags.parse(arguments)) return 0;
    device::open();
    Model model(config_from_descriptor(descriptor));
    initialize_weights(model);
    uint64_t rng = 1;
    std::vector<int> tokens(int64_t{plan.B} * plan.T + 1);
    for (int& token : tokens) token = static_cast<int>(random_u32(rng) % model.config.vocab_size);

    double usual = 0;
    for (const bool shared : {false, true}) {
        device::share_processors(shared);
        std::optional<StepProfile> profile;
        if (profiles) profile.emplace();
        Runner runner(model, plan);
        const auto time_steps = [&](int count, bool shown) {
            const Stopwatch watch;
            for (int step = 0; step < count; step++) {
                runner.accumulate(tokens.data(), tokens.data() + 1, 0);
                runner.update({});
                if (profile) shown ? profile->end_step() : profile->discard();
            }
            return watch.seconds() / count;
        };
        time_steps(3, false);
        for (const int held : {0, cuda::device_limits().sm_count / 8}) {
            const HeldSms holder(held);
            const double seconds = time_steps(steps, (held > 0) == shared);
            if (usual == 0) usual = seconds;
            std::printf("%-22s %3d SMs held %8.2f ms a step %6.3f times the first\n",
                        shared ? "as beside NCCL" : "as on one GPU", held, 1e3 * seconds, seconds / usual);
        }
        if (profile) std::fputs(profile->table().c_str(), stdout);
    }
    return 0;
}

}  // namespace
}  // namespace llmc::bench

int main(int argc, char** argv) {
    return llmc::report_errors([&] { return llmc::bench::run({argv + 1, argv + argc}); });
}
