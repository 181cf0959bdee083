// Causal attention, forward, backward or both, by each kind of kernel. All are the shipped ones, and deterministic.
#include "dev/cuda/harness/lab.h"
#include "dev/test/ops/attention_reference.h"
#include "llmc/attention.cuh"

namespace llmc::lab {
namespace {

using cuda::AttentionKernels;

class AttentionProblem : public Problem {
  public:
    AttentionProblem(const Shape& s, Arrays& arrays, bool forward, bool backward)
        : forward_(forward),
          backward_(backward),
          B_(static_cast<int>(s[0])),
          T_(static_cast<int>(s[2])),
          heads_{static_cast<int>(s[1]), static_cast<int>(s[1] / s[4]), static_cast<int>(s[3])},
          qkv_(arrays.input("qkv", dtype_of<floatX>, s[0] * T_ * heads_.qkv_width(), {-2, 2})),
          dout_(arrays.input("dout", dtype_of<floatX>, s[0] * T_ * heads_.out_width())),
          out_(arrays.output("out", dtype_of<floatX>, s[0] * T_ * heads_.out_width())),
          lse_(arrays.output("lse", DType::FP32, s[0] * T_ * heads_.NH)),
          dqkv_(arrays.output("dqkv", dtype_of<floatX>, s[0] * T_ * heads_.qkv_width())),
          workspace_(arrays.workspace(cuda::AttentionWorkspace(heads_, B_, T_).bytes)) {
        for (int set = 0; set < arrays.sets(); set++)
            cuda::attention_forward(job(set), AttentionKernels::Sm90, nullptr);
    }

    bool supports(int variant, int) const override {
        const bool sm90 =
            sizeof(floatX) == 2 && cuda::device_limits().arch == 90 && heads_.HS % 64 == 0 && heads_.HS <= 128;
        return sm90 || kernels(variant) != AttentionKernels::Sm90;
    }

    // The check, which runs on no stream, starts from poisoned outputs and so always needs the forward pass.
    void run(int variant, int, int set, cudaStream_t stream) override {
        if (forward_ || stream == nullptr) cuda::attention_forward(job(set), kernels(variant), stream);
        if (backward_) cuda::attention_backward(job(set), kernels(variant), workspace_.at(0), stream);
    }

    void compute_reference() override {}  // the gradient's depends on the forward result as it was stored

    // Of the last sequence's last key head, and its group.
    std::string mismatch() override {
        const int HS = heads_.HS, key_head = heads_.NH + heads_.NKV - 1, value_head = key_head + heads_.NKV;
        const auto last_sequence = [&](Array& array, int64_t width) {
            return [=, first = static_cast<const floatX*>(array.on_host()) + (B_ - 1) * width * T_](int head) {
                return test::HeadRows(first + head * HS, width, T_, HS);
            };
        };
        const auto qkv = last_sequence(qkv_, heads_.qkv_width());
        const auto dqkv = last_sequence(dqkv_, heads_.qkv_width());
        const auto out = last_sequence(out_, heads_.out_width());
        const auto dout = last_sequence(dout_, heads_.out_width());
        const test::HeadRows keys = qkv(key_head), values = qkv(value_head);
        test::Blend dkeys(T_, HS), dvalues(T_, HS);
        std::string wrong;
        for (int h = heads_.NH - heads_.group(); h < heads_.NH; h++) {
            const test::HeadRows queries = qkv(h), douts = dout(h), outs = out(h);
            test::Blend result(T_, HS), dqueries(T_, HS);
            for (int t = 0; t < T_; t++) {
                const test::Softmax softmax(queries[t], keys, t, 0);
                softmax.blend(result, t, values);
                if (backward_)
                    attend_backward({dqueries, dkeys, dvalues}, softmax, t, queries, keys, values, douts, outs);
            }
            wrong += difference("out", outs, result) + (backward_ ? difference("dq", dqkv(h), dqueries) : "");
        }
        return backward_ ? wrong + difference("dk", dqkv(key_head), dkeys) + difference("dv", dqkv(value_head), dvalues)
                         : wrong;
    }

  private:
    static AttentionKernels kernels(int variant) {
        if (variant < 1 || variant > 3) no_kernel(variant);
        return static_cast<AttentionKernels>(variant - 1);
    }

    cuda::Attention<floatX> job(int set) const {
        cuda::Attention<floatX> job(qkv_.at<floatX>(set), out_.at<floatX>(set), lse_.at<float>(set), heads_, B_, T_);
        job.dout = dout_.at<floatX>(set), job.dqkv = dqkv_.at<floatX>(set);
        return job;
    }

    std::string difference(const char* name, const test::HeadRows& got, const test::Blend& want) const {
        for (int i = 0; i < T_ * got.HS; i++) {
            const auto [value, slack] = test::rounded(want.at(i / got.HS, i % got.HS));
            if (!(std::abs(got.values[i] - value) <= slack))
                return format("%s[%d] is %g, not %g. ", name, i, got.values[i], value);
        }
        return "";
    }

    bool forward_, backward_;
    int B_, T_;
    Heads heads_;
    Array &qkv_, &dout_, &out_, &lse_, &dqkv_, &workspace_;
};

Entry entry(const char* name, bool forward, bool backward) {
    return {name,
            "BxNHxTxHSxGROUP",
            {{64, 12, 1024, 64, 1}, {16, 16, 2048, 128, 4}},
            {{1, "tiles in plain fp32 arithmetic, with no T x T buffer", {0}},
             {2, "mma.sync, with copies running ahead: any GPU from the A100 on", {0}},
             {3, "wgmma and TMA: the shipped kernel on Hopper", {0}}},
            [](const Shape& s, DType type) { return 4.0 * s[0] * s[1] * s[2] * s[3] * size_of(type); },
            [=](const Shape& shape, DType type, Arrays& arrays) -> std::unique_ptr<Problem> {
                require_build_type(type, dtype_of<floatX>);
                if (shape[1] % shape[4] != 0) fail("the group size must divide the heads");
                return std::make_unique<AttentionProblem>(shape, arrays, forward, backward);
            },
            [=](const Shape& s) { return (2.0 * forward + 5.0 * backward) * s[0] * s[1] * s[2] * s[2] * s[3]; }};
}

}  // namespace
}  // namespace llmc::lab

int main(int argc, char** argv) {
    using namespace llmc::lab;
    return run_named_entry({entry("forward", true, false), entry("backward", false, true), entry("both", true, true)},
                           argc, argv);
}
