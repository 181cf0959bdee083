// Where the fused decoder's time goes, and what its tuning constants are worth.
// usage: fused_timeline SHAPE [ROWS [FIRST_POSITION [int8|int4]]]
#include <chrono>
#include <cstdio>

#include "dev/bench/random_model.h"
#include "llmc/cuda/decode/persistent_decoder.cuh"
#include "llmc/io/command_line.h"

namespace llmc::cuda {
namespace {

constexpr int kStages = 4, kLaps = kPhaseIds * kStages, kSteps = 256;

// The first worker of each block adds up the cycles of each stage.
struct CycleStopwatch {
    uint64_t* totals;  // (blocks, kLaps)
    uint32_t last;

    static LLMC_DEVICE uint32_t* cycles() {
        __shared__ uint32_t laps[kLaps];
        return laps;
    }
    LLMC_DEVICE void start() {
        for (int i = 0; threadIdx.x == 0 && i < kLaps; i++) cycles()[i] = 0;
        last = clock();
    }
    LLMC_DEVICE void lap(int phase, Stage stage) {
        const uint32_t now = clock();
        if (threadIdx.x == 0) atomicAdd(cycles() + phase * kStages + static_cast<int>(stage), now - last);
        last = now;
    }
    LLMC_DEVICE void stop() const {
        for (int i = 0; threadIdx.x == 0 && i < kLaps; i++) totals[blockIdx.x * kLaps + i] += cycles()[i];
    }
};

// A model with caches of random values, and sequences that can be decoded again and again.
class Bench {
  public:
    Bench(const std::string& shape, int N, int first, WeightFormat weights)
        : model_(bench::random_model(bench::shape_named(shape), weights)), first_(first) {
        const ModelConfig& config = model_->config;
        const int capacity = first + kSteps;
        if (capacity > config.max_seq_len) fail("%d positions are more than the model's context", capacity);
        const int64_t cached = int64_t{N} * capacity * config.num_kv_heads * config.head_size;
        caches_.resize(config.num_layers);
        arena_.allocate([&](Arena& arena) {
            for (KvCache& cache : caches_) cache = {arena.take<floatX>(cached), arena.take<floatX>(cached), capacity};
            slots_ = arena.take<int>(N);
            rows_ = {N,       arena.take<int>(N),          arena.take<int>(N),
                     slots_,  arena.take<SamplingRule>(N), arena.take<int>(int64_t{N} * capacity),
                     capacity};
            logits_ = arena.take<float>(int64_t{N} * config.padded_vocab_size);
        });
        for (const KvCache& cache : caches_) {
            for (floatX* to : {cache.keys, cache.values}) {
                device::copy(to, model_->params.as<floatX>(), std::min(cached, model_->params.size()) * sizeof(floatX));
            }
        }
    }

    // The least of a few runs, in microseconds a step.
    template <class Stopwatch = NoStopwatch>
    double time(const FusedTuning& tuning, const SamplingRule& rule, Stopwatch stopwatch = {}) {
        PersistentDecoder<Stopwatch> decoder(model_->network(), caches_, tuning, stopwatch);
        double best = INFINITY;
        for (int repeat = 0; repeat < 2; repeat++) {
            for (int n = 0; n < rows_.N; n++) {
                device::upload(slots_ + n, &n, sizeof n);
                device::upload(rows_.positions + n, &first_, sizeof first_);
                device::upload(rows_.rules + n, &rule, sizeof rule);
            }
            device::synchronize();
            const auto start = std::chrono::steady_clock::now();
            decoder.extend(rows_, logits_, kSteps);
            device::synchronize();
            best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
        }
        return best * 1e6 / kSteps;
    }

    void print_timeline(const SamplingRule& rule) {
        const char* const names[kPhaseIds] = {"qkv", "attproj", "fc", "fcproj", "head", "attention", "embed", "sample"};
        const int blocks = device_limits().sm_count;
        std::vector<uint64_t> cycles(blocks * kLaps);
        const auto totals = device::make_array<uint64_t>(cycles.size());
        const double step = time({}, rule, CycleStopwatch{totals.get(), 0});
        device::download(cycles.data(), totals.get(), cycles.size() * sizeof(uint64_t));
        double all = 0;
        for (int i = 0; i < kLaps; i++) all += static_cast<double>(cycles[i]);
        std::printf("%.1f us a step with the stopwatch. ns each time: wait, prepare, compute, finish\n", step);
        for (const int phase : {+kEmbed, +kQkv, +kAttention, +kAttProj, +kFc, +kFcProj, +kHead, +kSample}) {
            const int times = phase < kHead || phase == kAttention ? model_->config.num_layers : 1;
            std::printf("  %-10s", names[phase]);
            for (const int block : {0, blocks * 3 / 4}) {
                std::printf("   block %3d:", block);
                for (int stage = 0; stage < kStages; stage++) {
                    std::printf(" %6.0f", cycles[block * kLaps + phase * kStages + stage] / all * step * 1e3 / times);
                }
            }
            std::printf("\n");
        }
    }

  private:
    std::unique_ptr<Model> model_;
    int first_;
    Arena arena_;
    std::vector<KvCache> caches_;
    DecodeRows rows_{};
    int* slots_ = nullptr;
    float* logits_ = nullptr;
};

int run(int argc, char** argv) {
    if (argc < 2) fail("usage: fused_timeline SHAPE [ROWS [FIRST_POSITION [int8|int4]]]");
    device::open();
    const int N = argc > 2 ? static_cast<int>(parse_integer("ROWS", argv[2], 1, kFusedMaxRows)) : 1;
    const int first = argc > 3 ? static_cast<int>(parse_integer("FIRST_POSITION", argv[3], 0, 1 << 20)) : 32;
    const WeightFormat weights = argc <= 4                                                     ? WeightFormat::Native
                                 : parse_choice("the weights", argv[4], {"int8", "int4"}) == 0 ? WeightFormat::Int8
                                                                                               : WeightFormat::Int4;
    Bench bench(argv[1], N, first, weights);
    const SamplingRule greedy{0.0f};
    std::printf("== %s, %d rows, positions %d to %d\n", argv[1], N, first, first + kSteps);
    bench.print_timeline({});

    std::printf("us a step: greedy %.1f, temperature 1 %.1f", bench.time({}, greedy), bench.time({}, {}));
    std::printf(", top-k 50 %.1f, top-p 0.9 %.1f", bench.time({}, {1, 50}), bench.time({}, {1, 0, 0.9f}));
    std::printf(", both %.1f\nKiB in flight:", bench.time({}, {1, 50, 0.9f}));
    for (const int kib : {24, 36, 48, 72, 108}) {
        FusedTuning tuning;
        tuning.bytes_in_flight = kib << 10;
        std::printf("  %d: %.1f", kib, bench.time(tuning, greedy));
    }
    std::printf("\nshare of L2 kept:");
    for (const float share : {0.0f, 0.2f, 0.35f, 0.5f}) {
        FusedTuning tuning;
        tuning.cache_share = share;
        std::printf("  %.2f: %.1f", share, bench.time(tuning, greedy));
    }
    std::printf("\nkeys per split:");
    for (const int keys : {64, 128, 256, 512}) {
        FusedTuning tuning;
        tuning.keys_per_split = keys;
        std::printf("  %d: %.1f", keys, bench.time(tuning, greedy));
    }
    std::printf("\n");
    return 0;
}

}  // namespace
}  // namespace llmc::cuda

int main(int argc, char** argv) {
    return llmc::report_errors([&] { return llmc::cuda::run(argc, argv); });
}
