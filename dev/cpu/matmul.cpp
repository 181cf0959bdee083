// Benchmarks our GEMM against oneDNN's, which gets each GEMM whole and its own threads.
// Prints GFLOP/s, the best of several turns, for the three GEMMs of a linear layer.
#include <dnnl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/cpu/gemm.h"
#include "llmc/cpu/threads.h"
#include "llmc/device.h"

namespace llmc::cpu {
namespace {

struct Layer {
    int64_t N, C, OC;
};

// d12 at 4 x 64 and at 4 x 1024, then small models.
constexpr Layer kLayers[] = {{256, 768, 2304}, {256, 768, 768},  {256, 768, 3072}, {256, 3072, 768}, {256, 768, 50304},
                             {4096, 768, 768}, {2048, 128, 512}, {2048, 128, 128}, {2048, 1024, 256}};
// Weights are taken in turn from a pool of this many, so that they come from memory as in a real step.
constexpr int64_t kPoolFloats = 40 << 20;

device::Array<float> random_array(int64_t count) {
    device::Array<float> array = device::make_array<float>(count);
    for (int64_t i = 0; i < count; i++) array.get()[i] = static_cast<float>(hash_noise(1, i) >> 8) * 0x1p-23f - 1;
    return array;
}

void run_onednn(const Gemm& g) {
    dnnl_sgemm(g.a.transposed ? 'T' : 'N', g.b.transposed ? 'T' : 'N', g.M, g.N, g.K, 1, g.a.data,
               g.a.transposed ? g.M : g.K, g.b.data, g.b.transposed ? g.K : g.N, 0, g.c, g.N);
}

void check_agreement(const Gemm& gemm) {
    run_onednn(gemm);
    const std::vector<float> theirs(gemm.c, gemm.c + gemm.M * gemm.N);
    device::zero(gemm.c, theirs.size() * sizeof(float));
    run_gemm(gemm);
    for (size_t i = 0; i < theirs.size(); i++) {
        if (!(std::abs(theirs[i] - gemm.c[i]) <= 1e-6 * gemm.K)) fail("element %zu differs from oneDNN's", i);
    }
}

template <class Next, class Run>
double best_gflops(Next next, Run run) {
    using Clock = std::chrono::steady_clock;
    if (thread_count() > 1)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));  // lets the other side's threads stop spinning
    double best = 0;
    const auto end = Clock::now() + std::chrono::milliseconds(10);
    do {
        const Gemm gemm = next();
        const auto start = Clock::now();
        run(gemm);
        const std::chrono::duration<double> elapsed = Clock::now() - start;
        best = std::max(best, 2e-9 * gemm.M * gemm.N * gemm.K / elapsed.count());
    } while (Clock::now() < end);
    return best;
}

template <class Next>
void benchmark(Next next) {
    check_agreement(next());
    double ours = 0, theirs = 0;
    for (int turn = 0; turn < 4; turn++) {
        ours = std::max(ours, best_gflops(next, [](const Gemm& gemm) { run_gemm(gemm); }));
        theirs = std::max(theirs, best_gflops(next, run_onednn));
    }
    std::printf(" | %6.0f %6.0f", ours, theirs);
}

int run() {
    device::open();
    const device::Info info = device::info();
    std::printf("%s, %d threads, %s against oneDNN %s, peak %.0f GFLOP/s\n", info.name.c_str(), info.processors,
                info.libraries.c_str(), onednn_version().c_str(), info.peak_flops / 1e9);
    std::printf("%19s | %13s | %13s | %13s\n", "", "forward", "dinp", "dweight");
    std::printf("%5s %6s %6s |   llmx oneDNN |   llmx oneDNN |   llmx oneDNN\n", "N", "C", "OC");
    const auto pool = random_array(kPoolFloats);
    for (const Layer& l : kLayers) {
        const auto inp = random_array(l.N * l.C), out = random_array(l.N * l.OC);
        const auto result = device::make_array<float>(l.N * std::max(l.C, l.OC));
        const auto gradients = device::make_array<float>(kPoolFloats);
        int64_t turn = 0;
        const auto offset = [&] { return turn++ % (kPoolFloats / (l.C * l.OC)) * l.C * l.OC; };
        std::printf("%5d %6d %6d", static_cast<int>(l.N), static_cast<int>(l.C), static_cast<int>(l.OC));
        benchmark([&] {
            return Gemm{result.get(), {inp.get(), false}, {pool.get() + offset(), true}, l.N, l.OC, l.C};
        });
        benchmark([&] {
            return Gemm{result.get(), {out.get(), false}, {pool.get() + offset(), false}, l.N, l.C, l.OC};
        });
        benchmark([&] {
            return Gemm{gradients.get() + offset(), {out.get(), true}, {inp.get(), false}, l.OC, l.C, l.N};
        });
        std::printf("\n");
    }
    return 0;
}

}  // namespace
}  // namespace llmc::cpu

int main() { return llmc::report_errors(llmc::cpu::run); }
