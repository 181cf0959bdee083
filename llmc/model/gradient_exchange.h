// What the ranks send one another in a step. Gradients go in buckets, each as soon as the backward pass has finished
// it. With ZeRO-1 a gradient is summed only on the rank that updates it, which then hands out the new weights.
#pragma once

#include "llmc/comm.h"
#include "llmc/gpt2.h"

namespace llmc {

class GradientExchange {
  public:
    GradientExchange(const ModelConfig& config, const BatchPlan& plan);

    int64_t first_owned() const { return cuts_[ranks_.sharded ? ranks_.own : 0]; }
    int64_t owned() const { return cuts_[ranks_.sharded ? ranks_.own + 1 : 1] - first_owned(); }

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
    void add_buffers(std::vector<comm::Buffer>& buffers, const DeviceVector& flat, int64_t first, int64_t size) const;

    TensorTable tensors_;
    Ranks ranks_;
    std::vector<int64_t> cuts_;
};

// An Error on every rank unless all hold the same weights, bit for bit. `cause` says how they might have come apart.
void require_equal_replicas(const Model& model, const char* cause);

}  // namespace llmc
