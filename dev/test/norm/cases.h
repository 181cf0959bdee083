// The table of norm cases that every back end runs. check.h runs one.
#pragma once

#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/norm.h"

namespace llmc::norm_test {

// What a case includes. A direction ignores what it has no use for.
enum Feature : unsigned {
    kWeight = 1u << 0,       // backward: weight and dweight
    kBias = 1u << 1,         // backward: dbias
    kResidual = 1u << 2,     // backward: dresidual
    kSum = 1u << 3,          // forward: sum; backward: dinp_sum
    kScale = 1u << 4,        // a scale other than 1
    kFloatParams = 1u << 5,  // param_dtype is FP32
    kFloatGrads = 1u << 6,   // grad_dtype is FP32
    kAccumulate = 1u << 7,
    kRope = 1u << 8,
    kPositions = 1u << 9,      // with kRope: explicit positions, three rows to a token
    kNoStatistics = 1u << 10,  // forward: mean and rstd are null
    kOverInput = 1u << 11,     // out is inp; dinp is dout
    kOverResidual = 1u << 12,  // sum is residual; dinp is dresidual
    kSumOverInput = 1u << 13,  // sum is inp
    kFrozenWeight = 1u << 14,  // backward: weight without dweight
    kAffine = kWeight | kBias,
    kFused = kAffine | kResidual | kSum,
};

enum class Values { Random, Offset, Large, Constant, Zero };

// The pointer that is moved one element off its alignment. Backward reads Residual as dresidual, Bias as dbias, Out as
// dinp and Sum as dinp_sum.
enum class Shifted { None, Inp, Residual, Weight, Bias, Out, Sum, Rope, Dout, Dweight };

struct Case {
    NormKind kind = NormKind::Layer;
    DType dtype = DType::FP32;
    int64_t C = 0;
    RowLayout layout;
    unsigned features = kAffine;
    Values values = Values::Random;
    Shifted shifted = Shifted::None;
    float eps = 1e-5f;

    bool has(unsigned feature) const { return (features & feature) != 0; }
    std::string name() const {
        const auto whole = [](int64_t x) { return static_cast<long long>(x); };
        return format("%s %s %lldx%lldx%lldx%lld strides %lld,%lld,%lld features %#x values %d shifted %d",
                      kind == NormKind::Layer ? "layer" : "rms", name_of(dtype), whole(layout.samples),
                      whole(layout.channels), whole(layout.rows), whole(C), whole(layout.sample_stride),
                      whole(layout.channel_stride), whole(layout.row_stride), features, static_cast<int>(values),
                      static_cast<int>(shifted));
    }
};

inline Case dense_case(NormKind kind, DType dtype, int64_t N, int64_t C, unsigned features = kAffine) {
    return {kind, dtype, C, RowLayout::dense(N, C), features};
}

// Every fused form and every allowed overlap.
inline constexpr unsigned kForms[] = {
    0,
    kWeight,
    kBias,
    kAffine | kNoStatistics | kFrozenWeight,
    kScale,
    kAffine | kScale | kFloatParams | kFloatGrads,
    kAffine | kOverInput | kAccumulate,
    kWeight | kResidual,
    kFused | kScale,
    kFused | kOverInput | kOverResidual | kFloatGrads | kAccumulate,
    kFused | kSumOverInput | kFloatParams,
    kWeight | kRope,
    kFused | kRope | kPositions | kScale | kOverInput,
};

// Small enough for an emulated GPU: tails, forms, strides, alignment and hard values.
inline std::vector<Case> small_cases(NormKind kind, DType dtype) {
    std::vector<Case> cases;
    const auto add = [&](int64_t N, int64_t C, unsigned features) -> Case& {
        return cases.emplace_back(dense_case(kind, dtype, N, C, features));
    };
    add(0, 64, kFused);
    for (const int64_t N : {1, 7, 9}) {
        for (const int64_t C : {1, 31, 33, 1600}) add(N, C, N == 7 ? kFused : kAffine);
    }
    for (const int64_t C : {2, 8, 16, 63, 64, 65, 128, 256, 768, 770, 1024, 2816, 3584, 4096, 4099}) add(3, C, kFused);
    add(131, 40, kFused);
    for (const unsigned form : kForms) {
        for (const int64_t C : {70, 272}) add(6, C, form);
    }
    for (const RowLayout& layout :
         {RowLayout{3, 1, 1, 769, 0, 0}, RowLayout{3, 1, 1, 0, 0, 0}, RowLayout{2, 3, 2, 400, 136, 1024},
          RowLayout{2, 3, 2, 128, 257, 1024}, RowLayout{2, 3, 2, 128, 256, 1025}, RowLayout{1, 2, 3, 7, 128, 512}}) {
        add(0, 128, kFused).layout = layout;
    }
    for (int pointer = 1; pointer <= static_cast<int>(Shifted::Dweight); pointer++) {
        const auto shifted = static_cast<Shifted>(pointer);
        add(3, 128, shifted == Shifted::Rope ? kFused | kRope : kFused).shifted = shifted;
    }
    for (const int64_t C : {4, 768}) {
        if (dtype == DType::FP32) add(2, C, kAffine).values = Values::Offset;
        add(2, C, kWeight).values = Values::Large;
        for (const Values values : {Values::Constant, Values::Zero}) {
            Case& flat = add(2, C, kAffine);
            flat.values = values;
            flat.eps = dtype == DType::FP16 ? 1e-6f : 1e-12f;  // with less, dinp is beyond fp16's range
        }
    }
    return cases;
}

// Wide rows and many rows.
inline std::vector<Case> large_cases(NormKind kind, DType dtype) {
    std::vector<Case> cases;
    for (const int64_t C : {8192, 12288, 16384, 32768, 50257, 65536, 262144}) {
        cases.push_back(dense_case(kind, dtype, 2, C, kFused));
    }
    cases.push_back(dense_case(kind, dtype, 2, 40000, kFused | kRope | kOverInput | kOverResidual));
    for (const int64_t N : {65535, 65536, 65537}) cases.push_back(dense_case(kind, dtype, N, 4, kAffine | kFloatGrads));
    cases.push_back(dense_case(kind, dtype, 600, 768, kFused | kFloatGrads | kAccumulate));
    return cases;
}

}  // namespace llmc::norm_test
