// The head as a training step takes it: from the final norm's output to the losses, and straight back to the gradients.
// In a small model it is the largest GEMM by far, and three things keep it cheap.
//
// Chunks. The loss is cross entropy, whose gradient is just softmax(logits) - one-hot(target). So one visit to a chunk
// of rows gives both, and the logits of the whole batch never exist.
//
// Sampled softmax. Most tokens are the target of no row, and would only be made a little less likely. A step may
// therefore gather some of the head's rows, and treat them as the whole vocabulary. That leaves rare tokens too likely,
// and the training loss too low, which is why a run ends with the full softmax.
//
// FP8, with Fp8Scope::All.
#pragma once

#include "llmc/gpt2.h"
#include "llmc/model/sampled_vocabulary.h"
#include "llmc/ops/dpo.h"
#include "llmc/ops/fp8.h"

namespace llmc {

class TrainingHead {
  public:
    void lay_out(Arena& arena, const ModelConfig& config, const BatchPlan& plan) {
        const int64_t C = config.channels, Vp = config.padded_vocab_size;
        logits_room_ = head_chunk_rows(int64_t{plan.B} * plan.T, Vp) * Vp;
        if (plan.sampled_softmax) {
            const int64_t most = SampledVocabulary::capacity(config.vocab_size);
            ids_ = arena.take<int>(most);
            weight_ = arena.take<floatX>(most * C);
            dweight_ = arena.take<float>(most * C);
        }
        if (plan.fp8 && plan.fp8_scope == Fp8Scope::All && Vp % 16 == 0) {
            rounded_ = arena.take<e4m3>(Vp * C);
            transposed_ = arena.take<e4m3>(Vp * C);
            unscale_ = arena.take<float>(kUnscaleStride);
        }
    }

    // Uploads the targets (N), and any sample. Returns how many tokens that has, or 0 for the full softmax.
    int load(int* targets, const int* host_targets, int64_t N, int V, float share, uint32_t seed) {
        sample_.draw(host_targets, N, V, ids_ ? share : 1, seed);
        const auto sampled = static_cast<int>(sample_.ids.size());
        if (sampled > 0) device::upload(ids_, sample_.ids.data(), sampled * sizeof(int));
        device::upload(targets, sampled > 0 ? sample_.targets.data() : host_targets, N * sizeof(int));
        return sampled;
    }

    // `whole` describes all the rows and the whole head, except that its `spare` has room for head_chunk_rows alone.
    // Its dweight is null if the head is frozen. `weights`, if given, multiply each row's gradient.
    void backward(const HeadBackward& whole, int sampled, const float* weights = nullptr) const {
        const int C = whole.head.C;
        Linear head = whole.head;
        if (sampled > 0) {
            encoder_forward(weight_, ids_, nullptr, head.weight, nullptr, 1, sampled, C);  // (Vp,C) -> (sampled,C)
            head = {weight_, nullptr, sampled, C, {}};
        }
        if (rounded_) {
            const bool still_rounded = whole.accumulate && !whole.dweight;  // a frozen head is never sampled
            if (!still_rounded) round_to_e4m3(rounded_, transposed_, unscale_, head.weight, 1, head.OC, C);
            head.fp8 = {rounded_, transposed_, unscale_, {}};
        }
        // Narrower logits fit in fewer chunks, which are again made equal.
        const int64_t room = logits_room_ / head.OC;
        const int64_t chunks = room >= whole.N ? 1 : ceil_div(whole.N, room / 128 * 128);
        const int64_t chunk_rows = round_up(ceil_div(whole.N, chunks), 128);
        for (int64_t row = 0; row < whole.N; row += chunk_rows) {  // (rows,C) -> (rows,Vp) -> (rows,C)
            const HeadBackward chunk{whole.dinp + row * C,
                                     sampled > 0 ? dweight_ : whole.dweight,
                                     whole.losses + row,
                                     whole.spare,
                                     whole.inp + row * C,
                                     whole.targets + row,
                                     head,
                                     whole.dloss,
                                     std::min(chunk_rows, whole.N - row),
                                     sampled > 0 ? sampled : whole.V,
                                     row > 0 || (whole.accumulate && sampled == 0),
                                     whole.cap};
            weights ? in_passes(chunk, weights + row) : head_backward(chunk);
        }
        if (sampled == 0) return;
        if (!whole.accumulate) device::zero(whole.dweight, sizeof(float) * whole.head.OC * C);
        add_rows(whole.dweight, dweight_, ids_, sampled, C);
    }

  private:
    // head_backward_in_passes with a weight for each row, which the fused op cannot take.
    static void in_passes(const HeadBackward& job, const float* weights) {
        const int C = job.head.C, Vp = job.head.OC;
        matmul_forward(job.spare, job.inp, job.head, job.N);
        classifier(job.spare, job.losses, job.targets, job.dloss, job.N, job.V, Vp, job.cap);
        weigh_rows(job.spare, weights, job.N, Vp);
        if (job.dweight) matmul_backward_weight(job.dweight, job.spare, job.inp, job.N, C, Vp, job.accumulate);
        matmul_backward_input(job.dinp, job.spare, job.head, job.N);
    }

    int64_t logits_room_ = 0;
    SampledVocabulary sample_;
    int* ids_ = nullptr;  // on the device, with their rows of the head and of its gradient
    floatX* weight_ = nullptr;
    float* dweight_ = nullptr;
    e4m3 *rounded_ = nullptr, *transposed_ = nullptr;
    float* unscale_ = nullptr;
};

}  // namespace llmc
