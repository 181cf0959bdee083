// Flags, checks, interleaved timing and the table.
#include "dev/cpu/harness.h"

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <ctime>
#include <sstream>

#include "dev/cpu/variants.h"
#include "dev/test/norm/check.h"
#include "llmc/cpu/threads.h"
#include "llmc/io/command_line.h"

namespace llmc::lab {
namespace {

constexpr double kSampleSeconds = 3e-4;  // long beside the clock's cost, short beside a time slice

struct Options {
    std::vector<Shape> shapes;
    int variant = 0, threads = 1, repeats = 15, cold_mb = 256;
    bool cold = true, warm = true, csv = false;
};

std::vector<Shape> parse_shapes(const std::string& text, DType dtype) {
    std::vector<Shape> shapes;
    std::istringstream list(text);
    for (std::string shape; std::getline(list, shape, ',');) {
        const size_t x = shape.find('x');
        if (x == std::string::npos) fail("--shapes: '%s' is not ROWSxWIDTH, such as 256x768", shape.c_str());
        shapes.push_back({parse_integer("--shapes", shape.substr(0, x), 1, 1 << 30),
                          parse_integer("--shapes", shape.substr(x + 1), 1, 1 << 24), dtype});
    }
    if (shapes.empty()) fail("--shapes is empty");
    return shapes;
}

// False if only the help was asked for.
bool parse(const Benchmark& benchmark, int argc, char** argv, Options& options) {
    std::string shapes = benchmark.shapes;
    std::vector<std::string> variant;
    DType dtype = DType::FP32;
    int caches = 3;
    CommandLine line(format("usage: %s [VARIANT] [flags]\nChecks and times %s.", argv[0], benchmark.title));
    line.positionals(variant, 1);
    line.text("--shapes", "NxC,...", "rows and widths", shapes);
    line.choice("--precision", "the element type", dtype,
                {{"fp32", DType::FP32}, {"bf16", DType::BF16}, {"fp16", DType::FP16}});
    line.choice("--cache", "the same tensors in each call, or fresh ones", caches,
                {{"warm", 1}, {"cold", 2}, {"both", 3}});
    line.integer("--cold-mb", "how much memory cold calls go round; well above the last cache", options.cold_mb, 1);
    line.integer("--threads", "0: one for each core", options.threads, 0, 512);
    line.integer("--repeats", "samples of each variant", options.repeats, 1);
    line.toggle("--csv", "print CSV instead of tables", options.csv);
    if (!line.parse({argv + 1, argv + argc})) return false;
    if (!variant.empty()) options.variant = static_cast<int>(parse_integer("VARIANT", variant[0], 1, 99));
    options.shapes = parse_shapes(shapes, dtype);
    options.warm = (caches & 1) != 0;
    options.cold = (caches & 2) != 0;
    return true;
}

// On one thread, the thread's own clock leaves out the time that other programs take.
double seconds_now() {
    timespec now{};
    clock_gettime(cpu::thread_count() == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &now);
    return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

struct Timing {
    const Candidate* candidate;
    int64_t calls;  // in a sample
    std::vector<double> seconds;

    double quantile(double q) const { return seconds[std::lround(q * static_cast<double>(seconds.size() - 1))]; }
    double median() const { return quantile(0.5); }
};

// Candidates take turns, so that a drifting clock or a busy neighbour meets them all alike.
std::vector<Timing> time_in_turn(const std::vector<Candidate>& candidates, bool cold, int repeats) {
    int64_t next = 0;
    const auto sample = [&](const Candidate& candidate, int64_t calls) {
        cpu::set_isa(candidate.isa);
        candidate.run(cold ? next++ : 0);  // leaves the caches as this candidate keeps them
        const double start = seconds_now();
        for (int64_t i = 0; i < calls; i++) candidate.run(cold ? next++ : 0);
        return (seconds_now() - start) / static_cast<double>(calls);
    };
    std::vector<Timing> timings;
    for (const Candidate& candidate : candidates) {
        timings.push_back({&candidate, 1 + static_cast<int64_t>(kSampleSeconds / (sample(candidate, 2) + 1e-8)), {}});
    }
    for (int repeat = 0; repeat < repeats; repeat++) {
        for (Timing& timing : timings) timing.seconds.push_back(sample(*timing.candidate, timing.calls));
    }
    for (Timing& timing : timings) std::sort(timing.seconds.begin(), timing.seconds.end());
    return timings;
}

void print(const std::vector<Timing>& timings, const Shape& shape, double bytes, bool cold, bool csv) {
    const Timing *baseline = nullptr, *first = nullptr;
    for (const Timing& timing : timings) {
        if (timing.candidate->number != 0 && first == nullptr) first = &timing;
        if (timing.candidate->number == 0 && (baseline == nullptr || timing.median() < baseline->median())) {
            baseline = &timing;
        }
    }
    const std::string setting =
        format(csv ? "%" PRId64 ",%" PRId64 ",%s,%s,%d" : "%" PRId64 "x%" PRId64 " %s, %s cache, threads: %d", shape.N,
               shape.C, name_of(shape.dtype), cold ? "cold" : "warm", cpu::thread_count());
    if (!csv) std::printf("\n%s\n #  set              us  spread    GB/s   of #0   gain\n", setting.c_str());
    for (const Timing& timing : timings) {
        if (timing.candidate->number == 0 && &timing != baseline) continue;
        const double median = timing.median(), spread = (timing.quantile(0.75) - timing.quantile(0.25)) / median;
        std::printf(csv ? "%s,%d,%s,%.3f,%.1f,%.1f,%.0f,%.2f,\"%s\"\n"
                        : "%.0s%2d  %-8s %10.3f %6.1f%% %7.1f %6.0f%% %5.2fx  %s\n",
                    setting.c_str(), timing.candidate->number, cpu::name_of(timing.candidate->isa), median * 1e6,
                    spread * 100, bytes / median * 1e-9, baseline->median() / median * 100,
                    first != nullptr ? first->median() / median : 1, timing.candidate->idea.c_str());
    }
}

// Drops the candidates that were not asked for, cannot run here or are wrong. Returns how many were wrong.
int keep_right_candidates(std::vector<Candidate>& candidates, int variant) {
    int wrong = 0;
    std::vector<Candidate> kept;
    for (const Candidate& candidate : candidates) {
        if (candidate.isa > cpu::best_isa() || (variant != 0 && candidate.number != 0 && candidate.number != variant))
            continue;
        cpu::set_isa(candidate.isa);
        const std::string fault = candidate.number != 0 ? candidate.check() : "";
        if (fault.empty()) {
            kept.push_back(candidate);
        } else {
            std::fprintf(stderr, "variant %d is wrong: %s\n", candidate.number, fault.c_str());
            wrong++;
        }
    }
    if (wrong == 0 && kept.back().number == 0) fail("there is no variant %d that this processor runs", variant);
    candidates = kept;
    return wrong;
}

}  // namespace

Operand::Operand(const Shape& shape, int64_t copies)
    : copies_(copies),
      pitch_(round_up(shape.N * shape.C * static_cast<int64_t>(size_of(shape.dtype)), 64)),
      memory_(static_cast<char*>(std::aligned_alloc(64, copies * pitch_)), std::free) {
    if (memory_ == nullptr) throw std::bad_alloc();
    with_dtype(shape.dtype, [&](auto tag) {
        auto* values = static_cast<decltype(tag)*>(at(0));
        for (int64_t i = 0; i < shape.N * shape.C; i++) values[i] = narrow<decltype(tag)>(norm_test::scatter(1, i));
    });
    for (int64_t copy = 1; copy < copies; copy++) std::memcpy(at(copy), at(0), pitch_);
}

std::vector<Candidate> copies_of_equal_bytes(const Shape& shape, int64_t copies, int tensors) {
    const Shape half{ceil_div(shape.N * shape.C * tensors, 2), 1, shape.dtype};
    const Operand from(half, copies), to(half, copies);
    std::vector<Candidate> candidates;
    for (const Copy how : {Copy::Library, Copy::Cached, Copy::Streamed}) {
        candidates.push_back({0, cpu::best_isa(), "the fastest copy of equal bytes", nullptr, [=](int64_t call) {
                                  copy_bytes(to.at(call), from.at(call), half.N * size_of(half.dtype), how);
                              }});
    }
    return candidates;
}

int run_benchmark(const Benchmark& benchmark, int argc, char** argv) {
    return report_errors([&] {
        Options options;
        if (!parse(benchmark, argc, argv, options)) return 0;
        cpu::set_thread_count(options.threads);
        if (options.csv) std::puts("N,C,type,cache,threads,variant,set,us,spread_pct,gb_per_s,pct_of_0,gain,idea");
        int wrong = 0;
        for (const Shape& shape : options.shapes) {
            const int64_t bytes = benchmark.tensors * shape.N * shape.C * static_cast<int64_t>(size_of(shape.dtype));
            const int64_t copies = options.cold ? ceil_div(int64_t{options.cold_mb} << 20, bytes) : 1;
            std::vector<Candidate> candidates = benchmark.candidates(shape, copies);
            wrong += keep_right_candidates(candidates, options.variant);
            for (const bool cold : {false, true}) {
                if (!(cold ? options.cold : options.warm)) continue;
                print(time_in_turn(candidates, cold, options.repeats), shape, static_cast<double>(bytes), cold,
                      options.csv);
            }
        }
        return wrong == 0 ? 0 : 1;
    });
}

}  // namespace llmc::lab
