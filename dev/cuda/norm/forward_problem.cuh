// The forward entries' arrays, reference and launches.
#pragma once

#include "dev/cuda/harness/lab.h"
#include "dev/cuda/norm/forward_variants.cuh"
#include "dev/cuda/norm/shipped.h"
#include "dev/test/norm/reference.h"

namespace llmc::lab {

template <class floatX, bool kLayer, bool kFused>
class ForwardProblem : public Problem {
  public:
    ForwardProblem(const Shape& shape, Arrays& arrays)
        : N_(static_cast<int>(shape[0])),
          C_(static_cast<int>(shape[1])),
          inp_(arrays.input("inp", kType, count(), {-1, 2})),
          residual_(arrays.input("residual", kType, kFused ? count() : 0)),
          weight_(arrays.parameter("weight", kType, C_)),
          bias_(arrays.parameter("bias", kType, C_)),
          out_(arrays.output("out", kType, count())),
          sum_(arrays.output("sum", kType, kFused ? count() : 0)),
          mean_(arrays.output("mean", DType::FP32, N_)),
          rstd_(arrays.output("rstd", DType::FP32, N_)) {}

    bool supports(int variant, int block_size) const override {
        const bool is_packed = variant == 5 || variant == 8 || variant == 9, holds_row = variant >= 6 && variant <= 9;
        if (C_ % (is_packed ? kPack : variant == 7 ? 2 : 1) != 0) return false;
        if (variant == 9 && count() / kPack > INT32_MAX) return false;
        return !holds_row || team_threads(C_) <= block_size;
    }

    void run(int variant, int block_size, int set, cudaStream_t stream) override {
        const Op op = {out_.at<floatX>(set),
                       sum_.at<floatX>(set),
                       mean_.at<float>(set),
                       rstd_.at<float>(set),
                       inp_.at<floatX>(set),
                       residual_.at<floatX>(set),
                       weight_.at<floatX>(0),
                       bias_.at<floatX>(0),
                       N_,
                       C_,
                       NormForward{}.eps};
        const Launch block_per_row = {static_cast<unsigned>(N_), static_cast<unsigned>(block_size),
                                      block_size * sizeof(float), stream};
        const auto threads = [&](int64_t total) { return thread_per_item(total, stream, block_size); };
        switch (variant) {
            case 1: return launch(thread_per_row_kernel<Op>, threads(N_), op);
            case 2: return launch(shared_tree_kernel<Op>, block_per_row, op);
            case 3: return launch(block_shuffle_kernel<Op>, block_per_row, op);
            case 4: return launch(warp_per_row_kernel<Op, 1>, threads(int64_t{N_} * kWarpSize), op);
            case 5: return launch(warp_per_row_kernel<Op, kPack>, threads(int64_t{N_} * kWarpSize), op);
            case 6: return held_row<1>(op, block_size, stream);
            case 7: return held_row<2>(op, block_size, stream);
            case 8: return held_row<kPack>(op, block_size, stream);
            case 9: return two_kernels(op, block_size, stream);
            default: return shipped(op, stream);
        }
    }

    void compute_reference() override {
        reference_ = norm_test::reference_forward(
            arguments(inp_.on_host(), residual_.on_host(), weight_.on_host(), bias_.on_host()));
    }

    std::string mismatch() override {
        std::string wrong = reference_.out.mismatch("out", out_.on_host(), kType);
        if (wrong.empty() && kFused) wrong = reference_.sum.mismatch("sum", sum_.on_host(), kType);
        if (wrong.empty() && kLayer) wrong = reference_.mean.mismatch("mean", mean_.on_host(), DType::FP32);
        return wrong.empty() ? reference_.rstd.mismatch("rstd", rstd_.on_host(), DType::FP32) : wrong;
    }

  private:
    using Op = Forward<floatX, kLayer, kFused>;
    static constexpr DType kType = dtype_of<floatX>;
    static constexpr int kPack = kPacked<floatX>;

    int64_t count() const { return int64_t{N_} * C_; }

    template <int kWidth, bool kWrites = true, class AnyOp>
    void held_row(const AnyOp& op, int block_size, cudaStream_t stream) const {
        launch(C_ % kWarpColumns == 0 ? held_row_kernel<AnyOp, kWidth, true, kWrites>
                                      : held_row_kernel<AnyOp, kWidth, false, kWrites>,
               team_launch(N_, C_, block_size, stream), op);
    }

    void two_kernels(const Op& op, int block_size, cudaStream_t stream) const {
        const Launch thread_per_pack = thread_per_item(count() / kPack, stream, block_size);
        if constexpr (kFused) {
            launch(add_kernel<floatX>, thread_per_pack, op.sum, op.inp, op.residual, count());
            const Forward<floatX, kLayer, false> rest = {op.out,    nullptr, op.mean, op.rstd, op.sum, nullptr,
                                                         op.weight, op.bias, N_,      C_,      op.eps};
            held_row<kPack>(rest, block_size, stream);
        } else {
            held_row<kPack, false>(op, block_size, stream);
            launch(scale_kernel<Op>, thread_per_pack, op, FastDiv(C_ / kPack), count() / kPack);
        }
    }

    NormForward arguments(const void* inp, const void* residual, const void* weight, const void* bias) const {
        NormForward a;
        a.kind = kLayer ? NormKind::Layer : NormKind::Rms;
        a.dtype = a.param_dtype = kType;
        a.C = C_, a.layout = RowLayout::dense(N_, C_);
        a.inp = inp, a.residual = kFused ? residual : nullptr;
        a.weight = weight, a.bias = kLayer ? bias : nullptr;
        return a;
    }

    void shipped(const Op& op, cudaStream_t stream) const {
        NormForward a = arguments(op.inp, op.residual, op.weight, op.bias);
        a.out = op.out, a.sum = kFused ? op.sum : nullptr, a.mean = op.mean, a.rstd = op.rstd;
        shipped_forward(a, stream);
    }

    int N_, C_;
    Array &inp_, &residual_, &weight_, &bias_, &out_, &sum_, &mean_, &rstd_;
    norm_test::ForwardReference reference_;
};

template <bool kLayer, bool kFused>
struct ForwardEntry {
    template <class floatX>
    using Of = ForwardProblem<floatX, kLayer, kFused>;

    static std::vector<Variant> variants() {
        const std::vector<int> blocks = {64, 128, 256, 512, 1024};
        return {{1, "a thread for each row", {32, 64, 128}},
                {2, "a block for each row: coalesced, with a tree in shared memory", blocks},
                {3, "shuffles instead of the tree", blocks},
                {4, "a warp for each row: no barriers", blocks},
                {5, "4 with 128-bit accesses; each pass still reads the row", blocks},
                {6, "4 with the row in registers: one read, by scalar loads", blocks},
                {7, "6 with two elements in each access", blocks},
                {8, "6 with packed 128-bit accesses", blocks},
                {9, kFused ? "two packed kernels: the add, then 8" : "two packed kernels: statistics, then scaling",
                 blocks},
                {10, "shipped: 8 for any width, in a dependent launch", {0}}};
    }

    static Entry named(const std::string& name) {
        return {
            name,
            "NxC",
            {{8192, 768}, {65536, 768}},
            variants(),
            [](const Shape& shape, DType type) { return (kFused ? 4.0 : 2.0) * shape[0] * shape[1] * size_of(type); },
            make_problem<Of>};
    }
};

}  // namespace llmc::lab
