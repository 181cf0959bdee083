// The host's side of the fused decoder: its tables, the buffers between its phases, and its launches.
#pragma once

#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/decode/fused_kernel.cuh"
#include "llmc/ops/memory.h"

namespace llmc::cuda {

template <class Stopwatch = NoStopwatch>
class PersistentDecoder : public FusedDecoder {
  public:
    // The network must be fusable.
    PersistentDecoder(const NetworkWeights& net, const std::vector<KvCache>& caches, const FusedTuning& tuning = {},
                      Stopwatch stopwatch = {})
        : stopwatch_(stopwatch) {
        for (int N = 1; N <= kFusedMaxRows; N++) {
            const std::optional<FusedPlan> plan = plan_fused(net, N, device_limits(), tuning);
            if (!plan) break;
            plans_.push_back(*plan);
        }
        if (plans_.empty()) return;
        describe(net, caches);
        buffer_bytes_ = Arena::measure([&](Arena& arena) { lay_out_buffers(arena); });
        buffers_.allocate([&](Arena& arena) { lay_out_buffers(arena); });
    }

    int max_rows() const override { return static_cast<int>(plans_.size()); }

    // Each sequence adds to the time that a block takes to receive its inputs, by their widths, while the ordinary ops
    // pay for their kernels' starts whatever the rows. More sequences also leave less shared memory for the ring. The
    // constants are fitted to GPT-2 124M and Llama 1B on an H200, as itself, as an A100 and as an RTX 4090.
    int fastest_rows() const override {
        constexpr int kLeastSlots = 4, kOnePass = 4;  // an mma.sync takes four sequences, so a fifth needs another
        int inputs = 0;
        for (int id = 0; id < kGemvsPerLayer; id++) inputs += plans_[0].gemvs[id].packets * x128::size;
        // The ops are at their fastest only with Hopper's skinny GEMM. Times are nanoseconds for each layer.
        const bool by_wgmma = device_limits().arch == 90 && dtype_of<floatX> == DType::BF16 && !job_.row_scales;
        const double of_row = 650 + 0.22 * inputs, of_starts = by_wgmma ? 10e3 : 22e3;
        const auto wins = [&](int rows) {
            if (plans_[rows - 1].slots < kLeastSlots || (by_wgmma && rows > kOnePass)) return false;
            return of_row * (rows - 1) * (rows > kOnePass ? 1.6 : 1) <= of_starts;
        };
        int rows = 0;
        while (rows < max_rows() && wins(rows + 1)) rows++;
        return rows;
    }

    void extend(const DecodeRows& rows, float* logits, int steps) override {
        constexpr int kStepsPerLaunch = 64;  // a display's watchdog ends a kernel that runs for seconds
        if (rows.N < 1 || rows.N > max_rows()) fail("the fused decoder takes 1 to %d rows, not %d", max_rows(), rows.N);
        job_.plan = plans_[rows.N - 1];
        job_.rows = rows;
        job_.logits = logits;
        Launch how{dim3(device_limits().sm_count), dim3(job_.plan.threads(device_limits())),
                   static_cast<size_t>(job_.plan.shared_bytes), stream()};
        how.cooperative = true;
        for (int done = 0; done < steps; done += kStepsPerLaunch) {
            job_.steps = std::min(kStepsPerLaunch, steps - done);
            device::zero(job_.arrivals.count, buffer_bytes_);
            const bool general = job_.row_scales || job_.paged;
            launch(general ? fused_decode_kernel<true, Stopwatch> : fused_decode_kernel<false, Stopwatch>, how, job_,
                   stopwatch_);
        }
    }

  private:
    template <class T>
    static device::Array<T> on_device(const std::vector<T>& values) {
        device::Array<T> array = device::make_array<T>(values.size());
        device::upload(array.get(), values.data(), values.size() * sizeof(T));
        return array;
    }

    void describe(const NetworkWeights& net, const std::vector<KvCache>& caches) {
        std::vector<GemvTensors> tensors;
        std::vector<const float*> row_scales;
        const auto add = [&](const Linear& linear, const NormWeights& norm) {
            row_scales.push_back(rows_of(linear).row_scales);
            tensors.push_back({rows_of(linear).packets, linear.bias, norm.weight, norm.bias});
        };
        std::vector<LayerAttention> layers;
        for (const BlockWeights& block : net.blocks) {
            layers.push_back({block.qk_gains, block.value_table, block.window, block.shifts_keys});
            add(block.qkv, block.ln1);
            add(block.attproj, {});
            add(block.fc, block.ln2);
            add(block.fcproj, {});
        }
        add(net.head, net.lnf);
        job_.tensors = (tensors_ = on_device(tensors)).get();
        if (net.head.packed || net.blocks[0].qkv.packed) job_.row_scales = (row_scales_ = on_device(row_scales)).get();
        job_.caches = (caches_ = on_device(caches)).get();
        job_.L = static_cast<int>(net.blocks.size());
        job_.C = net.C;
        job_.V = net.V;
        job_.norm = net.lnf.spec;
        job_.activation = net.activation;
        job_.per_channel = 1.0f / static_cast<float>(net.C);
        job_.heads = net.heads;
        job_.head_shape = HeadShape(net.heads.HS);
        job_.group = FastDiv(net.heads.group());
        job_.head_count = FastDiv(net.heads.NH);
        job_.rope_table = net.rope_table;
        job_.qk_norm = net.qk_norm != QkNorm::None;
        job_.paged = caches[0].page_table != nullptr;
        job_.embedding_norm = net.embedding_norm;
        job_.logit_cap = net.logit_cap;
        job_.document_opener = net.document_opener;
        const auto is_special = [](const LayerAttention& layer) {
            return layer.qk_gains || layer.value_table || layer.window != kNoWindow || layer.shifts_keys;
        };
        if (std::any_of(layers.begin(), layers.end(), is_special)) job_.layers = (layers_ = on_device(layers)).get();
        job_.wte = net.wte;
        job_.wpe = net.wpe;
    }

    // Connects the phases. The residual stream has one buffer, which the two GEMVs that add to it fill and the three
    // that norm it read. `arrivals` comes first, and so marks the start of all that a launch clears.
    void lay_out_buffers(Arena& arena) {
        const FusedPlan& plan = plans_[0];
        const auto vectors = [&](int64_t width) {
            return LLBuffer<floatX>{arena.take<LLBuffer<floatX>::Word>(max_rows() * width)};
        };
        job_.arrivals = {arena.take<uint32_t>(1)};
        job_.sampler_states = arena.take<SplitSamplerState>(max_rows());
        job_.inputs[kQkv] = job_.inputs[kFc] = job_.inputs[kHead] = vectors(job_.C);
        job_.outputs[kAttProj] = job_.outputs[kFcProj] = job_.inputs[kQkv];
        job_.outputs[kQkv] = vectors(job_.heads.qkv_width());
        job_.inputs[kAttProj] = vectors(job_.heads.out_width());
        job_.inputs[kFcProj] = job_.outputs[kFc] = vectors(plan.gemvs[kFc].outputs);
        const int64_t partials = int64_t{max_rows()} * job_.heads.NH * plan.max_splits;
        job_.split_partials = {arena.take<LLBuffer<float>::Word>(partials * job_.head_shape.partial_floats())};
    }

    std::vector<FusedPlan> plans_;  // for 1, 2, ... rows
    FusedJob job_{};
    Stopwatch stopwatch_;
    device::Array<GemvTensors> tensors_;
    device::Array<const float*> row_scales_;
    device::Array<KvCache> caches_;
    device::Array<LayerAttention> layers_;
    Arena buffers_;
    size_t buffer_bytes_ = 0;
};

}  // namespace llmc::cuda
