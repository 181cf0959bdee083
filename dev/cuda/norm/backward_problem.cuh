// The backward entries' arrays, reference and launches.
#pragma once

#include <algorithm>

#include "dev/cuda/harness/lab.h"
#include "dev/cuda/norm/backward_variants.cuh"
#include "dev/cuda/norm/shipped.h"
#include "dev/test/norm/reference.h"

namespace llmc::lab {

template <class floatX, bool kLayer>
class BackwardProblem : public Problem {
  public:
    // The statistics are inputs like any other: the formulas do not need them to be those of the rows.
    BackwardProblem(const Shape& shape, Arrays& arrays)
        : N_(static_cast<int>(shape[0])),
          C_(static_cast<int>(shape[1])),
          inp_(arrays.input("inp", kType, shape[0] * shape[1], {-1, 2})),
          dout_(arrays.input("dout", kType, shape[0] * shape[1])),
          weight_(arrays.parameter("weight", kType, C_)),
          mean_(arrays.input("mean", DType::FP32, N_, {0.4f, 0.6f})),
          rstd_(arrays.input("rstd", DType::FP32, N_, {1.0f, 1.3f})),
          dinp_(arrays.output("dinp", kType, shape[0] * shape[1])),
          dweight_(arrays.output("dweight", DType::FP32, C_)),
          dbias_(arrays.output("dbias", DType::FP32, C_)),
          workspace_(arrays.workspace(std::max(shipped_workspace(bare_arguments()),
                                               sizeof(float) * norm::kColumnSums * C_ * most_partials()))) {}

    bool supports(int variant, int block_size) const override {
        if (C_ % (variant == 8 || variant == 9 ? kPack : variant == 7 ? 2 : 1) != 0) return false;
        if (variant == 5) return shared_sums_bytes(block_size) <= static_cast<size_t>(device_limits().shared_per_block);
        return variant < 6 || variant > 8 || team_threads(C_) <= block_size;
    }

    void run(int variant, int block_size, int set, cudaStream_t stream) override {
        const Op op = {dinp_.at<floatX>(set),
                       workspace_.at<float>(0),
                       dout_.at<floatX>(set),
                       inp_.at<floatX>(set),
                       weight_.at<floatX>(0),
                       mean_.at<float>(set),
                       rstd_.at<float>(set),
                       N_,
                       C_};
        NormBackward a = bare_arguments();
        a.dout = op.dout, a.inp = op.inp, a.weight = op.weight, a.mean = op.mean, a.rstd = op.rstd;
        a.dinp = op.dinp, a.dweight = dweight_.at(set), a.dbias = kLayer ? dbias_.at(set) : nullptr;
        a.workspace = op.partials;
        if (variant == 10) return shipped_backward(a, stream);
        shipped_column_sums(a, run_to_partials(variant, op, block_size, stream), stream);
    }

    void compute_reference() override {
        NormBackward a = bare_arguments();
        a.dout = dout_.on_host(), a.inp = inp_.on_host(), a.weight = weight_.on_host();
        a.mean = static_cast<const float*>(mean_.on_host()), a.rstd = static_cast<const float*>(rstd_.on_host());
        reference_ = norm_test::reference_backward(a);
    }

    std::string mismatch() override {
        std::string wrong = reference_.dinp.mismatch("dinp", dinp_.on_host(), kType);
        if (wrong.empty() && kLayer) wrong = reference_.dbias.mismatch("dbias", dbias_.on_host(), DType::FP32);
        return wrong.empty() ? reference_.dweight.mismatch("dweight", dweight_.on_host(), DType::FP32) : wrong;
    }

  private:
    using Op = Backward<floatX, kLayer>;
    static constexpr DType kType = dtype_of<floatX>;
    static constexpr int kPack = kPacked<floatX>;

    NormBackward bare_arguments() const {
        NormBackward a;
        a.kind = kLayer ? NormKind::Layer : NormKind::Rms;
        a.dtype = a.param_dtype = kType;
        a.C = C_, a.layout = RowLayout::dense(N_, C_);
        return a;
    }

    int most_partials() const { return std::min(N_, 8 * device_limits().sm_count); }
    size_t shared_sums_bytes(int block_size) const { return sizeof(float) * 2 * C_ * (block_size / kWarpSize); }

    // This and the next three return how many rows of partial sums they leave.
    int run_to_partials(int variant, const Op& op, int block_size, cudaStream_t stream) const {
        const auto block = static_cast<unsigned>(block_size);
        Launch warp_per_row = thread_per_item(int64_t{N_} * kWarpSize, stream, block_size);
        switch (variant) {
            case 1: launch(thread_per_row_backward<Op>, thread_per_item(N_, stream, block_size), op); break;
            case 2: launch(block_per_row_backward<Op>, {static_cast<unsigned>(N_), block, 0, stream}, op); break;
            case 3:
            case 4: launch(warp_per_row_backward<Op, 1>, warp_per_row, op); break;
            case 5:
                warp_per_row.shared_bytes = shared_sums_bytes(block_size);
                return persistent(shared_sums_kernel<Op>, warp_per_row, op);
            case 6: return held_row<1>(op, block_size, stream);
            case 7: return held_row<2>(op, block_size, stream);
            case 8: return held_row<kPack>(op, block_size, stream);
            default:
                launch(warp_per_row_backward<Op, kPack>, warp_per_row, op);
                return columns<kPack>(op, true, stream);
        }
        return columns<1>(op, variant == 4, stream);
    }

    template <int kWidth>
    int columns(const Op& op, bool in_strips, cudaStream_t stream) const {
        Launch how = thread_per_item(C_ / kWidth, stream, 96);
        const int filling = 16 * device_limits().sm_count / static_cast<int>(how.grid.x);
        if (in_strips)
            how.grid.y = std::clamp(filling, 1, std::min(most_partials(), static_cast<int>(ceil_div(N_, 16))));
        launch(column_kernel<Op, kWidth>, how, op);
        return static_cast<int>(how.grid.y);
    }

    int persistent(void (*kernel)(Op), Launch how, const Op& op) const {
        const int resident = resident_blocks(kernel, static_cast<int>(how.block.x * how.block.y), how.shared_bytes);
        const int blocks =
            std::min({static_cast<int>(how.grid.x), resident * device_limits().sm_count, most_partials()});
        how.grid = blocks;
        launch(kernel, how, op);
        return blocks;
    }

    template <int kWidth>
    int held_row(const Op& op, int block_size, cudaStream_t stream) const {
        Launch how = team_launch(N_, C_, block_size, stream);
        how.shared_bytes = std::max(how.shared_bytes, sizeof(float) * how.block.y * C_);
        return persistent(
            C_ % kWarpColumns == 0 ? held_row_backward<Op, kWidth, true> : held_row_backward<Op, kWidth, false>, how,
            op);
    }

    int N_, C_;
    Array &inp_, &dout_, &weight_, &mean_, &rstd_, &dinp_, &dweight_, &dbias_, &workspace_;
    norm_test::BackwardReference reference_;
};

template <bool kLayer>
struct BackwardEntry {
    template <class floatX>
    using Of = BackwardProblem<floatX, kLayer>;

    static std::vector<Variant> variants() {
        const std::vector<int> blocks = {128, 256, 512}, held = {128, 192, kHeldBackwardThreads};
        return {{1, "a thread for each row, then one for each column", {64}},
                {2, "a block for each row: coalesced", {128}},
                {3, "a warp for each row: no barriers", {256}},
                {4, "columns summed in strips, which fills the card", blocks},
                {5, "one persistent kernel, with column sums in shared memory", blocks},
                {6, "the row and the column sums in registers, by scalar loads", held},
                {7, "6 with two elements in each access", held},
                {8, "6 with packed 128-bit accesses", held},
                {9, "4 with packed accesses: two kernels, rows and then columns", blocks},
                {10, "shipped: 8 with rows copied ahead, in a dependent launch", {0}}};
    }

    static Entry named(const std::string& name) {
        return {name,
                "NxC",
                {{8192, 768}, {65536, 768}},
                variants(),
                [](const Shape& shape, DType type) { return 3.0 * shape[0] * shape[1] * size_of(type); },
                make_problem<Of>};
    }
};

}  // namespace llmc::lab
