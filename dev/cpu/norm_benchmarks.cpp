// Binds each variant to the test suite's checker and to tensors that it can be timed on.
#include "dev/cpu/norm_benchmarks.h"

#include "dev/cpu/variants.h"
#include "dev/test/norm/check.h"

namespace llmc::lab {
namespace {

using namespace norm_test;

struct Checked : Backend {
    Step step;

    explicit Checked(Step checked) : step(checked) {}
    void forward(const NormForward& args) override { lab::forward(step, args); }
    void backward(const NormBackward& args) override { lab::backward(step, args); }
    size_t backward_workspace(const NormBackward& args) override { return lab::backward_workspace(args); }
};

// An awkward shape, and then the one that is timed.
template <class Check>
std::string check_variant(Check check, Step step, NormKind kind, const Shape& shape, unsigned features) {
    Checked backend(step);
    features |= kind == NormKind::Layer ? kAffine : kWeight;
    const std::string wrong = check(backend, dense_case(kind, shape.dtype, 7, 203, features), nullptr);
    return wrong.empty() ? check(backend, dense_case(kind, shape.dtype, shape.N, shape.C, features), nullptr) : wrong;
}

template <class Args>
Args common_arguments(NormKind kind, const Shape& shape) {
    Args args;
    args.kind = kind;
    args.dtype = args.param_dtype = shape.dtype;
    args.C = shape.C;
    args.layout = RowLayout::dense(shape.N, shape.C);
    return args;
}

Operand floats(int64_t count) { return {{1, count, DType::FP32}, 1}; }

std::vector<Candidate> forward_candidates(NormKind kind, bool fused, const Shape& shape, int64_t copies) {
    const Shape row{1, shape.C, shape.dtype}, optional = fused ? shape : row;
    const Operand inp(shape, copies), out(shape, copies), residual(optional, copies), sum(optional, copies);
    const Operand weight(row, 1), bias(row, 1), mean = floats(shape.N), rstd = floats(shape.N);
    std::vector<Candidate> candidates = copies_of_equal_bytes(shape, copies, fused ? 4 : 2);
    for (const Variant& variant : kVariants) {
        const auto check = [=] {
            return check_variant(check_forward, variant.step, kind, shape, fused ? kResidual | kSum : 0);
        };
        const auto run = [=, args = common_arguments<NormForward>(kind, shape)](int64_t call) mutable {
            args.inp = inp.at(call), args.out = out.at(call), args.weight = weight.at(0);
            args.mean = static_cast<float*>(mean.at(0)), args.rstd = static_cast<float*>(rstd.at(0));
            if (kind == NormKind::Layer) args.bias = bias.at(0);
            if (fused) args.residual = residual.at(call), args.sum = sum.at(call);
            forward(variant.step, args);
        };
        candidates.push_back({variant.number, variant.isa, variant.idea, check, run});
    }
    return candidates;
}

std::vector<Candidate> backward_candidates(NormKind kind, const Shape& shape, int64_t copies) {
    const Operand inp(shape, copies), dout(shape, copies), dinp(shape, copies), weight({1, shape.C, shape.dtype}, 1);
    const Operand mean = floats(shape.N), rstd = floats(shape.N), dweight = floats(shape.C), dbias = floats(shape.C);
    auto sized = common_arguments<NormBackward>(kind, shape);
    sized.dweight = sized.dbias = dweight.at(0);
    const Operand workspace = floats(static_cast<int64_t>(backward_workspace(sized) / sizeof(float)));
    std::vector<Candidate> candidates = copies_of_equal_bytes(shape, copies, 3);
    for (const Variant& variant : kVariants) {
        const auto check = [=] { return check_variant(check_backward, variant.step, kind, shape, kFloatGrads); };
        const auto run = [=, args = sized](int64_t call) mutable {
            args.inp = inp.at(call), args.dout = dout.at(call), args.dinp = dinp.at(call), args.weight = weight.at(0);
            args.mean = static_cast<float*>(mean.at(0)), args.rstd = static_cast<float*>(rstd.at(0));
            args.dweight = dweight.at(0), args.dbias = kind == NormKind::Layer ? dbias.at(0) : nullptr;
            args.workspace = workspace.at(0);
            backward(variant.step, args);
        };
        candidates.push_back({variant.number, variant.isa, variant.idea, check, run});
    }
    return candidates;
}

}  // namespace

Benchmark forward_benchmark(const char* title, NormKind kind, bool with_residual) {
    return {title, with_residual ? 4 : 2,
            [=](const Shape& shape, int64_t copies) { return forward_candidates(kind, with_residual, shape, copies); }};
}

Benchmark backward_benchmark(const char* title, NormKind kind) {
    return {title, 3, [=](const Shape& shape, int64_t copies) { return backward_candidates(kind, shape, copies); }};
}

}  // namespace llmc::lab
