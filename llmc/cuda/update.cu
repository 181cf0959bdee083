// The loss and the optimizer's ops for floatX.
#include "llmc/adamw.cuh"
#include "llmc/classifier.cuh"
#include "llmc/cuda/common/cast.cuh"
#include "llmc/cuda/common/runtime.h"
#include "llmc/global_norm.cuh"
#include "llmc/muon.cuh"
#include "llmc/ops/cast.h"
#include "llmc/ops/loss_scale.h"
#include "llmc/ops/profile.h"

namespace llmc {

void classifier(floatX* logits, float* losses, const int* targets, float dloss, int64_t N, int V, int Vp, float cap) {
    profile::mark_pass("classifier", 2 * N * Vp);
    cuda::classifier<floatX>({logits, losses, targets, dloss, N, V, Vp, cap}, cuda::stream());
}

void cast(bf16* out, const float* inp, int64_t count) {
    profile::mark_pass<char>("gradient casts", 6 * count);
    cuda::cast_array(out, inp, count, cuda::stream());
}

void cast(float* out, const bf16* inp, int64_t count) {
    profile::mark_pass<char>("gradient casts", 6 * count);
    cuda::cast_array(out, inp, count, cuda::stream());
}

void add_sum(float* total, const float* values, float scale, int64_t count) {
    cuda::add_sum(total, values, scale, count, cuda::stream());
}

void unscale_gradients(float* grads, float factor, int64_t count) {
    profile::mark_pass<float>("unscaling gradients", 2 * count);
    cuda::scale_in_place(grads, factor, count, cuda::stream());
}

void global_norm(float* norm, const float* grads, int64_t count) {
    profile::mark_pass<float>("gradient norm", count);
    cuda::global_norm(norm, grads, count, cuda::scratch(cuda::kGlobalNormWorkspace), cuda::stream());
}

void adamw_update(const OptimizerVectors& vectors, const std::vector<ParamGroup>& groups, const UpdateState* state,
                  const StepTotals* totals) {
    profile::mark_adamw(groups, vectors.master != nullptr);
    cuda::adamw_update(vectors, groups, state, totals, cuda::stream());
}

int64_t muon_spare(const std::vector<MatrixGroup>& groups, MuonIteration iteration) {
    int64_t most = 0;
    for (const MatrixGroup& group : groups) most = std::max(most, cuda::MuonSpare(group, iteration).size());
    return most;
}

void muon_update(const OptimizerVectors& vectors, const std::vector<MatrixGroup>& groups, floatX* spare,
                 const UpdateState* state, const StepTotals* totals, MuonIteration iteration) {
    profile::mark({"Muon"});
    using Finer = std::conditional_t<sizeof(floatX) == 2, fp16, float>;
    void* workspace = cuda::scratch(cuda::kMuonWorkspace);
    for (const MatrixGroup& group : groups) {
        const auto run = iteration == MuonIteration::Jordan ? cuda::muon_update<floatX> : cuda::muon_update<Finer>;
        run(vectors, group, iteration, spare, state, totals, workspace, cuda::stream());
    }
}

void round_weights(floatX* params, const float* master, uint32_t seed, int64_t count, int64_t first) {
    cuda::launch(cuda::round_weights_kernel<floatX>, cuda::thread_per_item(count, cuda::stream()), params, master, seed,
                 count, first);
}

void widen_weights(float* master, const floatX* params, int64_t count) {
    cuda::launch(cuda::widen_weights_kernel<floatX>, cuda::thread_per_item(count, cuda::stream()), master, params,
                 count);
}

}  // namespace llmc
