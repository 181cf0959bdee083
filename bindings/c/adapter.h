// What both norm libraries do between C and a back end: read the arguments, check them, and run the op.
#pragma once

#include <algorithm>

#include "bindings/c/calls.h"
#include "bindings/c/llmx_norm.h"
#include "llmc/ops/norm_check.h"

namespace llmc::abi {

// The sizes of version 1, the least that a caller may send.
inline constexpr size_t kFirstForwardSize = offsetof(llmx_norm_forward_args, rope_rows_per_token) + sizeof(int64_t);
inline constexpr size_t kFirstBackwardSize = offsetof(llmx_norm_backward_args, workspace_bytes) + sizeof(size_t);

inline NormKind read_kind(int32_t kind) {
    if (kind != LLMX_LAYER_NORM && kind != LLMX_RMS_NORM) fail("norm: kind is %d, which names no norm", kind);
    return kind == LLMX_LAYER_NORM ? NormKind::Layer : NormKind::Rms;
}

inline DType read_type(const char* field, int32_t type) {
    if (type < LLMX_FP32 || type > LLMX_FP16) fail("norm: %s is %d, which names no type", field, type);
    return type == LLMX_FP32 ? DType::FP32 : type == LLMX_BF16 ? DType::BF16 : DType::FP16;
}

// The fields that forward and backward share.
template <class To, class From>
To read_common(const From& from) {
    To to;
    to.kind = read_kind(from.kind);
    to.dtype = read_type("dtype", from.dtype);
    to.param_dtype = read_type("param_dtype", from.param_dtype);
    to.C = from.width;
    to.scale = from.scale;
    to.inp = from.inp;
    const llmx_layout& l = from.layout;
    to.layout = {l.rows, l.channels, l.samples, l.row_stride, l.channel_stride, l.sample_stride};
    to.weight = from.weight;
    to.mean = from.mean;
    to.rstd = from.rstd;
    norm_check::shape(to.layout, to.C);
    return to;
}

inline NormForward read(const llmx_norm_forward_args* given) {
    const auto from = read_versioned("norm", given, kFirstForwardSize);
    auto to = read_common<NormForward>(from);
    to.eps = from.eps;
    to.residual = from.residual;
    to.bias = from.bias;
    to.rope = {from.rope_table, from.rope_positions, from.rope_rows_per_token};
    to.out = from.out;
    to.sum = from.sum;
    to.reuse_statistics = from.reuse_statistics != 0;
    return to;
}

inline NormBackward read(const llmx_norm_backward_args* given) {
    const auto from = read_versioned("norm", given, kFirstBackwardSize);
    auto to = read_common<NormBackward>(from);
    to.grad_dtype = read_type("grad_dtype", from.grad_dtype);
    to.dout = from.dout;
    to.dresidual = from.dresidual;
    to.dinp = from.dinp;
    to.dweight = from.dweight;
    to.dbias = from.dbias;
    to.dinp_sum = from.dinp_sum;
    to.accumulate = from.accumulate != 0;
    to.workspace = from.workspace;
    return to;
}

using WorkspaceSize = size_t (*)(const NormBackward&);

template <class Run>
llmx_status forward(const llmx_norm_forward_args* given, const Run& run) {
    NormForward args;
    const llmx_status status = attempt(LLMX_INVALID_ARGUMENT, [&] { check(args = read(given)); });
    return status != LLMX_OK ? status : attempt(LLMX_BACKEND_ERROR, [&] { run(args); });
}

inline llmx_status workspace(const llmx_norm_backward_args* given, size_t* bytes, WorkspaceSize size) {
    NormBackward args;
    const llmx_status status = attempt(LLMX_INVALID_ARGUMENT, [&] {
        args = read(given);
        if (bytes == nullptr) fail("norm: bytes is null");
    });
    return status != LLMX_OK ? status : attempt(LLMX_BACKEND_ERROR, [&] { *bytes = size(args); });
}

template <class Run>
llmx_status backward(const llmx_norm_backward_args* given, WorkspaceSize size, const Run& run) {
    NormBackward args;
    size_t needed = 0;
    llmx_status status = attempt(LLMX_INVALID_ARGUMENT, [&] { check(args = read(given)); });
    if (status == LLMX_OK) status = attempt(LLMX_BACKEND_ERROR, [&] { needed = size(args); });
    if (status != LLMX_OK) return status;
    status = attempt(LLMX_INVALID_ARGUMENT, [&] {
        const size_t offered = args.workspace != nullptr ? given->workspace_bytes : 0;
        if (offered < needed) fail("norm: the workspace has %zu bytes, and %zu are needed", offered, needed);
        if (reinterpret_cast<uintptr_t>(args.workspace) % 16 != 0) fail("norm: the workspace is not aligned to 16");
    });
    return status != LLMX_OK ? status : attempt(LLMX_BACKEND_ERROR, [&] { run(args); });
}

}  // namespace llmc::abi
