// The GEMM ops that only inference uses, for floatX: quantising a matrix, and multiplying by one with few rows.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/matmul/linear.h"
#include "llmc/cuda/matmul/skinny_epilogues.cuh"
#include "llmc/cuda/matmul/sm90_skinny.cuh"
#include "llmc/ops/kernel_choice.h"

namespace llmc {
namespace {

using namespace cuda;

// Calls body with a floatX, unless that is fp32, for which none of these kernels is compiled.
template <class Body, class E = floatX>
void in_16_bits([[maybe_unused]] Body body) {
    if constexpr (sizeof(E) == 2) body(E{});
}

// Whether the skinny GEMM is the one to use. A quantised matrix would have to be unpacked for any other, which takes as
// long as a few more passes over it, and for a large head a gigabyte.
bool is_skinny(const floatX* inp, const Linear& linear, int64_t N) {
    const DeviceLimits& limits = device_limits();
    if (!has_16bit_mma() || !(linear.packed || linear.read_only) || linear.fp8.weight) return false;
    if ((linear.C | linear.OC) % 8 != 0 || !aligned16(inp, linear.bias, rows_of(linear).packets)) return false;
    const int at_once = skinny::max_rows(rows_of(linear).format, limits);
    if (!linear.packed) return N <= at_once;
    return N <= std::max(3 * at_once, +skinny::kMaxRows) || int64_t{linear.OC} * linear.C > 1 << 27;
}

// parts (splits,N,OC), for rows that one launch takes. sm90_skinny::launch_gemm says when it takes `act`.
void launch_gemm(float* parts, int splits, const floatX* inp, const Linear& linear, int N, floatX* act = nullptr,
                 Activation activation = {}) {
    const dim3 grid(splits, static_cast<unsigned>(ceil_div(linear.OC, skinny::kTileOutputs)));
    const WeightRows next = rows_of(linear.next ? *linear.next : linear);
    const skinny::Job job = skinny::make_job(parts, inp, rows_of(linear),
                                             linear.next && aligned16(next.packets) ? &next : nullptr, N, grid);
    if (sm90_skinny::supports(job.weights)) return sm90_skinny::launch_gemm(job, grid, act, activation, stream());
    in_16_bits([&](auto tag) { skinny::launch_gemm<decltype(tag)>(job, grid, stream()); });
}

// Multiplies as many rows at a time as it can, and calls finish(their SplitSums, the first of them).
template <class Finish>
bool multiply(const floatX* inp, const Linear& linear, int64_t N, Finish finish) {
    if (!is_skinny(inp, linear, N)) return false;
    note_kernel("GEMM", "skinny");
    const WeightRows weights = rows_of(linear);
    const int splits = skinny::choose_splits(weights, device_limits()),
              at_once = skinny::max_rows(weights.format, device_limits());
    auto* parts = static_cast<float*>(scratch(sizeof(float) * splits * std::min<int64_t>(N, at_once) * linear.OC));
    in_16_bits([&](auto tag) {
        for (int64_t first = 0; first < N; first += at_once) {
            const auto rows = static_cast<int>(std::min<int64_t>(at_once, N - first));
            launch_gemm(parts, splits, inp + first * linear.C, linear, rows);
            finish(skinny::SplitSums<decltype(tag)>{parts, linear.bias, splits, rows, linear.OC}, first);
        }
    });
    return true;
}

// A thread for every four of `columns` in each row.
[[maybe_unused]] Launch over_columns(int columns, int rows) {
    constexpr int kThreads = skinny::kColumnThreads;
    return {dim3(static_cast<unsigned>(ceil_div(columns, 4 * kThreads)), rows), kThreads, 0, stream(), true};
}

template <class Out>
bool multiply_into(Out* out, const floatX* inp, const Linear& linear, int64_t N) {
    return aligned16(out) && multiply(inp, linear, N, [&](auto sums, int64_t first) {
               launch(skinny::store_kernel<Out, typename decltype(sums)::Element>, over_columns(sums.OC, sums.N),
                      out + first * sums.OC, sums);
           });
}

}  // namespace

Packing packing() { return {has_16bit_mma(), false, true}; }

std::shared_ptr<const PackedMatrix> pack_matrix(const floatX* weight, int OC, int C, WeightFormat format) {
    switch (format) {
        case WeightFormat::Native: return nullptr;
        case WeightFormat::BF16:
            if (dtype_of<floatX> == DType::BF16) return nullptr;
            fail("this CUDA build holds weights as %s; bf16 weights need --device cpu", name_of(dtype_of<floatX>));
        case WeightFormat::Int8:
        case WeightFormat::Int4: break;
    }
    if (!has_16bit_mma()) {
        fail("quantised weights on a GPU need a build with PRECISION=BF16, or on a T4 with PRECISION=FP16; this is %s",
             name_of(dtype_of<floatX>));
    }
    if (C % 8 != 0) fail("quantised weights on a GPU need widths that are multiples of 8, not %d; use --device cpu", C);
    auto packed = std::make_shared<PackedMatrix>();
    WeightRows& rows = packed->rows = {nullptr, nullptr, format, OC, C};
    rows.packets = (packed->packets = device::make_array<uint4>(int64_t{OC} * rows.row_packets())).get();
    if (format == WeightFormat::Int8) rows.row_scales = (packed->row_scales = device::make_array<float>(OC)).get();
    in_16_bits([&](auto tag) {
        using E = decltype(tag);
        if (format == WeightFormat::Int8) {
            launch(quantise_int8_kernel<E>, {dim3(OC), 64, 0, stream()}, packed->packets.get(),
                   packed->row_scales.get(), weight, C, rows.row_packets());
        } else {
            launch(quantise_int4_kernel<E>, thread_per_item(int64_t{OC} * rows.runs() * kRunPackets, stream()),
                   packed->packets.get(), weight, OC, C, rows.runs());
        }
    });
    device::synchronize();  // kernels may read a packed matrix without waiting for those before them
    return packed;
}

void unpack_matrix(floatX* weight, const PackedMatrix& packed) {
    const WeightRows& rows = packed.rows;
    in_16_bits([&](auto tag) {
        using E = decltype(tag);
        launch(rows.format == WeightFormat::Int8 ? dequantise_kernel<E, WeightFormat::Int8>
                                                 : dequantise_kernel<E, WeightFormat::Int4>,
               thread_per_item(int64_t{rows.OC} * rows.runs() * kRunPackets, stream()), weight, rows);
    });
}

Linear cuda::unpacked(const Linear& linear) {
    if (!linear.packed) return linear;
    auto* weight = static_cast<floatX*>(scratch(sizeof(floatX) * linear.OC * linear.C));
    unpack_matrix(weight, *linear.packed);
    return {weight, linear.bias, linear.OC, linear.C, {}};
}

bool cuda::skinny_forward(floatX* out, const floatX* inp, const Linear& linear, int64_t N) {
    return multiply_into(out, inp, linear, N);
}

bool cuda::skinny_logits(float* out, const floatX* inp, const Linear& linear, int64_t N) {
    const WeightRows weights = rows_of(linear);
    const bool is_whole = !linear.bias && N <= skinny::max_rows(weights.format, device_limits()) && aligned16(out) &&
                          is_skinny(inp, linear, N) && skinny::choose_splits(weights, device_limits()) == 1;
    if (!is_whole) return multiply_into(out, inp, linear, N);
    // A sum that is not split is the result itself.
    launch_gemm(out, 1, inp, linear, static_cast<int>(N));
    return true;
}

bool cuda::skinny_activation_forward(floatX* act, const floatX* inp, const Linear& up, Activation activation,
                                     int64_t N) {
    const bool in_epilogue = is_gated(activation) && !up.bias && up.OC % 16 == 0 &&
                             sm90_skinny::supports(rows_of(up)) &&
                             skinny::choose_splits(rows_of(up), device_limits()) == 1;
    if (in_epilogue && aligned16(act) && is_skinny(inp, up, N))
        return launch_gemm(nullptr, 1, inp, up, static_cast<int>(N), act, activation), true;
    return aligned16(act) && multiply(inp, up, N, [&](auto sums, int64_t first) {
               with_activation(activation, [&](auto traits) {
                   using E = typename decltype(sums)::Element;
                   using F = ActivationFunctor<decltype(traits)::kind, E>;
                   const int H = sums.OC >> F::gated;
                   launch(skinny::activation_kernel<F, E>, over_columns(H, sums.N), act + first * H, sums);
               });
           });
}

bool matmul_rope_forward(floatX* qkv, const floatX* inp, const Linear& linear, const float* table, const int* positions,
                         const Heads& heads, int64_t N) {
    return heads.HS % 8 == 0 && aligned16(qkv, table) && multiply(inp, linear, N, [&](auto sums, int64_t first) {
               launch(skinny::rope_kernel<typename decltype(sums)::Element>, over_columns(sums.OC / 2, sums.N),
                      qkv + first * sums.OC, sums, table, positions + first, heads);
           });
}

bool matmul_residual_norm_forward(floatX* sum, floatX* out, const floatX* inp, const floatX* residual,
                                  const Linear& linear, const NormWeights& norm, int64_t N) {
    const size_t row_bytes = sizeof(floatX) * linear.OC;
    if (!norm.weight || norm.e4m3_out || row_bytes > 32 << 10 || !aligned16(sum, out, residual, norm.weight, norm.bias))
        return false;
    return multiply(inp, linear, N, [&](auto sums, int64_t first) {
        const int64_t at = first * sums.OC;
        const auto threads = static_cast<unsigned>(std::min<int64_t>(512, round_up(sums.OC / 4, kWarpSize)));
        launch(skinny::residual_norm_kernel<typename decltype(sums)::Element>,
               {dim3(sums.N), threads, row_bytes, stream(), true}, sum + at, out + at, sums, residual + at, norm.spec,
               norm.weight, norm.bias);
    });
}

}  // namespace llmc
