// The MLP's activations, as the model and both back ends know them. It holds no floatX, so services may use it too.
//
// To add one, give it a value here. The compiler then asks for the rest: its traits and its case below, and one
// ActivationFunctor in each back end (llmc/activation.cuh and llmc/cpu/simd/elementwise.cpp). For a usual one that
// is `value` and `derivative`. The separate passes, the GEMM epilogues and the fused decoder are all written against
// those.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

// Gelu is the tanh form and maps H values to H, as does Relu2, which is max(x, 0)^2. SwiGlu maps 2H to H:
// silu(first half) * second half.
enum class Activation { Gelu, SwiGlu, Relu2 };

// With f the functor's `value`, a row of H outputs is f(x) of H inputs x. Traits give a `kind` and a `name` for
// --profile, and whichever of these differ.
struct UsualActivation {
    // The outputs are f(gate) * up, and the row of 2H inputs is all the gates and then all the ups.
    static constexpr bool gated = false;
    // f'(x) follows from f(x), so a GPU's backward pass reads the output, and the input need not be stored.
    static constexpr bool invertible = false;
    // In FP8 training, outputs are multiplied by this power of two before they are rounded to e4m3.
    static constexpr float fp8_scale = 1.0f;
};

template <Activation kKind>
struct ActivationTraits;

template <>
struct ActivationTraits<Activation::Gelu> : UsualActivation {
    static constexpr Activation kind = Activation::Gelu;
    static constexpr const char* name = "GELU";
};

template <>
struct ActivationTraits<Activation::SwiGlu> : UsualActivation {
    static constexpr Activation kind = Activation::SwiGlu;
    static constexpr const char* name = "SwiGLU";
    static constexpr bool gated = true;
};

template <>
struct ActivationTraits<Activation::Relu2> : UsualActivation {
    static constexpr Activation kind = Activation::Relu2;
    static constexpr const char* name = "squared ReLU";
    static constexpr bool invertible = true;
    // Unscaled, e4m3 would end at an input of 21. This makes it 84, and still resolves a new model's outputs to 5%.
    static constexpr float fp8_scale = 1.0f / 16;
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
        case Activation::Relu2: return body(ActivationTraits<Activation::Relu2>{});
    }
    __builtin_unreachable();
}

// Whether the MLP's first matrix has 2H rows, and not H.
inline bool is_gated(Activation activation) {
    return with_activation(activation, [](auto traits) { return decltype(traits)::gated; });
}

inline bool is_invertible(Activation activation) {
    return with_activation(activation, [](auto traits) { return decltype(traits)::invertible; });
}

inline float fp8_scale_of(Activation activation) {
    return with_activation(activation, [](auto traits) { return decltype(traits)::fp8_scale; });
}

}  // namespace llmc
