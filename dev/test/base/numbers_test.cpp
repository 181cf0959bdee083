// The base headers' arithmetic, against the standard library and the definitions.
#include <gtest/gtest.h>

#include <random>

#include "llmc/base/dtype.h"
#include "llmc/base/fastdiv.h"
#include "llmc/base/noise.h"
#include "llmc/base/rand.h"
#include "llmc/base/rows.h"
#include "llmc/ops/loss_scale.h"

namespace llmc {
namespace {

TEST(FastDiv, AgreesWithDivisionAndRemainder) {
    constexpr uint32_t kMax = 0x7fffffff;
    std::mt19937 rng(1);
    std::vector<uint32_t> divisors;
    for (uint32_t d = 1; d <= 1024; d++) divisors.push_back(d);
    for (int bit = 11; bit <= 31; bit++) {
        divisors.insert(divisors.end(), {(1u << bit) - 1, 1u << bit, (1u << (bit - 1)) + 1});
        for (int i = 0; i < 50; i++) divisors.push_back(1 + rng() % (1u << bit));
    }
    for (const uint32_t d : divisors) {
        const FastDiv by(d);
        const uint32_t last_multiple = kMax / d * d;
        std::vector<uint32_t> numerators = {0, 1, d - 1, d, d + 1, last_multiple - 1, last_multiple, kMax};
        for (int i = 0; i < 100; i++) numerators.push_back(rng() >> (1 + i % 31));
        for (const uint32_t n : numerators) {
            if (n > kMax) continue;
            ASSERT_EQ(by.quotient(n), n / d) << n << " / " << d;
            ASSERT_EQ(by.remainder(n), n % d) << n << " % " << d;
        }
    }
}

// The value of a 16-bit pattern with no sign, by the definition of the format.
double value_of(uint32_t bits, int fraction_bits, int bias) {
    const int exponent = static_cast<int>(bits >> fraction_bits), one = 1 << fraction_bits;
    return std::ldexp(bits % one + (exponent > 0 ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
}

template <class T>
void check_every_value(int fraction_bits, int bias, uint16_t infinity) {
    for (uint16_t bits = 0; bits < infinity; bits++) {
        const double low = value_of(bits, fraction_bits, bias), high = value_of(bits + 1, fraction_bits, bias);
        ASSERT_EQ(widen(T{bits}), low) << bits;
        ASSERT_EQ(widen(T{static_cast<uint16_t>(bits | 0x8000)}), -low) << bits;
        ASSERT_EQ(narrow<T>(static_cast<float>(-low)).bits, bits | 0x8000);
        const auto tie = static_cast<float>((low + high) / 2);
        ASSERT_EQ(narrow<T>(tie).bits, bits + bits % 2) << bits;
        ASSERT_EQ(narrow<T>(std::nextafter(tie, 0.0f)).bits, bits);
        ASSERT_EQ(narrow<T>(std::nextafter(tie, INFINITY)).bits, bits + 1);
    }
    EXPECT_EQ(widen(T{infinity}), INFINITY);
    EXPECT_EQ(narrow<T>(INFINITY).bits, infinity);
    for (const uint32_t nan : {0x7f800001u, 0x7fc00000u, 0xffffffffu}) {
        EXPECT_TRUE(std::isnan(widen(narrow<T>(bit_cast<float>(nan))))) << nan;
    }
}

TEST(DType, Bf16RoundsToNearestEvenEverywhere) { check_every_value<bf16>(7, 127, 0x7f80); }
TEST(DType, Fp16RoundsToNearestEvenEverywhere) { check_every_value<fp16>(10, 15, 0x7c00); }

TEST(DType, ConvertsArrays) {
    const float values[] = {1.0f, -2.5f, 257.0f};
    bf16 narrowed[3];
    fp16 halves[3];
    convert(narrowed, DType::BF16, values, DType::FP32, 3);
    convert(halves, DType::FP16, narrowed, DType::BF16, 3);
    EXPECT_EQ(widen(halves[1]), -2.5f);
    EXPECT_EQ(widen(halves[2]), 256.0f);
}

TEST(Noise, CoinsAreLlmcs) {
    uint64_t state = 1337;
    for (const double coin : {0.23031723499298096, 0.19051826000213623, 0.3108651638031006, 0.9026594758033752}) {
        EXPECT_EQ(random_coin(state), coin);
    }
}

TEST(Noise, StochasticRoundingIsUnbiasedAndKeepsExactValues) {
    constexpr int kDraws = 100000;
    const float quarter_of_a_step = -(1.0f + 0x1p-9f);
    int away = 0;
    for (int i = 0; i < kDraws; i++) {
        const float rounded = widen(round_stochastically<bf16>(quarter_of_a_step, 7, i));
        ASSERT_TRUE(rounded == -1.0f || rounded == -1.0f - 0x1p-7f);
        away += rounded != -1.0f;
        ASSERT_EQ(widen(round_stochastically<bf16>(1.5f, 7, i)), 1.5f);
    }
    EXPECT_NEAR(away, kDraws / 4.0, 4 * std::sqrt(kDraws * 3 / 16.0));
    EXPECT_NE(hash_noise(7, 5), hash_noise(7, 5 + (int64_t{1} << 32)));
}

TEST(Noise, StochasticRoundingToFp16IsUnbiasedOverItsWholeRange) {
    constexpr int kDraws = 64;
    for (const int sign : {0, 0x8000}) {
        int64_t away[2] = {}, draws[2] = {};  // of normal numbers, and of subnormal ones
        for (int bits = sign; bits < sign + 0x7bff; bits++) {
            const fp16 near{static_cast<uint16_t>(bits)}, far{static_cast<uint16_t>(bits + 1)};
            const float quarter_way = widen(near) + (widen(far) - widen(near)) / 4;
            ASSERT_EQ(round_stochastically<fp16>(widen(near), 7, bits).bits, bits);
            const bool subnormal = bits - sign < 0x400;
            for (int i = 0; i < (subnormal ? kDraws : 2); i++) {
                const int steps = round_stochastically<fp16>(quarter_way, 7, bits * kDraws + i).bits - bits;
                ASSERT_TRUE(steps == 0 || steps == 1) << bits;
                away[subnormal] += steps, draws[subnormal]++;
            }
        }
        for (const int i : {0, 1}) EXPECT_NEAR(away[i], draws[i] / 4.0, 4 * std::sqrt(draws[i] * 3 / 16.0));
    }
    EXPECT_TRUE(std::isnan(widen(round_stochastically<fp16>(NAN, 7, 0))));
    EXPECT_EQ(widen(round_stochastically<fp16>(-1e5f, 7, 0)), -INFINITY);
}

TEST(LossScale, StaysWithinItsBoundsAndBlamesOnlyGradients) {
    const StepTotals good{3, 1}, overflow{3, INFINITY}, bad_loss{NAN, NAN};
    const LossScaleRule rule{256, 2};
    LossScale scale{rule.initial};
    for (int step = 0; step < 100; step++) scale = scale.after(good, rule);
    EXPECT_EQ(scale.value, 32768);
    EXPECT_FALSE(scale.overflowed(bad_loss));
    EXPECT_EQ(scale.after(bad_loss, rule).value, 32768);
    EXPECT_EQ(scale.after(good, rule).after(overflow, rule).after(good, rule).value, 16384);  // the window starts anew
    int halvings = 0;
    for (; scale.overflowed(overflow) && halvings < 100; halvings++) scale = scale.after(overflow, rule);
    EXPECT_EQ(halvings, 23);  // and from then on the run counts as diverging
    EXPECT_FALSE(LossScale{}.overflowed(overflow));
    EXPECT_EQ(LossScale{}.after(good, rule).steps_held, 0);
}

TEST(Rand, IsTheStandardMersenneTwister) {
    for (const uint32_t seed : {0u, 42u, 0xffffffffu}) {
        Mt19937 ours(seed);
        std::mt19937 standard(seed);
        for (int i = 0; i < 2000; i++) ASSERT_EQ(ours.next(), standard()) << i;
    }
}

// torch.manual_seed(42); torch.empty(20).normal_(0, 0.5); torch.rand(1)
TEST(Rand, RaggedNormalFillIsPyTorchs) {
    Mt19937 rng(42);
    float values[20], next = 0;
    fill_normal(values, 20, 0.5f, rng);
    rng.fill_uniform(&next, 1);
    EXPECT_NEAR(values[0], 0.96345764, 1e-6);
    EXPECT_NEAR(values[3], -1.05276048, 1e-6);
    EXPECT_NEAR(values[4], -0.37906557, 1e-6);
    EXPECT_NEAR(values[19], -0.31079769, 1e-6);
    EXPECT_NEAR(next, 0.57792538, 1e-7);
}

TEST(Rand, FillOfFewerThanAGroupStaysInBounds) {
    Mt19937 rng(42);
    std::vector<float> values(5, 99.0f);
    fill_normal(&values[1], 3, 1.0f, rng);
    EXPECT_EQ(values[0], 99.0f);
    EXPECT_EQ(values[4], 99.0f);
    for (int i = 1; i <= 3; i++) EXPECT_LT(std::fabs(values[i]), 6);
}

TEST(Rows, CountRowsFastestAndSamplesSlowest) {
    const RowLayout layout{3, 4, 2, 10, 100, int64_t{1} << 33};
    int64_t n = 0;
    for (int64_t sample = 0; sample < 2; sample++) {
        for (int channel = 0; channel < 4; channel++) {
            for (int row = 0; row < 3; row++) EXPECT_EQ(layout.offset(n++), row * 10 + channel * 100 + (sample << 33));
        }
    }
    EXPECT_EQ(layout.count(), n);
    EXPECT_EQ(RowLayout::dense(1 << 22, 1024).offset(1 << 21), int64_t{1} << 31);
}

}  // namespace
}  // namespace llmc
