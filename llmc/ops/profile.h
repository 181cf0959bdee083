// How ops tell --profile what they do. Each op marks its start, and the time until the next mark is its own. Times are
// taken and added up on the device, so they hold inside a replayed graph. With no recorder a mark costs one comparison.
#pragma once

#include <cstdint>

#include "llmc/base/floatx.h"
#include "llmc/ops/types.h"

namespace llmc::profile {

struct Work {
    const char* name;
    int64_t from = 0, to = 0;  // the widths that a GEMM maps between
    double flops = 0;          // on the matrix units
    double bytes = 0;          // the least that must pass through memory
    bool fp8 = false;
};

class Recorder {
  public:
    virtual void mark(const Work& work) = 0;

  protected:
    ~Recorder() = default;
};

inline Recorder* recorder = nullptr;

inline void mark(const Work& work) {
    if (recorder != nullptr) recorder->mark(work);
}

// An op that reads or writes `values` of floatX, and does little else.
template <class E = floatX>
void mark_pass(const char* name, int64_t values) {
    mark({name, 0, 0, 0, static_cast<double>(values) * sizeof(E)});
}

// A GEMM with N rows and a (to,from) matrix, or either of its gradients.
inline void mark_gemm(const char* name, int64_t N, int64_t from, int64_t to, bool fp8 = false) {
    mark({name, from, to, 2.0 * static_cast<double>(N * from * to), 0, fp8});
}

// Forward is two GEMMs, each halved by the causal mask and cut further by a window, and backward needs five.
inline void mark_attention(const char* name, int gemms, const Heads& heads, int B, int T) {
    const double hidden = heads.window < T ? T - heads.window : 0;
    mark({name, 0, 0, (static_cast<double>(T) * T - hidden * hidden) * gemms * B * heads.out_width()});
}

// Reads the gradient, and reads and writes both moments and the weights.
template <class E = floatX>
void mark_adamw(const std::vector<ParamGroup>& groups, bool master_weights) {
    double count = 0;
    for (const ParamGroup& group : groups) count += static_cast<double>(group.size);
    mark({"AdamW", 0, 0, 0, count * (20 + sizeof(E) + (master_weights ? 8 : sizeof(E)))});
}

// ---- The back end's part

inline constexpr int kSlots = 128;

// In device memory. All zeros is a clock that has not started.
struct Clock {
    uint64_t last_ns;
    int64_t slot;
    uint64_t ns[kSlots], calls[kSlots];

    LLMC_HOST_DEVICE void turn(int next_slot, uint64_t now_ns) {
        if (last_ns != 0) ns[slot] += now_ns - last_ns;
        last_ns = now_ns;
        slot = next_slot;
        calls[slot]++;
    }
};

// Turns the clock once the ops before it have finished. On a GPU it also opens an NVTX range with that label, or just
// closes the last one if the label is null.
void stamp(Clock* clock, int slot, const char* label);

}  // namespace llmc::profile
