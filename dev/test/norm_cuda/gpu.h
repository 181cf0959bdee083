// The CUDA norm family as the tests see it. gpu.cu is built by nvcc for a GPU, and by the host compiler for the
// emulator.
#pragma once

#include <functional>

#include "dev/test/norm/backend.h"
#include "llmc/cuda/layernorm/plan.h"

namespace llmc::norm_test {

class Gpu : public Backend {
  public:
    Gpu();
    ~Gpu() override;

    void forward(const NormForward& args) override;
    void backward(const NormBackward& args) override;
    size_t backward_workspace(const NormBackward& args) override;

    void* allocate(size_t bytes) override;
    void release(void* memory) override;
    void upload(void* to, const void* host, size_t bytes) override;
    void download(void* host, const void* from, size_t bytes) override;

    static bool is_emulator();

    // These need a real GPU.
    void clear(void* memory, size_t bytes);
    size_t free_bytes();
    void replay_as_graph(const std::function<void()>& calls);

    cuda::norm::Limits limits;  // the GPU's own, which a test may lower

  private:
    void* stream_ = nullptr;
};

}  // namespace llmc::norm_test
