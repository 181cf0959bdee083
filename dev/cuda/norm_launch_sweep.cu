// Times every launch shape of the shipped norm kernels: tuning by exhaustive search. The constants of
// llmc/cuda/layernorm/plan.h come from its tables.
#include <algorithm>
#include <cstdio>

#include "dev/cuda/harness/timing.h"
#include "llmc/base/floatx.h"
#include "llmc/cuda/layernorm/launchers.cuh"
#include "llmc/io/command_line.h"

namespace llmc::lab {
namespace {

using namespace cuda::norm;

struct Op {
    const char* name;
    NormKind kind;
    bool is_backward, is_fused;
    int passes() const { return is_backward ? 3 + is_fused : 2 + 2 * is_fused; }
};

constexpr Op kOps[] = {
    {"layer", NormKind::Layer, false, false},     {"rms", NormKind::Rms, false, false},
    {"add-layer", NormKind::Layer, false, true},  {"add-rms", NormKind::Rms, false, true},
    {"backward", NormKind::Layer, true, false},   {"add-backward", NormKind::Layer, true, true},
    {"rms-backward", NormKind::Rms, true, false},
};

struct Tensors {
    Tensors(Arrays& arrays, int64_t N, int64_t C)
        : inp(arrays.input("inp", kType, N * C)),
          other(arrays.input("residual or dout", kType, N * C)),
          sum(arrays.input("sum or dresidual", kType, N * C)),
          out(arrays.output("out or dinp", kType, N * C)),
          mean(arrays.input("mean", DType::FP32, N)),
          rstd(arrays.input("rstd", DType::FP32, N, {0.5f, 1})),
          params(arrays.parameter("weight and bias", kType, 2 * C)),
          sums(arrays.parameter("column sums", DType::FP32, kColumnSums * C)) {}

    static constexpr DType kType = dtype_of<floatX>;
    const Array &inp, &other, &sum, &out, &mean, &rstd, &params, &sums;
};

NormForward forward_call(const Op& op, const Tensors& t, int64_t N, int64_t C, int set) {
    NormForward a;
    a.kind = op.kind, a.dtype = a.param_dtype = Tensors::kType, a.C = C, a.layout = RowLayout::dense(N, C);
    a.inp = t.inp.at(set), a.weight = t.params.at(0), a.out = t.out.at(set);
    a.mean = t.mean.at<float>(set), a.rstd = t.rstd.at<float>(set);
    if (op.kind == NormKind::Layer) a.bias = t.params.at<floatX>(0) + C;
    if (op.is_fused) a.residual = t.other.at(set), a.sum = t.sum.at(set);
    return a;
}

NormBackward backward_call(const Op& op, const Tensors& t, int64_t N, int64_t C, int set) {
    NormBackward a;
    a.kind = op.kind, a.dtype = a.param_dtype = Tensors::kType, a.C = C, a.layout = RowLayout::dense(N, C);
    a.dout = t.other.at(set), a.inp = t.inp.at(set), a.weight = t.params.at(0), a.dinp = t.out.at(set);
    a.mean = t.mean.at<float>(set), a.rstd = t.rstd.at<float>(set);
    a.dweight = t.sums.at(0), a.dbias = op.kind == NormKind::Layer ? t.sums.at<float>(0) + C : nullptr;
    if (op.is_fused)
        a.dresidual = a.dinp = t.sum.at(set), a.dinp_sum = t.sums.at<float>(0) + 2 * C, a.accumulate = true;
    return a;
}

std::vector<RowSplit> splits(int64_t C, std::initializer_list<int> tiles, const Limits& limits) {
    std::vector<RowSplit> found;
    const int64_t packs = row_packs(C, Tensors::kType);
    for (int cluster = 1; cluster <= limits.max_cluster; cluster *= 2) {
        for (const int tile : tiles) {
            const RowSplit split = spread(packs, tile, cluster, limits.warp_size);
            const bool is_sensible = cluster == 1 || (packs >= 1024 && split.threads >= 128);
            if (split.packs == tile && split.threads <= kMaxThreads && is_sensible) found.push_back(split);
        }
    }
    return found;
}

struct Candidates {
    std::vector<std::string> labels;
    std::vector<Call> calls;

    void add(const char* kernel, const RowSplit& split, int block_rows, const std::string& more, Call call) {
        labels.push_back(
            format("%s %dx%dx%d r%d%s", kernel, split.cluster, split.threads, split.packs, block_rows, more.c_str()));
        calls.push_back(std::move(call));
    }
};

void add_forward(Candidates& all, const Op& op, const Tensors& t, int64_t N, int64_t C, const Limits& limits) {
    const auto add = [&](const char* kernel, ForwardPlan plan) {
        for (const int mib : {0, 3, 5, 7, 10}) {
            for (const int kib : {0, 48, 64, 96}) {
                if (kib > 0 && (!op.is_fused || mib == 0)) continue;
                plan.prefetch = plan_prefetch(C, Tensors::kType, 1 + op.is_fused, mib << 20);
                plan.shared_padding = occupancy_padding(plan.split, plan.block_rows, limits, kib << 10);
                all.add(kernel, plan.split, plan.block_rows, format(" k%d a%d", kib, mib),
                        [=, &t](int set, cudaStream_t stream) {
                            launch_forward<floatX>(forward_call(op, t, N, C, set), plan, limits, stream);
                        });
            }
        }
    };
    add("PLAN", plan_forward(forward_call(op, t, N, C, 0), limits));
    for (const RowSplit& split : splits(C, {1, 2, 3, 4, 8}, limits)) {
        const int thinnest = min_block_rows(split, limits);
        add("regs", {split, thinnest, ForwardKernel::Registers});
        if (split.cluster > 1) continue;
        if (N > 1 && split.threads <= 256) add("regs", {split, 2 * thinnest, ForwardKernel::Registers});
        if (N <= 1024 && fits_few_rows(split, limits)) add("few", {split, 1, ForwardKernel::FewRows});
    }
}

void add_backward(Candidates& all, const Op& op, const Tensors& t, int64_t N, int64_t C, const Limits& limits,
                  void* workspace) {
    const NormBackward shape = backward_call(op, t, N, C, 0);
    const auto add = [&](const char* kernel, BackwardPlan plan) {
        for (const int mib : {0, 2, 3, 5, 7}) {
            plan.prefetch = plan_prefetch(C, Tensors::kType, 2 + op.is_fused, mib << 20);
            const std::string more = format(" b%d s%d a%d", plan.partials, plan.stages, mib);
            all.add(kernel, plan.split, plan.block_rows, more, [=, &t](int set, cudaStream_t stream) {
                NormBackward a = backward_call(op, t, N, C, set);
                a.workspace = workspace;
                launch_backward<floatX>(a, plan, limits, stream);
            });
        }
    };
    add("PLAN", plan_backward(shape, limits));
    for (const RowSplit& split : splits(C, {1, 2, 3}, limits)) {
        for (const int resident : {1, 2, 4}) {
            const int fitting = max_backward_threads(split.packs) / resident / split.threads;
            if (fitting < min_block_rows(split, limits) || (split.cluster > 1 && fitting > 1)) continue;
            const auto partials =
                static_cast<int>(std::min<int64_t>(resident * limits.sm_count / split.cluster, ceil_div(N, fitting)));
            for (int stages = 1; stages <= kMaxStages; stages++) {
                const size_t shared =
                    stages * stage_bytes(shape, split, fitting) + reduction_bytes(split, fitting, limits);
                if (resident * (shared + 1024) <= limits.shared_bytes)
                    add("ring", {split, fitting, true, partials, stages});
            }
        }
    }
}

void sweep(const Op& op, int64_t N, int64_t C, bool warm, int repeats) {
    const Limits limits = current_limits();
    const auto bytes = static_cast<double>(op.passes() * N * C * sizeof(floatX));
    const int sets = warm ? 1 : cold_sets(bytes);
    Arrays arrays(sets);
    const Tensors tensors(arrays, N, C);
    Candidates all = {{"memcpy", "copy"}, copies(arrays, bytes)};
    if (op.is_backward) {
        void* workspace = arrays.workspace(sizeof(float) * kColumnSums * C * 8 * limits.sm_count).at(0);
        add_backward(all, op, tensors, N, C, limits, workspace);
    } else {
        add_forward(all, op, tensors, N, C, limits);
    }
    const std::vector<Timing> times = benchmark(all.calls, sets, bytes, repeats);
    std::printf("%s %lldx%lld %s", op.name, static_cast<long long>(N), static_cast<long long>(C),
                warm ? "warm" : "cold");
    for (size_t i = 0; i < times.size(); i++) {
        std::printf("%s%-30s %7.2f us %5.0f GB/s", i % 3 == 0 ? "\n  " : " | ", all.labels[i].c_str(),
                    times[i].microseconds, bytes / times[i].microseconds / 1e3);
    }
    std::puts("");
    std::fflush(stdout);
}

int run(const std::vector<std::string>& arguments) {
    std::vector<std::string> shapes, names;
    std::vector<Op> ops;
    bool warm = false;
    int repeats = 5;
    for (const Op& op : kOps) names.emplace_back(op.name);
    CommandLine flags(
        "usage: norm_launch_sweep NxC... [flags]\n\nA launch is shown as cluster x threads x packs, and then\n"
        "r: rows in a block, b: blocks, s: stages of the ring, k: the KiB of rows that cap an SM's occupancy,\n"
        "a: the L2 prefetch distance in MiB. PLAN is the split that plan.h chooses.");
    flags.positionals(shapes);
    flags.custom("--op", "NAME", "[add-]layer, [add-]rms or [add-|rms-]backward; may be repeated", "all",
                 [&](const auto& flag, const auto& name) { ops.push_back(kOps[parse_choice(flag, name, names)]); });
    flags.toggle("--warm", "use one set of arrays", warm);
    flags.integer("--repeats", "timed rounds", repeats, 1);
    if (!flags.parse(arguments)) return 0;
    if (shapes.empty()) fail("name a shape, such as 8192x768");
    if (ops.empty()) ops.assign(std::begin(kOps), std::end(kOps));
    for (const std::string& shape : shapes) {
        const size_t cross = shape.find('x');
        if (cross == std::string::npos) fail("%s: give NxC, such as 8192x768", shape.c_str());
        const int64_t N = parse_integer("N", shape.substr(0, cross), 1, INT32_MAX);
        const int64_t C = parse_integer("C", shape.substr(cross + 1), 8, INT32_MAX);
        if (C % 8 != 0) fail("%s: the packed kernels need a width that is a multiple of 8", shape.c_str());
        for (const Op& op : ops) sweep(op, N, C, warm, repeats);
    }
    return 0;
}

}  // namespace
}  // namespace llmc::lab

int main(int argc, char** argv) {
    return llmc::report_errors([&] { return llmc::lab::run({argv + 1, argv + argc}); });
}
