// The norms' forward pass in SIMD, compiled once for each instruction set. A row takes two passes: one from memory for
// its statistics, and one from the cache to write it. A norm is bound by memory, and a core keeps that busiest when it
// reads and writes at once, so there are three ways to schedule the passes:
//
//   overlapped_rows      software pipelining: the loop that writes row n also sums row n + 1
//   grouped_rows         the same for wide fp32 rows, with four rows blocked so that the weights stay in L1
//   rows_in_two_passes   one pass after the other, for a residual, RoPE and the rarer forms
//
// All use software prefetch. Large outputs get non-temporal stores, except under RoPE.
#include "llmc/cpu/simd/norm_row.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

// A row whose statistics are known.
template <class T>
struct Row {
    const T* x;
    float mean, rstd;
};

// The sums of x and of x^2. Rms has no use for the first.
template <NormKind kKind, class Load>
LLMC_INLINE auto moment_adder(Load load_x) {
    return [=](Pair<Vec>& sums, int64_t i, int n) {
        const Vec x = load_x(i, n);
        if constexpr (kKind == NormKind::Layer) sums.first += x;
        sums.second = fma(x, x, sums.second);
    };
}

template <NormKind kKind, class Load>
LLMC_INLINE Pair<float> moments(int64_t C, Load load_x) {
    return sum_row(C, moment_adder<kKind>(load_x));
}

// The mean and the variance from squares centred on `guess`. What is left of the mean corrects both, so a constant row
// gets its exact value and no variance.
template <class T>
__attribute__((noinline)) Pair<float> centred_moments(const T* x, int64_t C, float guess) {
    const Pair<float> sums =
        moments<NormKind::Layer>(C, [=](int64_t i, int n) { return keep_first(load(x + i, n) - guess, n); });
    const float left = sums.first / static_cast<float>(C);
    return {guess + left, max(0.0f, sums.second / static_cast<float>(C) - left * left)};
}

// From a row's moments. Saves the statistics if they are wanted.
template <class T, NormKind kKind>
LLMC_INLINE Row<T> with_statistics(const NormForward& a, const T* x, int64_t row, Pair<float> sums) {
    float mean = 0, variance = sums.second / static_cast<float>(a.C);
    if constexpr (kKind == NormKind::Layer) {
        mean = sums.first / static_cast<float>(a.C);
        // E[x^2] - mean^2 loses under half a bit while the mean is this small. Other rows take a second pass.
        if (4 * mean * mean <= variance && variance < __builtin_inff()) {
            variance -= mean * mean;
        } else {
            const Pair<float> centred = centred_moments(x, a.C, mean);
            mean = centred.first;
            variance = centred.second;
        }
        if (a.mean != nullptr) a.mean[row] = mean;
    }
    const float rstd = 1 / __builtin_sqrtf(variance + a.eps);
    if (a.rstd != nullptr) a.rstd[row] = rstd;
    return {x, mean, rstd};
}

// Adds the residual, leaving x in `sum` or else in `out`, and finds or fetches the statistics.
template <class T, NormKind kKind>
__attribute__((noinline)) Row<T> measure(const NormForward& a, const T* inp, int64_t row) {
    const int64_t C = a.C;
    const T* x = inp;
    Pair<float> sums{};
    if (a.residual != nullptr) {
        const T* residual = static_cast<const T*>(a.residual) + row * C;
        T* sum = static_cast<T*>(a.sum != nullptr ? a.sum : a.out) + row * C;
        sums = moments<kKind>(C, [=](int64_t i, int n) {
            const Vec added = load(inp + i, n) + load(residual + i, n);
            store(sum + i, added, n);
            return rounded<T>(added);
        });
        x = sum;
    } else if (!a.reuse_statistics) {
        sums = moments<kKind>(C, [=](int64_t i, int n) { return load(inp + i, n); });
    }
    if (a.reuse_statistics) return {x, kKind == NormKind::Layer ? a.mean[row] : 0, a.rstd[row]};
    return with_statistics<T, kKind>(a, x, row, sums);
}

// The two usual forms get loops without tests. All three round alike.
enum class Form { LayerWeightBias, RmsWeight, Any };

template <class T, class P, Form kForm>
struct Normalised {
    Row<T> row;
    const P *weight, *bias;
    float scale;

    Normalised(const NormForward& a, const Row<T>& measured)
        : row(measured), weight(static_cast<const P*>(a.weight)), bias(static_cast<const P*>(a.bias)), scale(a.scale) {}

    LLMC_INLINE Vec operator()(int64_t i, int n) const {
        const Vec x = load(row.x + i, n);
        if constexpr (kForm == Form::RmsWeight) return x * row.rstd * load(weight + i, n);
        const Vec normal = (x - row.mean) * row.rstd;
        if constexpr (kForm == Form::LayerWeightBias) return fma(normal, load(weight + i, n), load(bias + i, n));
        // Adding -0 changes nothing, not even the sign of a zero.
        return fma(normal, weight != nullptr ? load(weight + i, n) : splat(1),
                   bias != nullptr ? load(bias + i, n) : splat(-0.0f)) *
               scale;
    }
};

// Meanwhile it prefetches `ahead`, so that memory is read and written at once.
template <class T, class P, Form kForm>
void write(const NormForward& a, const Row<T>& row, int64_t index, const T* ahead, Stores stores) {
    const Normalised<T, P, kForm> normalised(a, row);
    write_row(static_cast<T*>(a.out) + index * a.C, a.C, stores, [=](int64_t i, int n) {
        prefetch_l2(ahead + i);
        return normalised(i, n);
    });
}

template <class T, class P>
void write_rotated(const NormForward& a, const Row<T>& row, int64_t index, const T*, Stores) {
    const Normalised<T, P, Form::Any> normalised(a, row);
    const int64_t token = index / a.rope.rows_per_token, half = a.C / 2;
    const float* angles = a.rope.table + (a.rope.positions != nullptr ? a.rope.positions[token] : token) * a.C;
    T* out = static_cast<T*>(a.out) + index * a.C;
    for_each_vector(half, [=](int64_t i, int n) {
        const Vec low = normalised(i, n), high = normalised(half + i, n);
        const Vec cosine = load(angles + i, n), sine = load(angles + half + i, n);
        store(out + i, fma(low, cosine, -(high * sine)), n);
        store(out + half + i, fma(high, cosine, low * sine), n);
    });
}

Form form_of(const NormForward& a) {
    if (a.weight == nullptr || a.scale != 1 || a.rope.table != nullptr) return Form::Any;
    if (a.kind == NormKind::Layer) return a.bias != nullptr ? Form::LayerWeightBias : Form::Any;
    return a.bias == nullptr ? Form::RmsWeight : Form::Any;
}

template <class T, class P>
auto choose_writer(const NormForward& a) {
    switch (form_of(a)) {
        case Form::LayerWeightBias: return write<T, P, Form::LayerWeightBias>;
        case Form::RmsWeight: return write<T, P, Form::RmsWeight>;
        default: return a.rope.table != nullptr ? write_rotated<T, P> : write<T, P, Form::Any>;
    }
}

template <class T>
LLMC_INLINE const T* input_row(const NormForward& a, int64_t row, int64_t end) {
    return static_cast<const T*>(a.inp) + a.layout.offset(min(row, end - 1));
}

template <Form kForm>
constexpr NormKind kKindOf = kForm == Form::RmsWeight ? NormKind::Rms : NormKind::Layer;

// Writes each row in the pass that sums the next, so that memory is read and written without a pause, as in a copy.
// Streamed rows must be whole cache lines.
template <class T, class P, Form kForm>
void overlapped_rows(const NormForward& a, int64_t begin, int64_t end, Stores stores) {
    constexpr NormKind kKind = kKindOf<kForm>;
    const Prefetcher<T> prefetcher(a.C, stores);
    const bool streamed = stores == Stores::Streamed;
    Row<T> row = measure<T, kKind>(a, input_row<T>(a, begin, end), begin);
    for (int64_t index = begin; index + 1 < end; index++) {
        const Normalised<T, P, kForm> normalised(a, row);
        const T *next = input_row<T>(a, index + 1, end), *ahead = input_row<T>(a, index + 1 + prefetcher.rows, end);
        T* out = static_cast<T*>(a.out) + index * a.C;
        const Pair<float> sums = sum_steps(a.C, [=](int64_t step) {
            prefetcher.prefetch_step(ahead, step);
            return moment_adder<kKind>([=](int64_t i, int n) {
                streamed ? stream(out + i, normalised(i, n)) : store(out + i, normalised(i, n), n);
                return load(next + i, n);
            });
        });
        row = with_statistics<T, kKind>(a, next, index + 1, sums);
    }
    write<T, P, kForm>(a, row, end - 1, row.x, stores);
}

// Two wide rows and the parameters outgrow L1, and refilling it sets the pace. So a group of rows is written a run of
// columns at a time, which fetches the parameters once for all, while the next group is summed.
constexpr int64_t kGroupRows = 4, kRunColumns = 128;
constexpr size_t kGroupedBytes = 10 << 10;  // the narrowest row that gains, on Zen 5
static_assert(kRunColumns % kStep == 0, "a step must lie within one run");
static_assert(kGroupedBytes > kAheadBytes, "the prefetch must stay in the row that is summed");

// For whole groups and whole runs, with streamed stores.
template <class T, class P, Form kForm>
void grouped_rows(const NormForward& a, int64_t begin, int64_t end) {
    constexpr NormKind kKind = kKindOf<kForm>;
    const int64_t C = a.C;
    const Prefetcher<T> prefetcher(C, Stores::Streamed);
    Row<T> written[kGroupRows], summed[kGroupRows] = {};
    for (int k = 0; k < kGroupRows; k++) written[k] = measure<T, kKind>(a, input_row<T>(a, begin + k, end), begin + k);
    const Normalised<T, P, kForm> first_row(a, written[0]);
    for (int64_t first = begin; first < end; first += kGroupRows) {
        T* out = static_cast<T*>(a.out) + first * C;
        for (int k = 0; k < kGroupRows; k++) {
            const int64_t index = first + kGroupRows + k;  // after the last group, its sums are dropped
            const T* next = input_row<T>(a, index, end);
            const Pair<float> sums = sum_steps(C, [&](int64_t step) {
                prefetcher.prefetch_step(next, step);
                // `next` is summed from left to right, while the writes visit (runs, rows of the group, columns).
                const uint64_t done = k * C + step, run = done / kRunColumns, in_group = run % kGroupRows;
                const int64_t shift = run / kGroupRows * kRunColumns + done % kRunColumns - step;
                Normalised<T, P, kForm> normalised = first_row;
                normalised.row = written[in_group];
                T* to = out + in_group * C;
                return moment_adder<kKind>([=](int64_t i, int) {
                    stream(to + i + shift, normalised(i + shift, kLanes));
                    return load(next + i);
                });
            });
            if (index < end) summed[k] = with_statistics<T, kKind>(a, next, index, sums);
        }
        memcpy(written, summed, sizeof written);
    }
}

template <class T, class P, Form kForm>
void usual_rows(const NormForward& a, int64_t begin, int64_t end, Stores stores) {
    if constexpr (kCanStream && sizeof(T) == sizeof(float)) {  // the narrow types are held back by their conversions
        const bool is_wide = a.C * sizeof(T) >= kGroupedBytes && a.C % kRunColumns == 0;
        if (is_wide && stores == Stores::Streamed && end - begin > 4 * kGroupRows) {
            const int64_t rest = begin + (end - begin - 1) / kGroupRows * kGroupRows;
            grouped_rows<T, P, kForm>(a, begin, rest);
            begin = rest;
        }
    }
    overlapped_rows<T, P, kForm>(a, begin, end, stores);
}

// A narrow row is measured a step before it is written, so that its divisions and square root overlap the stores of the
// row before. Wider rows would push each other out of L1: on Zen 5 that costs a quarter at 8 KB.
constexpr size_t kNarrowBytes = 4096;

template <class T, class P>
void rows_in_two_passes(const NormForward& a, int64_t begin, int64_t end, Stores stores) {
    const auto measure_row = a.kind == NormKind::Layer ? measure<T, NormKind::Layer> : measure<T, NormKind::Rms>;
    const auto write_out = choose_writer<T, P>(a);
    const auto input = [&](int64_t row) { return input_row<T>(a, row, end); };
    const int64_t early = a.C * sizeof(T) <= kNarrowBytes ? 1 : 0, lead = early + rows_to_prefetch<T>(a.C);
    Row<T> row = early != 0 ? measure_row(a, input(begin), begin) : Row<T>{};
    for (int64_t n = begin; n < end; n++) {
        const Row<T> measured = n + early < end ? measure_row(a, input(n + early), n + early) : row;
        write_out(a, early != 0 ? row : measured, n, input(n + lead), stores);
        row = measured;
    }
}

template <class T, class P>
void forward_rows(const NormForward& a, int64_t begin, int64_t end, Stores stores) {
    if (a.out == a.inp || (a.residual != nullptr && a.sum == nullptr)) stores = Stores::Cached;  // out is in the cache
    const bool whole_lines = (reinterpret_cast<uintptr_t>(a.out) | a.C * sizeof(T)) % 64 == 0;
    const bool overlaps = a.residual == nullptr && !a.reuse_statistics && (stores == Stores::Cached || whole_lines);
    switch (overlaps ? form_of(a) : Form::Any) {
        case Form::LayerWeightBias: usual_rows<T, P, Form::LayerWeightBias>(a, begin, end, stores); break;
        case Form::RmsWeight: usual_rows<T, P, Form::RmsWeight>(a, begin, end, stores); break;
        case Form::Any: rows_in_two_passes<T, P>(a, begin, end, stores);
    }
    finish(stores);
}

}  // namespace

void norm_forward_rows(const NormForward& args, int64_t begin, int64_t end, Stores stores) {
    with_types(args.dtype, args.param_dtype, [&](auto element, auto parameter) {
        forward_rows<decltype(element), decltype(parameter)>(args, begin, end, stores);
    });
}

}  // namespace llmc::cpu::LLMC_ISA
