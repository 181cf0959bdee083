// Does it pay to normalise each block of rows straight after its (C,C) projection, while the block is in the cache?
#include "dev/cpu/harness.h"
#include "dev/test/norm/reference.h"
#include "llmc/cpu/gemm.h"
#include "llmc/cpu/norm.h"
#include "llmc/cpu/threads.h"

namespace llmc::lab {
namespace {

// sum = inp * matrix^T + residual, and out = LayerNorm(sum).
struct Problem {
    Shape shape;
    Operand inp, residual, sum, out, matrix, weight;

    Problem(const Shape& s, int64_t copies)
        : shape(s),
          inp(s, copies),
          residual(s, copies),
          sum(s, copies),
          out(s, copies),
          matrix({s.C, s.C, s.dtype}, 1),
          weight({1, s.C, s.dtype}, 1) {}

    float* row(const Operand& operand, int64_t call, int64_t n) const {
        return static_cast<float*>(operand.at(call)) + n * shape.C;
    }

    // Into `out`. Inside a parallel loop, this and the norm stay on the calling thread.
    void project(int64_t call, int64_t begin, int64_t end) const {
        cpu::run_gemm({row(out, call, begin),
                       {row(inp, call, begin), false},
                       {row(matrix, 0, 0), true},
                       end - begin,
                       shape.C,
                       shape.C});
    }

    NormForward norm(int64_t call, int64_t begin, int64_t end) const {
        NormForward args;
        args.C = shape.C;
        args.layout = RowLayout::dense(end - begin, shape.C);
        args.inp = args.out = row(out, call, begin);
        args.residual = row(residual, call, begin);
        args.sum = row(sum, call, begin);
        args.weight = args.bias = weight.at(0);
        return args;
    }

    void run(int64_t call, int64_t block_rows) const {
        cpu::parallel_chunks(shape.N, block_rows, [&](int64_t begin, int64_t end) {
            project(call, begin, end);
            cpu::norm_forward(norm(call, begin, end));
        });
    }

    // The op suite checks the GEMM itself. Its bits do not depend on the blocks.
    std::string check(int64_t block_rows) const {
        project(0, 0, shape.N);
        const norm_test::ForwardReference want = norm_test::reference_forward(norm(0, 0, shape.N));
        for (const Operand* output : {&sum, &out}) std::memset(output->at(0), 0xff, shape.N * shape.C * sizeof(float));
        run(0, block_rows);
        return want.sum.mismatch("sum", sum.at(0), DType::FP32) + want.out.mismatch("out", out.at(0), DType::FP32);
    }
};

std::vector<Candidate> candidates(const Shape& shape, int64_t copies) {
    if (shape.dtype != DType::FP32) fail("--precision: the CPU multiplies matrices in fp32 alone");
    const Problem problem(shape, copies);
    std::vector<Candidate> all{
        {0, cpu::best_isa(), "the GEMM alone", nullptr, [=](int64_t call) { problem.project(call, 0, shape.N); }}};
    const auto add = [&](int64_t rows, const std::string& idea) {
        all.push_back({static_cast<int>(all.size()), cpu::best_isa(), idea, [=] { return problem.check(rows); },
                       [=](int64_t call) { problem.run(call, rows); }});
    };
    add(shape.N, "shipped: the whole GEMM, then add + norm");
    for (const int rows : {8 * cpu::kTileRows, 22 * cpu::kTileRows, 44 * cpu::kTileRows}) {
        add(rows, format("fused in blocks of %d rows", rows));
    }
    return all;
}

}  // namespace
}  // namespace llmc::lab

int main(int argc, char** argv) {
    return llmc::lab::run_benchmark(
        {"matmul + residual + LayerNorm", 4, llmc::lab::candidates, "256x768,4096x768,16384x128"}, argc, argv);
}
