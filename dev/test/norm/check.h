// Runs one norm case on a back end and judges it. Each check returns what was wrong, or an empty string.
#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <vector>

#include "dev/test/norm/backend.h"
#include "dev/test/norm/cases.h"
#include "dev/test/norm/reference.h"

namespace llmc::norm_test {

// In [-1, 1), and the same for the same two numbers.
inline float scatter(uint64_t stream, int64_t i) {
    uint64_t z = (static_cast<uint64_t>(i) + (stream << 40)) * 0x9e3779b97f4a7c15u;
    z = (z ^ (z >> 31)) * 0xd6e8feb86659fd93u;
    return static_cast<float>((z ^ (z >> 32)) & 0xffffffu) * 0x1p-23f - 1;
}

inline float input_value(Values values, int64_t n, int64_t c, int64_t C) {
    switch (values) {
        case Values::Offset: return static_cast<float>(40000 + c % 4);
        case Values::Large: return n % 2 == 0 ? 300 : 300 * scatter(1, c);
        case Values::Constant: return 1234;
        case Values::Zero: return 0;
        default: return scatter(1, n * C + c) * (2 + scatter(2, n)) + scatter(3, n);
    }
}

// The tensors of one call. An element's value depends on its row and column, and not on the number of rows.
class Tensors {
  public:
    Tensors(Backend& backend, const Case& test) : backend_(backend), test_(test) {}

    // Null unless `wanted`.
    Tensor* poisoned(const char* name, bool wanted, DType type, int64_t count, Shifted role = Shifted::None) {
        if (!wanted) return nullptr;
        names_.push_back(name);
        return &all_.emplace_back(backend_, type, count, role != Shifted::None && role == test_.shifted ? 1 : 0);
    }
    Tensor* random(const char* name, bool wanted, DType type, int64_t count, Shifted role) {
        Tensor* tensor = poisoned(name, wanted, type, count, role);
        for (int64_t i = 0; wanted && i < count; i++) tensor->set(i, 1.5f * scatter(4 + static_cast<int>(role), i));
        return tensor;
    }
    Tensor* input() {
        const int64_t N = test_.layout.count(), C = test_.C;
        Tensor* inp = poisoned("inp", true, test_.dtype, N == 0 ? 0 : test_.layout.offset(N - 1) + C, Shifted::Inp);
        for (int64_t n = 0; n < N; n++) {
            const int64_t start = test_.layout.offset(n);
            for (int64_t c = 0; c < C; c++) inp->set(start + c, input_value(test_.values, n, c, C));
        }
        return inp;
    }

    void upload() {
        for (Tensor& tensor : all_) tensor.upload();
    }
    std::string download(const std::vector<Tensor*>& outputs) {
        for (size_t i = 0; i < all_.size(); i++) {
            const bool writable = std::count(outputs.begin(), outputs.end(), &all_[i]) > 0;
            if (!all_[i].download(writable)) return format(writable ? "%s was overrun" : "%s was changed", names_[i]);
        }
        return {};
    }

  private:
    Backend& backend_;
    const Case& test_;
    std::deque<Tensor> all_;
    std::vector<const char*> names_;
};

enum class Side { Host, Device };

template <class T = void>
T* address(Tensor* tensor, Side side) {
    return static_cast<T*>(tensor == nullptr ? nullptr : side == Side::Host ? tensor->host() : tensor->device());
}

// The bytes of each output that a call had, the (N,C) one first.
using Outputs = std::vector<std::vector<unsigned char>>;

struct Judged {
    const char* name;
    Tensor* actual;
    const Expected& expected;
};

inline std::string judge(const std::vector<Judged>& results, Outputs* outputs) {
    for (const Judged& result : results) {
        if (result.actual == nullptr) continue;
        std::string wrong = result.expected.mismatch(result.name, result.actual->host(), result.actual->type());
        if (!wrong.empty()) return wrong;
        if (outputs != nullptr) outputs->push_back(result.actual->bytes());
    }
    return {};
}

// Also recomputes `out` from the saved statistics, where the case keeps what that needs, and asks for the same bits.
inline std::string check_forward(Backend& backend, const Case& test, Outputs* outputs = nullptr) {
    const int64_t N = test.layout.count(), C = test.C;
    const DType type = test.dtype, param_type = test.has(kFloatParams) ? DType::FP32 : type;
    Tensors tensors(backend, test);
    Tensor* inp = tensors.input();
    Tensor* residual = tensors.random("residual", test.has(kResidual), type, N * C, Shifted::Residual);
    Tensor* weight = tensors.random("weight", test.has(kWeight), param_type, C, Shifted::Weight);
    Tensor* bias = tensors.random("bias", test.has(kBias), param_type, C, Shifted::Bias);
    Tensor* table = tensors.random("rope table", test.has(kRope), DType::FP32, N * C, Shifted::Rope);
    Tensor* positions = tensors.poisoned("positions", test.has(kPositions), DType::FP32, ceil_div(N, 3));
    for (int64_t token = 0; positions != nullptr && token * 3 < N; token++) {
        address<int>(positions, Side::Host)[token] = static_cast<int>(N - 1 - token);
    }
    Tensor* out = test.has(kOverInput) ? inp : tensors.poisoned("out", true, type, N * C, Shifted::Out);
    Tensor* sum = test.has(kOverResidual)   ? residual
                  : test.has(kSumOverInput) ? inp
                                            : tensors.poisoned("sum", test.has(kSum), type, N * C, Shifted::Sum);
    Tensor* mean = tensors.poisoned("mean", !test.has(kNoStatistics), DType::FP32, N);
    Tensor* rstd = tensors.poisoned("rstd", !test.has(kNoStatistics), DType::FP32, N);
    Tensor* written_mean = test.kind == NormKind::Layer ? mean : nullptr;

    const auto arguments = [&](Side side) {
        NormForward a;
        a.kind = test.kind, a.dtype = type, a.param_dtype = param_type;
        a.C = C, a.layout = test.layout, a.eps = test.eps, a.scale = test.has(kScale) ? -0.75f : 1;
        a.inp = address(inp, side), a.residual = address(residual, side);
        a.weight = address(weight, side), a.bias = address(bias, side);
        a.rope = {address<float>(table, side), address<int>(positions, side), positions != nullptr ? 3 : 1};
        a.out = address(out, side), a.sum = address(sum, side);
        a.mean = address<float>(mean, side), a.rstd = address<float>(rstd, side);
        return a;
    };
    const ForwardReference want = reference_forward(arguments(Side::Host));
    tensors.upload();
    backend.forward(arguments(Side::Device));
    std::string wrong = tensors.download({out, sum, written_mean, rstd});
    if (!wrong.empty()) return wrong;
    wrong = judge(
        {{"out", out, want.out}, {"sum", sum, want.sum}, {"mean", written_mean, want.mean}, {"rstd", rstd, want.rstd}},
        outputs);
    if (!wrong.empty() || rstd == nullptr || (out == inp && sum == nullptr)) return wrong;

    NormForward again = arguments(Side::Device);
    again.reuse_statistics = true;
    if (sum != nullptr) {
        again.inp = again.sum, again.layout = RowLayout::dense(N, C);
        again.residual = nullptr, again.sum = nullptr;
    }
    const std::vector<unsigned char> first = out->bytes();
    out->poison();
    out->upload();
    backend.forward(again);
    wrong = tensors.download({out});
    if (!wrong.empty()) return "recomputing: " + wrong;
    return out->bytes() == first ? "" : "recomputing from the statistics gave other bits";
}

inline std::string check_backward(Backend& backend, const Case& test, Outputs* outputs = nullptr) {
    const int64_t N = test.layout.count(), C = test.C;
    const DType type = test.dtype, param_type = test.has(kFloatParams) ? DType::FP32 : type;
    const DType grad_type = test.has(kFloatGrads) ? DType::FP32 : type;
    Tensors tensors(backend, test);
    Tensor* inp = tensors.input();
    Tensor* dout = tensors.random("dout", true, type, N * C, Shifted::Dout);
    Tensor* dresidual = tensors.random("dresidual", test.has(kResidual), type, N * C, Shifted::Residual);
    Tensor* weight = tensors.random("weight", test.has(kWeight), param_type, C, Shifted::Weight);
    Tensor* mean = tensors.poisoned("mean", test.kind == NormKind::Layer, DType::FP32, N);
    Tensor* rstd = tensors.poisoned("rstd", true, DType::FP32, N);
    Tensor* dinp = test.has(kOverResidual) ? dresidual
                   : test.has(kOverInput)  ? dout
                                           : tensors.poisoned("dinp", true, type, N * C, Shifted::Out);
    const auto column_sums = [&](const char* name, bool wanted, Shifted role) {
        return test.has(kAccumulate) ? tensors.random(name, wanted, grad_type, C, role)
                                     : tensors.poisoned(name, wanted, grad_type, C, role);
    };
    Tensor* dweight = column_sums("dweight", test.has(kWeight) && !test.has(kFrozenWeight), Shifted::Dweight);
    Tensor* dbias = column_sums("dbias", test.has(kBias), Shifted::Bias);
    Tensor* dinp_sum = column_sums("dinp_sum", test.has(kSum), Shifted::Sum);

    NormForward forward;
    forward.kind = test.kind, forward.dtype = type, forward.C = C, forward.eps = test.eps;
    forward.inp = inp->host(), forward.layout = test.layout;
    const ForwardReference statistics = reference_forward(forward);
    for (int64_t n = 0; n < N; n++) {
        if (mean != nullptr) mean->set(n, static_cast<float>(statistics.mean.value[n]));
        rstd->set(n, static_cast<float>(statistics.rstd.value[n]));
    }

    const auto arguments = [&](Side side) {
        NormBackward a;
        a.kind = test.kind, a.dtype = type, a.param_dtype = param_type, a.grad_dtype = grad_type;
        a.C = C, a.layout = test.layout, a.scale = test.has(kScale) ? -0.75f : 1;
        a.dout = address(dout, side), a.inp = address(inp, side), a.weight = address(weight, side);
        a.mean = address<float>(mean, side), a.rstd = address<float>(rstd, side);
        a.dresidual = address(dresidual, side), a.dinp = address(dinp, side);
        a.dweight = address(dweight, side), a.dbias = address(dbias, side), a.dinp_sum = address(dinp_sum, side);
        a.accumulate = test.has(kAccumulate);
        return a;
    };
    const BackwardReference want = reference_backward(arguments(Side::Host));
    NormBackward call = arguments(Side::Device);
    const int64_t floats = ceil_div(static_cast<int64_t>(backend.backward_workspace(call)), sizeof(float));
    Tensor* workspace = tensors.poisoned("workspace", floats > 0, DType::FP32, floats);
    call.workspace = address(workspace, Side::Device);
    tensors.upload();
    backend.backward(call);
    std::string wrong = tensors.download({dinp, dweight, dbias, dinp_sum, workspace});
    if (!wrong.empty()) return wrong;
    return judge({{"dinp", dinp, want.dinp},
                  {"dweight", dweight, want.dweight},
                  {"dbias", dbias, want.dbias},
                  {"dinp_sum", dinp_sum, want.dinp_sum}},
                 outputs);
}

// Runs the dense `test` with each number of rows. The rows that two runs share must have the same bits in out and dinp.
inline std::string check_rows_are_independent(Backend& backend, Case test, const std::vector<int64_t>& row_counts) {
    for (const auto check : {check_forward, check_backward}) {
        std::vector<unsigned char> previous;
        for (const int64_t N : row_counts) {
            test.layout = RowLayout::dense(N, test.C);
            Outputs outputs;
            std::string wrong = check(backend, test, &outputs);
            if (!wrong.empty()) return wrong;
            const size_t shared = std::min(previous.size(), outputs[0].size());
            if (!std::equal(previous.data(), previous.data() + shared, outputs[0].data())) {
                return format("a row's bits change among %lld rows", static_cast<long long>(N));
            }
            previous = outputs[0];
        }
    }
    return {};
}

}  // namespace llmc::norm_test
