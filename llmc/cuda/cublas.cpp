// Matrix products through cuBLASLt. It is column-major, so it is asked for out^T = b * a^T.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>

#include "llmc/cuda/product.h"
#include "llmc/device.h"
#include "llmc/error.h"

namespace llmc::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;  // what cuBLAS asks for on Hopper
constexpr size_t kMaxPlans = 4096;            // prompts bring a new shape for each length

void check(cublasStatus_t status, const char* action) {
    if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed to %s: %s", action, cublasLtGetStatusString(status));
}

cudaDataType_t cublas_type(DType type) {
    return type == DType::FP32 ? CUDA_R_32F : type == DType::BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

cudaDataType_t cublas_type(const Factor& factor, DType type) {
    if (factor.fp8 == Fp8Format::None) return cublas_type(type);
    return factor.fp8 == Fp8Format::E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
}

// The largest power of two, up to 256, that divides an address.
uint32_t alignment(const void* address) {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | 256;
    return static_cast<uint32_t>(bits & -bits);
}

// The algorithm is the heuristic's first, never one picked by timing: that could change the bits between runs.
class Plan {
  public:
    Plan(cublasLtHandle_t handle, const Product& p, bool tf32) {
        const cublasComputeType_t compute = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
        check(cublasLtMatmulDescInit(&operation_, compute, CUDA_R_32F), "describe a product");
        set(CUBLASLT_MATMUL_DESC_TRANSA, p.b.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
        set(CUBLASLT_MATMUL_DESC_TRANSB, p.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
        if (p.bias) {
            set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
            set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
        }
        // Fast sums keep about 14 bits: enough for a bf16 result, and not for a weight gradient.
        if (p.is_fp8()) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{p.out_type != DType::FP32});
        if (p.unscale) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.unscale);
        describe(b_, cublas_type(p.b, p.type), p.b.transposed ? p.N : p.K, p.b.transposed ? p.K : p.N, p.batch);
        describe(a_, cublas_type(p.a, p.type), p.a.transposed ? p.M : p.K, p.a.transposed ? p.K : p.M, p.batch);
        describe(out_, cublas_type(p.out_type), p.N, p.M, p.batch);

        cublasLtMatmulPreferenceOpaque_t preference;
        check(cublasLtMatmulPreferenceInit(&preference), "describe a product");
        const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
            check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
                  "describe a product");
        };
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.b.data));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.a.data));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(p.blend.addend ? p.blend.addend : p.out));
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(p.out));
        int found = 0;
        const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle, &operation_, &b_, &a_, &out_, &out_,
                                                                     &preference, 1, &choice_, &found);
        usable_ = status == CUBLAS_STATUS_SUCCESS && found > 0 && choice_.state == CUBLAS_STATUS_SUCCESS;
    }

    bool run(cublasLtHandle_t handle, const Product& p, void* workspace, cudaStream_t stream) {
        if (!usable_) return false;
        if (p.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
        if (p.unscale) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.unscale);
        const Blend blend = p.applied_blend();
        const cublasStatus_t status = cublasLtMatmul(handle, &operation_, &blend.scale, p.b.data, &b_, p.a.data, &a_,
                                                     &blend.addend_scale, blend.addend ? blend.addend : p.out, &out_,
                                                     p.out, &out_, &choice_.algo, workspace, kWorkspaceBytes, stream);
        if (status == CUBLAS_STATUS_NOT_SUPPORTED) return usable_ = false;
        check(status, "multiply");
        return true;
    }

  private:
    template <class Value>
    void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
        check(cublasLtMatmulDescSetAttribute(&operation_, attribute, &value, sizeof value), "describe a product");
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
    cublasLtMatmulHeuristicResult_t choice_{};
    bool usable_;
};

struct Library {
    cublasLtHandle_t handle = nullptr;
    void* workspace = device::allocate(kWorkspaceBytes);
    std::map<std::array<int64_t, 17>, Plan> plans;

    Library() { check(cublasLtCreate(&handle), "start"); }
};

}  // namespace

bool cublas_product(const Product& p, bool tf32, cudaStream_t stream) {
    if (p.bias && p.out_type != p.type) return false;  // it takes the bias in the output's type
    const bool rounds_twice = p.type != DType::FP32 && (!p.has_packed_rows() || alignment(p.bias) < 16);
    if (p.bias && rounds_twice) return false;
    tf32 = tf32 && p.type == DType::FP32;
    static Library* const library = new Library;  // outlives CUDA itself
    if (library->plans.size() > kMaxPlans) library->plans.clear();
    const std::array<int64_t, 17> key = {p.M,
                                         p.N,
                                         p.K,
                                         p.batch,
                                         static_cast<int>(p.type),
                                         static_cast<int>(p.out_type),
                                         p.a.transposed,
                                         static_cast<int>(p.a.fp8),
                                         p.unscale != nullptr,
                                         p.b.transposed,
                                         p.accumulate,
                                         tf32,
                                         alignment(p.a.data),
                                         alignment(p.b.data),
                                         alignment(p.out),
                                         alignment(p.blend.addend),
                                         p.bias ? alignment(p.bias) : 0};
    Plan& plan = library->plans.try_emplace(key, library->handle, p, tf32).first->second;
    return plan.run(library->handle, p, library->workspace, stream);
}

}  // namespace llmc::cuda
