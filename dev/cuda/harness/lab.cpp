// The command line and the tables of the harness.
#include "dev/cuda/harness/lab.h"

#include <algorithm>
#include <cstdio>
#include <sstream>

#include "dev/cuda/harness/timing.h"
#include "llmc/base/error.h"
#include "llmc/io/command_line.h"
#include "llmc/io/file.h"

namespace llmc::lab {
namespace {

struct Options {
    std::vector<Variant> variants;
    std::vector<Shape> shapes;
    DType type = DType::BF16;
    int repeats = 11;
    int64_t check_rows = 0;
    bool check_only = false;
    std::string csv;
};

std::string text_of(const Shape& shape) {
    std::string text;
    for (const int64_t extent : shape) text += (text.empty() ? "" : "x") + std::to_string(extent);
    return text;
}

Shape parse_shape(const Entry& entry, const std::string& flag, const std::string& text) {
    Shape shape;
    std::istringstream parts(text);
    for (std::string part; std::getline(parts, part, 'x');) shape.push_back(parse_integer(flag, part, 1, INT32_MAX));
    if (shape.size() != entry.shapes[0].size()) {
        fail("%s %s: give %s, such as %s", flag.c_str(), text.c_str(), entry.axes.c_str(),
             text_of(entry.shapes[0]).c_str());
    }
    return shape;
}

std::vector<Variant> choose_variants(const Entry& entry, const std::vector<std::string>& numbers) {
    if (numbers.empty()) return entry.variants;
    std::vector<Variant> chosen;
    for (const std::string& number : numbers) {
        const auto found = std::find_if(entry.variants.begin(), entry.variants.end(), [&](const Variant& variant) {
            return std::to_string(variant.number) == number;
        });
        if (found == entry.variants.end())
            fail("%s has no variant %s; --help lists them", entry.name.c_str(), number.c_str());
        chosen.push_back(*found);
    }
    return chosen;
}

// False if help was asked for.
bool parse_options(const Entry& entry, const std::vector<std::string>& arguments, Options& options) {
    std::string usage =
        "usage: " + entry.name + " [VARIANT...] [flags]\n\nChecks and times the variants named, or all of them:";
    for (const Variant& variant : entry.variants)
        usage += format("\n  %2d  %s", variant.number, variant.change.c_str());
    std::string shapes;
    for (const Shape& shape : entry.shapes) shapes += (shapes.empty() ? "" : " ") + text_of(shape);

    std::vector<std::string> numbers;
    CommandLine flags(usage);
    flags.positionals(numbers);
    flags.custom("--shape", entry.axes, "a shape to run; may be repeated", shapes,
                 [&](const auto& flag, const auto& text) { options.shapes.push_back(parse_shape(entry, flag, text)); });
    flags.choice("--precision", "floatX", options.type,
                 {{"bf16", DType::BF16}, {"fp16", DType::FP16}, {"fp32", DType::FP32}});
    flags.integer("--repeats", "timed rounds", options.repeats, 1);
    flags.integer("--check-rows", "check with the first axis cut to this; 0 checks the timed shape", options.check_rows,
                  0);
    flags.toggle("--check-only", "time nothing, as under compute-sanitizer", options.check_only);
    flags.text("--csv", "FILE", "also write every timing here", options.csv);
    if (!flags.parse(arguments)) return false;
    options.variants = choose_variants(entry, numbers);
    if (options.shapes.empty()) options.shapes = entry.shapes;
    return true;
}

struct Row {
    std::string label, change;
    int block_size;
    Timing cold, warm;
};

// The two copies first, then the trials. An entry that counts flops has no copies, and no warm times.
std::vector<Row> time_trials(const Entry& entry, const Options& options, const Shape& shape,
                             const std::vector<Trial>& trials) {
    const double bytes = entry.bytes(shape, options.type);
    const int sets = cold_sets(bytes);
    Arrays arrays(sets);
    const std::unique_ptr<Problem> problem = entry.make(shape, options.type, arrays);
    std::vector<Call> calls = entry.flops ? std::vector<Call>{} : copies(arrays, bytes);
    std::vector<Row> rows = {{"memcpy", "cudaMemcpyAsync of equal bytes", 0, {}, {}},
                             {"copy", "a packed copy kernel in a dependent launch", 0, {}, {}}};
    rows.resize(calls.size());
    for (const Trial& trial : trials) {
        calls.push_back(
            [&](int set, cudaStream_t stream) { problem->run(trial.variant->number, trial.block_size, set, stream); });
        rows.push_back({std::to_string(trial.variant->number), trial.variant->change, trial.block_size, {}, {}});
    }
    const std::vector<Timing> cold = benchmark(calls, sets, bytes, options.repeats);
    const std::vector<Timing> warm = entry.flops ? cold : benchmark(calls, 1, bytes, options.repeats);
    for (size_t i = 0; i < rows.size(); i++) rows[i].cold = cold[i], rows[i].warm = warm[i];
    return rows;
}

// Of each variant, the block size that is fastest with a cold cache.
std::vector<Row> best_of_each(const std::vector<Row>& rows) {
    std::vector<Row> best;
    for (const Row& row : rows) {
        if (best.empty() || best.back().label != row.label) best.push_back(row);
        if (row.cold.microseconds < best.back().cold.microseconds) best.back() = row;
    }
    return best;
}

double faster_copy(const std::vector<Row>& rows, Timing Row::*cache) {
    return std::min((rows[0].*cache).microseconds, (rows[1].*cache).microseconds);
}

void print_table(const std::vector<Row>& rows, double bytes) {
    std::printf("%13s  %-33s  %s\n", "", "cold cache", "warm cache");
    std::printf("%7s %5s", "variant", "block");
    for (int cache = 0; cache < 2; cache++) std::printf("  %9s %7s %7s %7s", "us", "spread", "GB/s", "of copy");
    std::puts("");
    for (const Row& row : rows) {
        std::printf("%7s %5s", row.label.c_str(), row.block_size > 0 ? std::to_string(row.block_size).c_str() : "");
        for (const auto cache : {&Row::cold, &Row::warm}) {
            const Timing& time = row.*cache;
            std::printf("  %9.2f %6.1f%% %7.0f %6.1f%%", time.microseconds, 100 * time.spread,
                        bytes / time.microseconds / 1e3, 100 * faster_copy(rows, cache) / time.microseconds);
        }
        std::printf("  %s\n", row.change.c_str());
    }
}

// Prints the table, and returns its lines of CSV.
std::string report_flops(const std::string& prefix, const std::vector<Row>& rows, double flops) {
    std::string lines;
    std::printf("%7s %5s  %9s %7s %7s\n", "variant", "block", "us", "spread", "TFLOP/s");
    for (const Row& row : rows) {
        const Timing& time = row.cold;
        std::printf("%7s %5s  %9.1f %6.1f%% %7.0f  %s\n", row.label.c_str(),
                    row.block_size > 0 ? std::to_string(row.block_size).c_str() : "", time.microseconds,
                    100 * time.spread, flops / time.microseconds / 1e6, row.change.c_str());
        lines += format("%s,%s,%d,cold,%.3f,%.4f,,\n", prefix.c_str(), row.label.c_str(), row.block_size,
                        time.microseconds, time.spread);
    }
    return lines;
}

std::string csv_lines(const std::string& prefix, const std::vector<Row>& rows, double bytes) {
    std::string lines;
    for (const Row& row : rows) {
        for (const auto cache : {&Row::cold, &Row::warm}) {
            const Timing& time = row.*cache;
            lines += format("%s,%s,%d,%s,%.3f,%.4f,%.1f,%.4f\n", prefix.c_str(), row.label.c_str(), row.block_size,
                            cache == &Row::cold ? "cold" : "warm", time.microseconds, time.spread,
                            bytes / time.microseconds / 1e3, faster_copy(rows, cache) / time.microseconds);
        }
    }
    return lines;
}

// Says what was wrong or left out, and returns the trials that were right.
std::vector<Trial> right_trials(const Entry& entry, const Options& options, Shape shape, int& faults) {
    if (options.check_rows > 0) shape[0] = std::min(shape[0], options.check_rows);
    const std::vector<Trial> trials = check_variants(entry, options.variants, shape, options.type);
    for (const Variant& variant : options.variants) {
        if (std::none_of(trials.begin(), trials.end(), [&](const Trial& trial) { return trial.variant == &variant; })) {
            std::printf("variant %d does not take this shape\n", variant.number);
        }
    }
    std::vector<Trial> right;
    for (const Trial& trial : trials) {
        if (trial.fault.empty()) {
            right.push_back(trial);
            continue;
        }
        std::printf("variant %d, block %d is WRONG: %s\n", trial.variant->number, trial.block_size,
                    trial.fault.c_str());
        faults++;
    }
    std::printf("%zu of %zu launches match the reference at %s\n", right.size(), trials.size(), text_of(shape).c_str());
    return right;
}

int run_entry(const Entry& entry, const Options& options) {
    std::string csv = "op,shape,precision,variant,block,cache,microseconds,spread,gb_per_s,share_of_copy\n";
    int faults = 0;
    for (const Shape& shape : options.shapes) {
        const std::string size = text_of(shape);
        std::printf("\n%s %s %s on %s\n", entry.name.c_str(), size.c_str(), name_of(options.type), gpu_name().c_str());
        const std::vector<Trial> trials = right_trials(entry, options, shape, faults);
        if (options.check_only || trials.empty()) continue;
        const std::vector<Row> rows = time_trials(entry, options, shape, trials);
        const double bytes = entry.bytes(shape, options.type);
        const std::string prefix = entry.name + "," + size + "," + name_of(options.type);
        if (entry.flops) {
            csv += report_flops(prefix, rows, entry.flops(shape));
        } else {
            print_table(options.variants.size() > 1 ? best_of_each(rows) : rows, bytes);
            csv += csv_lines(prefix, rows, bytes);
        }
        std::fflush(stdout);
    }
    if (!options.csv.empty()) write_file(options.csv, csv);
    if (faults > 0) fail("%d launches were wrong, and were not timed", faults);
    return 0;
}

}  // namespace

int run_lab(const Entry& entry, int argc, char** argv) {
    return report_errors([&] {
        Options options;
        return parse_options(entry, {argv + 1, argv + argc}, options) ? run_entry(entry, options) : 0;
    });
}

int run_named_entry(const std::vector<Entry>& entries, int argc, char** argv) {
    std::string names;
    for (const Entry& entry : entries) {
        if (argc > 1 && entry.name == argv[1]) return run_lab(entry, argc - 1, argv + 1);
        names += (names.empty() ? "" : "|") + entry.name;
    }
    const bool asked = argc > 1 && std::string(argv[1]) == "--help";
    std::fprintf(asked ? stdout : stderr, "usage: %s %s [VARIANT...] [flags]\n", argv[0], names.c_str());
    return asked ? 0 : 1;
}

}  // namespace llmc::lab
