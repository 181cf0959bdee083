// A block's share of one GEMV in the fused decoder, with the norm before it and the bias, activation or residual after
// it. Outputs are taken in rounds: the warps leave partial sums in shared memory, and after a barrier one worker
// finishes each output. Values are rounded to floatX wherever the unfused forward pass stores them.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/decode/input_phase.cuh"
#include "llmc/cuda/decode/tile_gemv.cuh"
#include "llmc/cuda/decode/weight_ring.cuh"

namespace llmc::cuda {

template <bool kQuantised>
class GemvPhase {
  public:
    LLMC_DEVICE GemvPhase(const FusedJob& job, int gemv)
        : job_(job),
          id_(job.id_of(gemv)),
          shape_(job.plan.gemvs[id_]),
          tensors_(job.tensors[gemv]),
          row_scales_(kQuantised && job.row_scales ? job.row_scales[gemv] : nullptr),
          own_(shape_),
          threads_(job),
          input_(job, id_) {}

    // Receives values tagged tag - 1, and sends with `tag`.
    template <class Stopwatch>
    LLMC_DEVICE void run(RingReader& ring, uint32_t tag, Stopwatch& stopwatch) const {
        if (own_.empty()) return;
        Biases biases = load_biases(own_.first);  // early, so that they arrive during the wait
        input_.receive(tensors_, tag - 1, stopwatch);
        for (int first = own_.first;;) {
            multiply(ring, min(shape_.round_outputs, own_.end - first));
            Workers::sync();
            stopwatch.lap(id_, Stage::Compute);
            if (finishes_one(first)) finish(first + threads_.rank, biases, tag);
            stopwatch.lap(id_, Stage::Finish);
            first += shape_.round_outputs;
            if (first >= own_.end) return;
            biases = load_biases(first);
            Workers::sync();
        }
    }

  private:
    struct Biases {
        floatX own, up;                     // if gated, `own` is the gate's
        float own_scale = 1, up_scale = 1;  // of int8's rows
    };

    // Each output of a round is finished by the worker of that rank among each sequence's threads.
    LLMC_DEVICE bool finishes_one(int first) const {
        return threads_.active && threads_.rank < min(shape_.round_outputs, own_.end - first);
    }

    LLMC_DEVICE Biases load_biases(int first) const {
        Biases biases{};
        if (kQuantised && row_scales_ && finishes_one(first)) {
            biases.own_scale = row_scales_[first + threads_.rank];
            if (shape_.gated()) biases.up_scale = row_scales_[shape_.outputs + first + threads_.rank];
        }
        if (!tensors_.bias || !finishes_one(first)) return biases;
        biases.own = tensors_.bias[first + threads_.rank];
        if (shape_.gated()) biases.up = tensors_.bias[shape_.outputs + first + threads_.rank];
        return biases;
    }

    // (N, kTileRows, kWarpgroupWarps) for each slot of the round.
    LLMC_DEVICE float* sums_of(int slot) const {
        return shared_at<float>(job_.plan.sums_at) + slot * job_.rows.N * kTileRows * kWarpgroupWarps;
    }

    // Multiplies the round's slots by the input. Slot s is chunk s % chunks of tile s / chunks.
    LLMC_DEVICE void multiply(RingReader& ring, int outputs) const {
        const FastDiv chunks = shape_.chunks;
        const int slots = (((outputs - 1) >> shape_.tile_bits) + 1) * chunks.divisor;
        const TileLane lane(input_.row(0), shape_, job_.plan.chunk_packets, job_.rows.N);
        float* const sums = sums_of(0);
        const auto in_format = [&](auto format) {
            const auto own_sums = [&](int slot) { return sums + slot * lane.N * kTileRows * kWarpgroupWarps; };
            if constexpr (format() == WeightFormat::Native) {
                ring.read(job_.plan, slots, [&](int slot, const uint4* weights) {
                    multiply_tile<floatX>(own_sums(slot), weights, chunks.remainder(slot), lane);
                });
            } else {
                const QuantisedTiles<floatX, format()> tiles(lane, shape_);
                ring.read(job_.plan, slots, [&](int slot, const uint4* weights) {
                    tiles.multiply(own_sums(slot), weights, chunks.remainder(slot));
                });
            }
        };
        if constexpr (kQuantised && sizeof(floatX) == 2) {
            with_format(shape_.format, in_format);
        } else {
            in_format(std::integral_constant<WeightFormat, WeightFormat::Native>{});
        }
    }

    // The dot product of the round's weight row `index` with this worker's sequence: the sum over its chunks and their
    // warps, in a fixed order.
    LLMC_DEVICE float total(int index) const {
        static_assert(kWarpgroupWarps == f128::size);
        const int chunks = shape_.chunks.divisor, first = index / kTileRows * chunks;
        float sum = 0.0f;
#pragma unroll 4
        for (int chunk = 0; chunk < chunks; chunk++) {
            const f128 parts =
                load128(sums_of(first + chunk) + (threads_.row * kTileRows + index % kTileRows) * kWarpgroupWarps);
            sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
        }
        return sum;
    }

    // A gate's weight row is followed in the round by that of its `up`.
    LLMC_DEVICE float activate(float x, Biases biases) const {
        return with_activation(job_.activation, [&](auto traits) {
            using F = ActivationFunctor<decltype(traits)::kind, floatX>;
            if constexpr (F::gated) {
                return F::value(x) * as_stored(total(2 * threads_.rank + 1) * biases.up_scale + to_float(biases.up));
            } else {
                return F::value(x);
            }
        });
    }

    // The epilogue of one output. Logits go to global memory in fp32, and anything else is sent to the next phase.
    LLMC_DEVICE void finish(int output, Biases biases, uint32_t tag) const {
        const int at = threads_.row * shape_.outputs + output;
        float value = total(threads_.rank << shape_.gated()) * biases.own_scale + to_float(biases.own);
        if (shape_.epilogue == GemvEpilogue::Logits) {
            job_.logits[at] = job_.logit_cap > 0 ? job_.logit_cap * tanhf(__fdividef(value, job_.logit_cap)) : value;
            return;
        }
        value = as_stored(value);
        if (shape_.epilogue == GemvEpilogue::AddResidual) {
            float& stream = own_stream(job_, threads_.row)[output - own_.first];
            value = stream = as_stored(stream + value);
        } else if (shape_.epilogue != GemvEpilogue::Send) {
            value = activate(value, biases);
        }
        job_.outputs[id_].send(at, from_float<floatX>(value), tag);
    }

    const FusedJob& job_;
    const int id_;
    const GemvShape& shape_;
    const GemvTensors tensors_;
    const float* const row_scales_;
    const OutputRange own_;
    const SequenceThreads threads_;
    const GemvInput input_;
};

}  // namespace llmc::cuda
