// GEMMs through cuBLASLt, with autotuning. It is column-major, so it is asked for out^T = b * a^T.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/cuda/common/gemm.h"
#include "llmc/cuda/common/launch_types.h"
#include "llmc/device.h"

namespace llmc::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;          // what cuBLAS asks for on Hopper
constexpr size_t kMaxPlans = 4096;                    // prompts bring a new shape for each length
constexpr int64_t kMinTunedTerms = int64_t{1} << 34;  // 50 us on an H100; less is too short to time singly

void check(cublasStatus_t status, const char* action) {
    if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed to %s: %s", action, cublasLtGetStatusString(status));
}

cudaDataType_t cublas_type(DType type) {
    return type == DType::FP32 ? CUDA_R_32F : type == DType::BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

cudaDataType_t cublas_type(const Operand& operand, DType type) {
    if (operand.fp8 == Fp8Format::None) return cublas_type(type);
    return operand.fp8 == Fp8Format::E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
}

// The largest power of two, up to 256, that divides an address.
uint32_t alignment(const void* address) {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | 256;
    return static_cast<uint32_t>(bits & -bits);
}

struct Call {
    const Gemm& gemm;
    cublasLtHandle_t handle;
    void* workspace;
    cudaStream_t stream;
};

// One shape's descriptors and algorithm. The bits are always those of the heuristic's first algorithm, so reruns and
// resumes do not depend on any timing.
class Plan {
  public:
    Plan(cublasLtHandle_t handle, const Gemm& p, bool tf32) {
        const cublasComputeType_t compute = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
        check(cublasLtMatmulDescInit(&operation_, compute, CUDA_R_32F), "describe a GEMM");
        set(CUBLASLT_MATMUL_DESC_TRANSA, p.b.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
        set(CUBLASLT_MATMUL_DESC_TRANSB, p.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
        if (p.sm_count > 0) set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t{p.sm_count});
        if (p.bias) {
            set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
            set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
        }
        // Fast accumulation keeps about 14 bits: enough for a bf16 result, and not for a weight gradient.
        if (p.is_fp8()) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{p.out_type != DType::FP32 && !p.long_sums});
        if (p.unscale) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.unscale);
        describe(b_, cublas_type(p.b, p.type), p.b.transposed ? p.N : p.K, p.b.transposed ? p.K : p.N, p.batch);
        describe(a_, cublas_type(p.a, p.type), p.a.transposed ? p.M : p.K, p.a.transposed ? p.K : p.M, p.batch);
        describe(out_, cublas_type(p.out_type), p.N, p.M, p.batch);

        cublasLtMatmulPreferenceOpaque_t preference;
        check(cublasLtMatmulPreferenceInit(&preference), "describe a GEMM");
        const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
            check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
                  "describe a GEMM");
        };
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.b.data));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.a.data));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
               alignment(p.alpha_beta.addend ? p.alpha_beta.addend : p.out));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(p.out));
        int found = 0;
        candidates_.resize(kCandidates);
        const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
            handle, &operation_, &b_, &a_, &out_, &out_, &preference, kCandidates, candidates_.data(), &found);
        candidates_.resize(
            status == CUBLAS_STATUS_SUCCESS && found > 0 && candidates_[0].state == CUBLAS_STATUS_SUCCESS ? found : 0);
    }

    bool run(const Call& call) {
        if (!candidates_.empty() && !run(candidates_[0], call)) candidates_.clear();
        return !candidates_.empty();
    }

    // Leaves one candidate: the fastest of those that use no split-K and have given the very bits of the first.
    void autotune(const Call& call, Fingerprint fingerprint) {
        if (candidates_.size() < 2) return;
        const std::optional<uint64_t> bits = bits_of(candidates_[0], call, fingerprint);
        std::vector<Candidate> alike = {candidates_[0]};
        for (size_t i = 1; bits && i < candidates_.size(); i++) {
            if (bits_of(candidates_[i], call, fingerprint) == bits) alike.push_back(candidates_[i]);
        }
        candidates_ = {alike[alike.size() > 1 ? fastest(alike, call) : 0]};
    }

  private:
    using Candidate = cublasLtMatmulHeuristicResult_t;
    static constexpr int kCandidates = 24;

    bool run(const Candidate& candidate, const Call& call) {
        const Gemm& p = call.gemm;
        if (p.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
        if (p.unscale) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.unscale);
        const AlphaBeta alpha_beta = p.applied_alpha_beta();
        const cublasStatus_t status =
            cublasLtMatmul(call.handle, &operation_, &alpha_beta.alpha, p.b.data, &b_, p.a.data, &a_, &alpha_beta.beta,
                           alpha_beta.addend ? alpha_beta.addend : p.out, &out_, p.out, &out_, &candidate.algo,
                           call.workspace, kWorkspaceBytes, call.stream);
        if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
        check(status, "multiply");
        return true;
    }

    // A hash of the candidate's result. None if it uses split-K, or cannot run.
    std::optional<uint64_t> bits_of(const Candidate& candidate, const Call& call, Fingerprint fingerprint) {
        int32_t splits = 0;
        size_t written = 0;
        cublasLtMatmulAlgoConfigGetAttribute(&candidate.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits, sizeof splits,
                                             &written);
        if (candidate.state != CUBLAS_STATUS_SUCCESS || splits != 1 || !run(candidate, call)) return std::nullopt;
        const Gemm& p = call.gemm;
        auto* total = static_cast<unsigned long long*>(call.workspace);
        uint64_t bits = 0;
        device::zero(total, sizeof bits);
        fingerprint(total, p.out, p.M * p.N * static_cast<int64_t>(size_of(p.out_type)) / 4, call.stream);
        device::download(&bits, total, sizeof bits);
        return bits;
    }

    // They take turns, since clocks drift with the power drawn. The first stays unless another is clearly faster.
    size_t fastest(const std::vector<Candidate>& alike, const Call& call) {
        constexpr size_t kRounds = 7;
        std::vector<cudaEvent_t> marks(kRounds * alike.size() + 1);
        for (size_t i = 0; i < marks.size(); i++) {
            run(alike[(i + alike.size() - 1) % alike.size()], call);
            cuda::check(cudaEventCreate(&marks[i]), "make an event");
            cuda::check(cudaEventRecord(marks[i], call.stream), "record an event");
        }
        device::synchronize();
        std::vector<float> totals(alike.size());
        for (size_t i = 0; i + 1 < marks.size(); i++) {
            float milliseconds = 0;
            cuda::check(cudaEventElapsedTime(&milliseconds, marks[i], marks[i + 1]), "read a time");
            totals[i % alike.size()] += milliseconds;
        }
        for (cudaEvent_t mark : marks) cudaEventDestroy(mark);
        totals[0] *= 0.98f;
        return std::min_element(totals.begin(), totals.end()) - totals.begin();
    }

    template <class Value>
    void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
        check(cublasLtMatmulDescSetAttribute(&operation_, attribute, &value, sizeof value), "describe a GEMM");
    }

    static void describe(cublasLtMatrixLayoutOpaque_t& layout, cudaDataType_t type, int64_t adjacent, int64_t strided,
                         int32_t batch) {
        check(cublasLtMatrixLayoutInit(&layout, type, adjacent, strided, adjacent), "describe a matrix");
        if (batch == 1) return;
        const auto state = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
            check(cublasLtMatrixLayoutSetAttribute(&layout, attribute, &value, sizeof value), "describe a batch");
        };
        state(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
        state(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, adjacent * strided);
    }

    cublasLtMatmulDescOpaque_t operation_;
    cublasLtMatrixLayoutOpaque_t a_, b_, out_;
    std::vector<Candidate> candidates_;  // the first is used; none if cuBLASLt declines
};

struct Library {
    cublasLtHandle_t handle = nullptr;
    void* workspace = device::allocate(kWorkspaceBytes);
    std::map<std::array<int64_t, 19>, Plan> plans;

    Library() { check(cublasLtCreate(&handle), "start"); }
};

}  // namespace

bool cublas_gemm(const Gemm& p, bool tf32, cudaStream_t stream, Fingerprint fingerprint) {
    if (p.bias && p.out_type != p.type) return false;  // it takes the bias in the output's type
    const bool rounds_twice = p.type != DType::FP32 && (!p.has_packed_rows() || alignment(p.bias) < 16);
    if (p.bias && rounds_twice) return false;
    tf32 = tf32 && p.type == DType::FP32;
    static Library* const library = new Library;  // outlives CUDA itself
    if (library->plans.size() > kMaxPlans) library->plans.clear();
    // All that the heuristic's choice depends on. Asking it for every call would slow the host.
    const std::array<int64_t, 19> key = {p.M,
                                         p.N,
                                         p.K,
                                         p.batch,
                                         static_cast<int>(p.type),
                                         static_cast<int>(p.out_type),
                                         p.a.transposed,
                                         static_cast<int>(p.a.fp8),
                                         p.unscale != nullptr,
                                         p.long_sums,
                                         p.sm_count,
                                         p.b.transposed,
                                         p.accumulate,
                                         tf32,
                                         alignment(p.a.data),
                                         alignment(p.b.data),
                                         alignment(p.out),
                                         p.alpha_beta.addend ? alignment(p.alpha_beta.addend) : 0,
                                         p.bias ? alignment(p.bias) : 0};
    Plan& plan = library->plans.try_emplace(key, library->handle, p, tf32).first->second;
    const Call call{p, library->handle, library->workspace, stream};
    // Autotuning runs a GEMM many times, so it must not be one that adds to its own output. The head's long sums in FP8
    // change their shape several times in a run, and their first algorithm is at 70% of an H200's peak as it is.
    const bool repeatable = p.batch == 1 && p.applied_alpha_beta().addend != p.out && alignment(p.out) >= 4;
    if (fingerprint && repeatable && !p.long_sums && p.M * p.N * p.K >= kMinTunedTerms)
        plan.autotune(call, fingerprint);
    return plan.run(call);
}

}  // namespace llmc::cuda
