// A block's share of one matrix product, with the norm before it and the bias, activation or residual after it.
// Values are rounded to floatX wherever the plain forward pass stores them.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/decode/input_phase.cuh"
#include "llmc/cuda/decode/tile_gemv.cuh"
#include "llmc/cuda/decode/weight_ring.cuh"

namespace llmc::cuda {

LLMC_DEVICE float as_stored(float x) { return to_float(from_float<floatX>(x)); }

class ProductPhase {
  public:
    LLMC_DEVICE ProductPhase(const FusedJob& job, int product)
        : job_(job),
          id_(job.id_of(product)),
          shape_(job.plan.products[id_]),
          tensors_(job.tensors[product]),
          own_(shape_),
          crew_(job),
          input_(job, id_) {}

    // Reads mail tagged tag - 1, and posts with `tag`.
    template <class Stopwatch>
    LLMC_DEVICE void run(RingReader& ring, uint32_t tag, Stopwatch& stopwatch) const {
        if (own_.empty()) return;
        Biases biases = load_biases(own_.first);  // early, so that they arrive during the wait
        input_.receive(tensors_, tag - 1, stopwatch);
        for (int first = own_.first;;) {
            multiply(ring, min(shape_.round_outputs, own_.end - first));
            Workers::sync();
            stopwatch.lap(id_, Stage::Compute);
            if (finishes_one(first)) finish(first + crew_.rank, biases, tag);
            stopwatch.lap(id_, Stage::Finish);
            first += shape_.round_outputs;
            if (first >= own_.end) return;
            biases = load_biases(first);
            Workers::sync();
        }
    }

  private:
    struct Biases {
        floatX own, partner;
    };

    // Each output of a round is finished by the worker of that rank in each sequence's crew.
    LLMC_DEVICE bool finishes_one(int first) const {
        return crew_.active && crew_.rank < min(shape_.round_outputs, own_.end - first);
    }

    LLMC_DEVICE Biases load_biases(int first) const {
        Biases biases{};
        if (!tensors_.bias || !finishes_one(first)) return biases;
        biases.own = tensors_.bias[first + crew_.rank];
        if (shape_.finish == Finish::SwiGlu) biases.partner = tensors_.bias[shape_.outputs + first + crew_.rank];
        return biases;
    }

    // (N, kTileRows, kSquadWarps) for each slot of the round.
    LLMC_DEVICE float* sums_of(int slot) const {
        return shared_at<float>(job_.plan.sums_at) + slot * job_.rows.N * kTileRows * kSquadWarps;
    }

    LLMC_DEVICE void multiply(RingReader& ring, int outputs) const {
        const FusedPlan& plan = job_.plan;
        const int tiles = ((outputs - 1) >> shape_.tile_bits) + 1;
        ring.read(plan, tiles * shape_.chunks.divisor, [&](int slot, const uint4* weights) {
            const int done = shape_.chunks.remainder(slot) * plan.chunk_packets;
            multiply_tile<floatX>(sums_of(slot),
                                  {weights, input_.row(0) + done, plan.chunk_packets, shape_.input_stride,
                                   min(plan.chunk_packets, shape_.packets - done), job_.rows.N});
        });
    }

    // Of the round's weight row `index`, for this crew's sequence.
    LLMC_DEVICE float total(int index) const {
        static_assert(kSquadWarps == f128::size);
        const int chunks = shape_.chunks.divisor, first = index / kTileRows * chunks;
        float sum = 0.0f;
#pragma unroll 4
        for (int chunk = 0; chunk < chunks; chunk++) {
            const f128 parts =
                load128(sums_of(first + chunk) + (crew_.row * kTileRows + index % kTileRows) * kSquadWarps);
            sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
        }
        return sum;
    }

    LLMC_DEVICE void finish(int output, Biases biases, uint32_t tag) const {
        const bool gated = shape_.finish == Finish::SwiGlu;
        const int at = crew_.row * shape_.outputs + output;
        float value = total(crew_.rank << gated) + to_float(biases.own);
        if (shape_.finish == Finish::Logits) {
            job_.logits[at] = value;
            return;
        }
        value = as_stored(value);
        if (shape_.finish == Finish::AddToStream) {
            float& stream = own_stream(job_, crew_.row)[output - own_.first];
            value = stream = as_stored(stream + value);
        } else if (shape_.finish == Finish::Gelu) {
            value = gelu<floatX>(value);
        } else if (gated) {
            value = value * sigmoid(value) * as_stored(total(2 * crew_.rank + 1) + to_float(biases.partner));
        }
        job_.outputs[id_].post(at, from_float<floatX>(value), tag);
    }

    const FusedJob& job_;
    const int id_;
    const ProductShape& shape_;
    const ProductTensors tensors_;
    const OutputRange own_;
    const Crew crew_;
    const ProductInput input_;
};

}  // namespace llmc::cuda
