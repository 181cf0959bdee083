// The GEMM and MLP ops of ops.h, as calls of run_gemm. None of them has an FP8 form.
#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/cpu/elementwise.h"
#include "llmc/cpu/gemm.h"
#include "llmc/device.h"
#include "llmc/ops.h"
#include "llmc/ops/fp8.h"
#include "llmc/ops/profile.h"

namespace llmc {

using namespace cpu;

class PackedMatrix {
  public:
    PackedMatrix(const float* weight, int OC, int C, WeightFormat format) : OC_(OC), C_(C) {
        const int64_t width = round_up(OC, kPanel);
        switch (format) {
            case WeightFormat::Native: values_ = device::make_array<char>(width * C * sizeof(float)); break;
            case WeightFormat::BF16: values_ = device::make_array<char>(width * C * sizeof(bf16)); break;
            case WeightFormat::Int8: values_ = device::make_array<char>(width * C); break;
            case WeightFormat::Int4:
                values_ = device::make_array<char>(width * round_up(C, kInt4Run) / 2);
                group_scales_ = device::make_array<uint32_t>(width * ceil_div(C, kInt4Run));
                break;
        }
        if (format == WeightFormat::Int8 || format == WeightFormat::Int4) {
            scales_ = device::make_array<float>(width * ceil_div(C, kDepth));
            means_ = device::make_array<float>(C);
            spreads_ = device::make_array<float>(C);
        }
        panels_ = {format,       active_isa(),   values_.get(),      scales_.get(),
                   means_.get(), spreads_.get(), group_scales_.get()};
        parallel_chunks(means_ ? C : 0, kPanel, [&](int64_t first, int64_t) {
            LLMC_FOR_ISA(measure_inputs)(panels_, first, weight, OC, C);
        });
        parallel_for(width / kPanel, [&](int64_t panel) { LLMC_FOR_ISA(pack_panel)(panels_, panel, weight, OC, C); });
    }

    // Makes `gemm` read this matrix. It must run before the calling thread prepares another.
    void prepare(Gemm& gemm) const {
        gemm.panels = &panels_;
        if (!means_) return;  // otherwise the inputs are standardised too, as Panels describes
        thread_local std::vector<float> storage;
        storage.resize(std::max<size_t>(storage.size(), gemm.M * (gemm.K + 1)));
        float *a = storage.data(), *offsets = a + gemm.M * gemm.K;
        parallel_rows(gemm.M, gemm.K, [&](int64_t row) {
            offsets[row] = LLMC_FOR_ISA(spread_input)(a + row * gemm.K, gemm.a.data + row * gemm.K, panels_, gemm.K);
        });
        gemm.a.data = a;
        gemm.row_offsets = offsets;
    }

    void unpack(float* weight) const {
        if (panels_.isa != active_isa())
            fail("a matrix packed for %s cannot be unpacked by %s", name_of(panels_.isa), name_of(active_isa()));
        profile::mark_pass("unpack weights", OC_ * C_);
        parallel_for(ceil_div(OC_, kPanel), [&](int64_t panel) {
            LLMC_FOR_ISA(unpack_panel)(weight, panels_, panel, OC_, C_);
        });
    }

  private:
    int64_t OC_, C_;
    device::Array<char> values_;
    device::Array<float> scales_, means_, spreads_;
    device::Array<uint32_t> group_scales_;
    Panels panels_;
};

namespace {

Gemm forward_gemm(float* out, const float* inp, const Linear& linear, int64_t N) {
    Gemm gemm{out, {inp, false}, {linear.weight, true}, N, linear.OC, linear.C, linear.bias};
    if (linear.packed) linear.packed->prepare(gemm);
    return gemm;
}

Gemm input_gradient_gemm(float* dinp, const float* dout, const Linear& linear, int64_t N) {
    return {dinp, {dout, false}, {linear.weight, false}, N, linear.C, linear.OC};
}

}  // namespace

Packing packing() { return {true, true, false}; }

std::shared_ptr<const PackedMatrix> pack_matrix(const floatX* weight, int OC, int C, WeightFormat format) {
    return std::make_shared<const PackedMatrix>(weight, OC, C, format);
}

void unpack_matrix(floatX* weight, const PackedMatrix& packed) { packed.unpack(weight); }

void matmul_forward(floatX* out, const floatX* inp, const Linear& linear, int64_t N) {
    profile::mark_gemm("product", N, linear.C, linear.OC);
    run_gemm(forward_gemm(out, inp, linear, N));
}

bool matmul_residual_forward(floatX*, const floatX*, const floatX*, const Linear&, int64_t) { return false; }

// Kernels cost no launch here, so these fusions would gain nothing.
bool matmul_residual_norm_forward(floatX*, floatX*, const floatX*, const floatX*, const Linear&, const NormWeights&,
                                  int64_t) {
    return false;
}
bool matmul_rope_forward(floatX*, const floatX*, const Linear&, const float*, const int*, const Heads&, int64_t) {
    return false;
}

void logits_forward(float* out, const floatX* inp, const Linear& linear, int64_t N) {
    matmul_forward(out, inp, linear, N);
}

void matmul_backward_input(floatX* dinp, const floatX* dout, const Linear& linear, int64_t N) {
    profile::mark_gemm("input gradient", N, linear.C, linear.OC);
    run_gemm(input_gradient_gemm(dinp, dout, linear, N));
}

void matmul_backward_weight(float* dweight, const floatX* dout, const floatX* inp, int64_t N, int C, int OC,
                            bool accumulate, Fp8Out<e5m2>) {
    profile::mark_gemm("weight gradient", N, C, OC);
    run_gemm({dweight, {dout, true}, {inp, false}, OC, C, N, nullptr, accumulate});
}

void matmul_activation_forward(floatX* act, floatX* pre, const floatX* inp, const Linear& up, Activation activation,
                               int64_t N, Saved) {
    if (is_gated(activation)) {  // no epilogue, since a gate and its `up` lie in different blocks
        matmul_forward(pre, inp, up, N);
        return activation_forward(act, pre, activation, N, up.OC / 2);
    }
    with_activation(activation, [&](auto traits) {
        static const std::string name = format("product + %s", decltype(traits)::name);
        profile::mark_gemm(name.c_str(), N, up.C, up.OC);
    });
    const auto activate_block = [&](const Block& block) {
        for (int64_t row = block.row; row < block.row + block.rows; row++) {
            const int64_t at = row * up.OC + block.col;
            LLMC_FOR_ISA(activate)(activation, act + at, pre + at, up.OC, block.cols);
        }
    };
    run_gemm(forward_gemm(pre, inp, up, N), Epilogue(&activate_block));
}

void activation_forward(floatX* act, const floatX* pre, Activation activation, int64_t N, int H, bool, float) {
    const int width = is_gated(activation) ? 2 * H : H;
    profile::mark_pass("activation", N * (width + H));
    parallel_rows(N, H, [&](int64_t row) {
        LLMC_FOR_ISA(activate)(activation, act + row * H, pre + row * width, H, H);
    });
}

void matmul_activation_backward(floatX* pre, float* dbias, floatX* spare, const floatX* dout, const Linear& down,
                                Activation activation, int64_t N, Fp8Out<e5m2>, Saved) {
    profile::mark_gemm("input gradient + activation", N, down.C, down.OC);
    const int H = down.C, width = is_gated(activation) ? 2 * H : H;
    const auto differentiate = [&](const Block& block) {
        for (int64_t row = block.row; row < block.row + block.rows; row++) {
            const float* dact = spare + row * H + block.col;
            LLMC_FOR_ISA(activate_backward)(activation, pre + row * width + block.col, dact, H, block.cols);
        }
    };
    run_gemm(input_gradient_gemm(spare, dout, down, N), Epilogue(&differentiate));
    add_column_sums(dbias, pre, N, width);
}

std::string why_no_fp8() { return "a CPU has no FP8 matrix units"; }
void round_to_e4m3(e4m3*, e4m3*, float*, const floatX*, int, int, int, const float*) {
    fail("%s", why_no_fp8().c_str());
}
void cast_gradient(Fp8Out<e5m2>, const floatX*, int64_t) { fail("%s", why_no_fp8().c_str()); }

}  // namespace llmc
