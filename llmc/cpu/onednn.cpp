// One block of a GEMM by oneDNN 2 or 3, on the calling thread alone. The library is optional: it serves only processors
// without AVX2, and in a build that lacks it those use our portable kernels.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "llmc/base/error.h"
#include "llmc/cpu/gemm.h"

#ifdef LLMC_HAS_ONEDNN
#include <dnnl.h>
#endif

namespace llmc::cpu {

#ifdef LLMC_HAS_ONEDNN

namespace {

constexpr bool kHasOneDnn = true;

// oneDNN brings its own OpenMP runtime, whether or not we were built with one.
void keep_onednn_on_this_thread() {
    static const auto set_threads = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
    if (set_threads != nullptr) set_threads(1);
}

}  // namespace

std::string onednn_version() {
    const dnnl_version_t* version = dnnl_version();
    return format("%d.%d.%d", version->major, version->minor, version->patch);
}

void onednn_block(const Gemm& gemm, const Block& block) {
    keep_onednn_on_this_thread();
    const Operand &a = gemm.a, &b = gemm.b;
    float* c = gemm.c + block.row * gemm.N + block.col;
    if (gemm.bias != nullptr) {
        for (int r = 0; r < block.rows; r++) std::copy_n(gemm.bias + block.col, block.cols, c + r * gemm.N);
    }
    const dnnl_status_t status =
        dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', block.rows, block.cols, gemm.K, 1.0f,
                   a.data + block.row * (a.transposed ? 1 : gemm.K), a.transposed ? gemm.M : gemm.K,
                   b.data + block.col * (b.transposed ? gemm.K : 1), b.transposed ? gemm.K : gemm.N,
                   gemm.bias != nullptr || gemm.accumulate ? 1.0f : 0.0f, c, gemm.N);
    if (status != dnnl_success) fail("oneDNN's GEMM failed with status %d", static_cast<int>(status));
}

#else

namespace {

constexpr bool kHasOneDnn = false;

}  // namespace

std::string onednn_version() { return "none"; }
void onednn_block(const Gemm&, const Block&) { fail("this build has no oneDNN"); }

#endif

bool uses_onednn() {
    const char* wanted = std::getenv("LLMX_MATMUL");
    if (wanted == nullptr || *wanted == '\0') return kHasOneDnn && active_isa() == Isa::Portable;
    if (std::strcmp(wanted, "llmx") == 0) return false;
    if (std::strcmp(wanted, "onednn") != 0)
        fail("LLMX_MATMUL=%s is not a matrix library: choose llmx or onednn", wanted);
    if (!kHasOneDnn)
        fail("LLMX_MATMUL=onednn, but this build has no oneDNN. Unset it, or install oneDNN and build again");
    return true;
}

}  // namespace llmc::cpu
