// The MLP's activations, as the model and both back ends know them. It holds no floatX, so services may use it too.
//
// To add one, give it a value here. The compiler then asks for the rest: its traits and its case below, and one
// ActivationFunctor in each back end (llmc/activation.cuh and llmc/cpu/simd/elementwise.cpp). For an ungated one that
// is `value` and `derivative`. The separate passes, the GEMM epilogues and the fused decoder are all written against
// those.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

// Gelu is the tanh form and maps H values to H. SwiGlu maps 2H to H: silu(first half) * second half.
enum class Activation { Gelu, SwiGlu };

// With f the functor's `value`, a row of H outputs is f(x) of H inputs x. If `gated`, it is f(gate) * up, and the row
// of 2H inputs is all the gates and then all the ups. `name` is for --profile.
template <Activation kKind>
struct ActivationTraits;

template <>
struct ActivationTraits<Activation::Gelu> {
    static constexpr Activation kind = Activation::Gelu;
    static constexpr bool gated = false;
    static constexpr const char* name = "GELU";
};

template <>
struct ActivationTraits<Activation::SwiGlu> {
    static constexpr Activation kind = Activation::SwiGlu;
    static constexpr bool gated = true;
    static constexpr const char* name = "SwiGLU";
};

// Turns a run-time value into a type: returns body(ActivationTraits<activation>{}). Nothing else in a back end branches
// on an Activation, and this switch has no default, so a value that is left out of it does not compile.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `body` is host code in a launcher, and device code in a kernel
#endif
template <class Body>
LLMC_HOST_DEVICE auto with_activation(Activation activation, Body body) {
    switch (activation) {
        case Activation::Gelu: return body(ActivationTraits<Activation::Gelu>{});
        case Activation::SwiGlu: return body(ActivationTraits<Activation::SwiGlu>{});
    }
    __builtin_unreachable();
}

// Whether the MLP's first matrix has 2H rows, and not H.
inline bool is_gated(Activation activation) {
    return with_activation(activation, [](auto traits) { return decltype(traits)::gated; });
}

}  // namespace llmc
