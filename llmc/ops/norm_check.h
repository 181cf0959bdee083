// Refuses norm arguments that break the contract of norm.h, naming the field. It reads no tensor.
#pragma once

#include <cinttypes>

#include "llmc/base/error.h"
#include "llmc/norm.h"

namespace llmc {
namespace norm_check {

// The bytes of a dense argument.
struct Span {
    const char* name;
    uintptr_t begin, bytes;

    Span(const char* field, const void* data, DType type, int64_t count, bool required = false)
        : name(field), begin(reinterpret_cast<uintptr_t>(data)), bytes(data != nullptr ? count * size_of(type) : 0) {
        if (required && data == nullptr && count > 0) fail("norm: %s is null", name);
        if ((begin & (size_of(type) - 1)) != 0) fail("norm: %s is not aligned to %zu bytes", name, size_of(type));
    }

    void apart_from(const Span& other) const {
        if (bytes > 0 && other.bytes > 0 && begin < other.begin + other.bytes && other.begin < begin + bytes) {
            fail("norm: %s overlaps %s", name, other.name);
        }
    }
    void apart_from_or_same_as(const Span& other) const {
        if (begin != other.begin || bytes != other.bytes) apart_from(other);
    }
};

inline void shape(const RowLayout& layout, int64_t C) {
    if (C < 1) fail("norm: the width is %" PRId64 ", and must be at least 1", C);
    if (layout.rows < 0 || layout.channels < 0 || layout.samples < 0) {
        fail("norm: the shape (%" PRId64 ", %" PRId64 ", %" PRId64 ") is negative", layout.samples, layout.channels,
             layout.rows);
    }
    const auto real = [](int64_t x) { return static_cast<double>(x); };
    const double elements = real(layout.rows) * real(layout.channels) * real(layout.samples) * real(C);
    if (elements > 0x1p56) fail("norm: %g elements are more than memory holds", elements);
}

inline void type_or_fp32(const char* name, DType type, DType dtype) {
    if (type != dtype && type != DType::FP32) {
        fail("norm: %s is %s, and must be FP32 or the input's %s", name, name_of(type), name_of(dtype));
    }
}

// All of a dense input, or the first row of a strided one: an output may lie in its gaps.
inline Span input(const void* inp, DType dtype, const RowLayout& layout, int64_t C) {
    const bool dense = (layout.rows <= 1 || layout.row_stride == C) &&
                       (layout.channels <= 1 || layout.channel_stride == layout.rows * C) &&
                       (layout.samples <= 1 || layout.sample_stride == layout.channels * layout.rows * C);
    return {dense ? "inp" : "a strided inp", inp, dtype, dense || layout.count() == 0 ? layout.count() * C : C, true};
}

}  // namespace norm_check

inline void check(const NormForward& a) {
    using norm_check::Span;
    norm_check::shape(a.layout, a.C);
    norm_check::type_or_fp32("param_dtype", a.param_dtype, a.dtype);
    const int64_t N = a.layout.count(), C = a.C;
    const Span inp = norm_check::input(a.inp, a.dtype, a.layout, C);
    const Span residual("residual", a.residual, a.dtype, N * C, a.sum != nullptr);
    const Span weight("weight", a.weight, a.param_dtype, C), bias("bias", a.bias, a.param_dtype, C);
    const Span out("out", a.out, a.dtype, N * C, true), sum("sum", a.sum, a.dtype, N * C);
    const Span mean("mean", a.mean, DType::FP32, a.kind == NormKind::Layer ? N : 0, a.reuse_statistics);
    const Span rstd("rstd", a.rstd, DType::FP32, N, a.reuse_statistics);
    out.apart_from_or_same_as(inp);
    out.apart_from(residual);
    out.apart_from(sum);
    out.apart_from(weight);
    out.apart_from(bias);
    sum.apart_from_or_same_as(inp);
    sum.apart_from_or_same_as(residual);
    mean.apart_from(rstd);
    if (a.rope.table == nullptr) return;
    Span("the RoPE table", a.rope.table, DType::FP32, C).apart_from(out);
    if (C % 2 != 0) fail("norm: RoPE needs an even width, not %" PRId64, C);
    if (a.rope.rows_per_token < 1) fail("norm: rows_per_token is %" PRId64 ", below 1", a.rope.rows_per_token);
}

// The workspace is the back end's to check.
inline void check(const NormBackward& a) {
    using norm_check::Span;
    norm_check::shape(a.layout, a.C);
    norm_check::type_or_fp32("param_dtype", a.param_dtype, a.dtype);
    norm_check::type_or_fp32("grad_dtype", a.grad_dtype, a.dtype);
    const int64_t N = a.layout.count(), C = a.C;
    const Span dinp("dinp", a.dinp, a.dtype, N * C, true);
    dinp.apart_from(norm_check::input(a.inp, a.dtype, a.layout, C));
    dinp.apart_from_or_same_as({"dout", a.dout, a.dtype, N * C, true});
    dinp.apart_from_or_same_as({"dresidual", a.dresidual, a.dtype, N * C});
    dinp.apart_from({"weight", a.weight, a.param_dtype, C});
    dinp.apart_from({"mean", a.mean, DType::FP32, a.kind == NormKind::Layer ? N : 0, true});
    dinp.apart_from({"rstd", a.rstd, DType::FP32, N, true});
    const Span dweight("dweight", a.dweight, a.grad_dtype, C), dbias("dbias", a.dbias, a.grad_dtype, C);
    const Span dinp_sum("dinp_sum", a.dinp_sum, a.grad_dtype, C);
    dweight.apart_from(dbias);
    dweight.apart_from(dinp_sum);
    dbias.apart_from(dinp_sum);
}

}  // namespace llmc
