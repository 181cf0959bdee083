// The Mersenne Twister behind llm.c's initial weights and data order, and PyTorch's way of making normals from it.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

namespace llmc {

// The same numbers as std::mt19937, with the state in the open because checkpoints hold it.
struct Mt19937 {
    static constexpr int kWords = 624;
    std::array<uint32_t, kWords> words{};
    int drawn = kWords;  // how many of `words` are used up

    explicit Mt19937(uint32_t seed = 5489) {
        words[0] = seed;
        for (int i = 1; i < kWords; i++) words[i] = 1812433253u * (words[i - 1] ^ (words[i - 1] >> 30)) + i;
    }

    uint32_t next() {
        if (drawn == kWords) twist();
        return temper(words[drawn++]);
    }

    // Uniform in [0, 1), from the low 24 bits of one output each.
    void fill_uniform(float* values, int64_t count) {
        for (int64_t i = 0; i < count; i++) values[i] = static_cast<float>(next() & 0xffffffu) * 0x1p-24f;
    }

    template <class T>
    void shuffle(std::vector<T>& items) {
        for (size_t n = items.size(); n > 1; n--) std::swap(items[n - 1], items[next() % n]);
    }

  private:
    static uint32_t temper(uint32_t y) {
        y ^= y >> 11;
        y ^= (y << 7) & 0x9d2c5680u;
        y ^= (y << 15) & 0xefc60000u;
        return y ^ (y >> 18);
    }

    void twist() {
        constexpr int kReach = 397;
        const auto mix = [this](int i, int after, int far) {
            const uint32_t y = (words[i] & 0x80000000u) | (words[after] & 0x7fffffffu);
            words[i] = words[far] ^ (y >> 1) ^ (-(y & 1u) & 0x9908b0dfu);
        };
        for (int i = 0; i < kWords - kReach; i++) mix(i, i + 1, i + kReach);
        for (int i = kWords - kReach; i < kWords - 1; i++) mix(i, i + 1, i + kReach - kWords);
        mix(kWords - 1, 0, kReach - 1);
        drawn = 0;
    }
};

constexpr int kNormalGroup = 16;

// Box-Muller in place: each group of 16 uniforms becomes 16 normals. Groups are independent, so threads may share them.
inline void uniforms_to_normals(float* values, int64_t groups, float deviation) {
    constexpr int kHalf = kNormalGroup / 2;
    for (float* group = values; group < values + groups * kNormalGroup; group += kNormalGroup) {
        for (int j = 0; j < kHalf; j++) {
            const float radius = std::sqrt(-2.0f * std::log(1.0f - group[j] + 1e-12f));
            const auto angle = static_cast<float>(2 * M_PI * group[j + kHalf]);
            group[j] = radius * std::cos(angle) * deviation;
            group[j + kHalf] = radius * std::sin(angle) * deviation;
        }
    }
}

// PyTorch's CPU `normal_` for 16 values or more. `transform` is uniforms_to_normals, or a threaded form of it.
template <class Transform = decltype(&uniforms_to_normals)>
void fill_normal(float* values, int64_t count, float deviation, Mt19937& rng,
                 Transform transform = uniforms_to_normals) {
    rng.fill_uniform(values, count);
    transform(values, count / kNormalGroup, deviation);
    if (count % kNormalGroup == 0) return;
    // A ragged end is redone as one whole group of new draws.
    float last[kNormalGroup];
    rng.fill_uniform(last, kNormalGroup);
    uniforms_to_normals(last, 1, deviation);
    for (int i = 1; i <= kNormalGroup && i <= count; i++) values[count - i] = last[kNormalGroup - i];
}

}  // namespace llmc
