// What the ranks send one another in a step. Gradients go in buckets, each as soon as the backward pass has finished
// it. With ZeRO-1 a gradient is summed only on the rank that updates it, which then hands out the new weights.
#pragma once

#include "llmc/comm.h"
#include "llmc/gpt2.h"
#include "llmc/model/update_plan.h"

namespace llmc {

class GradientExchange {
  public:
    GradientExchange() = default;
    GradientExchange(const ModelConfig& config, const BatchPlan& plan);

    // The parameters that this rank updates: the runs, the first of them, and how many in all.
    const std::vector<UpdatePlan>& own_runs() const { return own_; }
    int64_t first_owned() const { return own_.empty() ? 0 : own_.front().first; }
    int64_t owned() const { return own_.empty() ? 0 : own_.back().held + own_.back().size; }

    // The reduce functions need this. With bf16 gradients it takes their copy, which is 2 bytes a parameter.
    void lay_out(Arena& arena);

    // In this order. Together they take every gradient once.
    void reduce_head(const DeviceVector& grads) const;              // unless it is tied to the embedding
    void reduce_block(const DeviceVector& grads, int layer) const;  // its matrices
    // Gains and biases, which are too small for buckets of their own, the embeddings and the loss. The ops that follow
    // see every sum.
    void reduce_rest(const DeviceVector& grads, float* loss) const;

    // Fills a vector of all parameters from the ranks that own its parts. Nothing without ZeRO-1.
    void all_gather(const DeviceVector& flat) const;
    // The same for one number from each rank.
    void all_gather_scalars(float* values) const;

  private:
    // Adds the shards that lie in [first, first + size) of `flat`, a vector of all parameters.
    void add_buffers(std::vector<comm::Buffer>& buffers, void* flat, DType dtype, int64_t first, int64_t size) const;
    void add_gradients(std::vector<comm::Buffer>& bucket, const DeviceVector& grads, int64_t first, int64_t size) const;

    TensorTable tensors_{};
    Ranks ranks_;
    std::vector<ParamShard> shards_;
    std::vector<UpdatePlan> own_;
    bf16* rounded_ = nullptr;  // (parameters) the gradients as they travel, if not in fp32
};

// An Error on every rank unless all hold the same weights, bit for bit. `cause` says how they might have come apart.
void require_equal_replicas(const Model& model, const char* cause);

}  // namespace llmc
