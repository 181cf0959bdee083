// The rows of a packed batch that have a target. In a conversation most are prompt or padding, so those that count are
// gathered, and only they go through the head. Without lay_out, all rows stay where they are.
#pragma once

#include <vector>

#include "llmc/ops.h"
#include "llmc/ops/memory.h"

namespace llmc {

class CountedRows {
  public:
    void lay_out(Arena& arena, int64_t N, int C) {
        N_ = N, C_ = C;
        sources_ = arena.take<int>(N);
        places_ = arena.take<int>(N);
        gathered_ = arena.take<floatX>(N * C);
        dgathered_ = arena.take<floatX>((N + 1) * C);  // the last row stays zero, for those that do not count
    }

    struct Targets {
        const int* ids;  // on the host
        int64_t rows;
    };
    // Finds the rows of N targets. Their number is padded to one of 16, since each needs a CUDA graph of its own.
    Targets load(const int* targets, int64_t N) {
        if (!gathered_) return {targets, N};
        std::vector<int> sources;
        host_places_.assign(N, static_cast<int>(N));
        targets_.clear();
        for (int n = 0; n < N; n++) {
            if (targets[n] < 0) continue;
            host_places_[n] = static_cast<int>(sources.size());
            sources.push_back(n);
            targets_.push_back(targets[n]);
        }
        const int64_t unit = round_up(ceil_div(N, 16), N > 2048 ? 128 : 16);
        const int64_t rows = std::min(N, round_up(std::max<int64_t>(static_cast<int64_t>(sources.size()), 1), unit));
        sources.resize(rows, 0);
        targets_.resize(rows, -1);
        device::upload(sources_, sources.data(), rows * sizeof(int));
        device::upload(places_, host_places_.data(), N * sizeof(int));
        return {targets_.data(), rows};
    }

    // Both directions look rows up by index, which is what an embedding does.
    const floatX* gather(const floatX* all, int64_t rows) const {  // (N,C) -> (rows,C)
        if (!gathered_) return all;
        encoder_forward(gathered_, sources_, nullptr, all, nullptr, 1, static_cast<int>(rows), C_);
        return gathered_;
    }
    // Where the gathered rows' gradient goes, for `scatter` to put it in dall (N,C).
    floatX* gradient(floatX* dall) const { return gathered_ ? dgathered_ : dall; }
    void scatter(floatX* dall) const {
        if (gathered_) encoder_forward(dall, places_, nullptr, dgathered_, nullptr, 1, static_cast<int>(N_), C_);
    }

    // From a value for each gathered row to one for each of the N, on the host.
    std::vector<float> scattered(std::vector<float> values) const {
        if (!gathered_) return values;
        values.resize(N_ + 1);
        std::vector<float> all(N_);
        for (int64_t n = 0; n < N_; n++) all[n] = values[host_places_[n]];
        return all;
    }

  private:
    int64_t N_ = 0;
    int C_ = 0;
    int *sources_ = nullptr, *places_ = nullptr;  // each gathered row's place among the N, and the reverse
    floatX *gathered_ = nullptr, *dgathered_ = nullptr;
    std::vector<int> targets_, host_places_;
};

}  // namespace llmc
