// What happens to a row on its way into a matmul: norm, rotation and quantization.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels.h"
#include "simd.h"

namespace warmserve {

constexpr int kGroupVectors = kRotationGroup / kLanes;
constexpr float kLeastPeak = 1e-30f;  // So that a row of zeros has a scale.

template <int kStride = 1>
[[gnu::always_inline]] inline Floats mix_lanes(Floats v) {
  if constexpr (kStride == kLanes) {
    return v;
  } else {
    const Floats signs = (lane_numbers() & kStride) != 0 ? splat(-1) : splat(1);
    return mix_lanes<2 * kStride>(fma(v, signs, swap_lanes<kStride>(v)));
  }
}

// The fast Walsh-Hadamard transform of one group, unscaled.
[[gnu::always_inline]] inline void mix(Floats (&group)[kGroupVectors]) {
  UNROLL for (Floats& v : group) v = mix_lanes(v);
  UNROLL for (int stage = 0; stage < std::countr_zero(unsigned{kGroupVectors}); ++stage) {
    const int stride = 1 << stage;
    UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      if (i & stride) continue;
      const Floats a = group[i], b = group[i + stride];
      group[i] = a + b;
      group[i + stride] = a - b;
    }
  }
}

// Rotates `depth` floats, and returns the largest magnitude, or NaN if one is not finite.
inline float rotate(const float* x, const float* factors, int depth, float* y) {
  Ints peak = {};  // Magnitudes order as their bits do, with NaN above them all.
  for (int at = 0; at < depth; at += kRotationGroup) {
    Floats group[kGroupVectors];
    UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      group[i] = load(x + at + i * kLanes) * load(factors + at + i * kLanes);
    }
    mix(group);
    UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      store(y + at + i * kLanes, group[i]);
      const Ints magnitude = Ints(abs(group[i]));
      peak = peak > magnitude ? peak : magnitude;
    }
  }
  return max_of(Floats(peak)) + sum_of(Floats(peak) * 0.0f);
}

inline void rotate_back(float* x, const float* factors, int depth) {
  for (int at = 0; at < depth; at += kRotationGroup) {
    Floats group[kGroupVectors];
    std::memcpy(group, x + at, sizeof group);
    mix(group);
    for (int i = 0; i < kGroupVectors; ++i) {
      store(x + at + i * kLanes, group[i] * load(factors + at + i * kLanes));
    }
  }
}

// Writes the bytes that dot4 takes, and returns their scale.
inline float quantize(const float* x, int depth, float peak, uint8_t* codes) {
  const float scale = std::max(peak, kLeastPeak) / kActivationLimit;
  const Floats inverse = splat(1 / scale);
  for (int at = 0; at < depth; at += kLanes) {
    const Floats rounded = fma(load(x + at), inverse, splat(kRounder + kActivationOffset));
    store_low_bytes(codes + at, Ints(rounded));
  }
  return scale;
}

// The sum of term(vector) over a row, in chains that are independent for speed.
template <typename Term>
float sum_over(const float* x, int width, Term term) {
  constexpr int kChains = 4;
  Floats sums[kChains] = {};
  int at = 0;
  for (; at + kChains * kLanes <= width; at += kChains * kLanes) {
    UNROLL for (int i = 0; i < kChains; ++i) sums[i] += term(load(x + at + i * kLanes));
  }
  for (; at < width; at += kLanes) {
    sums[0] += lane_numbers() < width - at ? term(load(x + at, width - at)) : Floats{};
  }
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void normalize_row(Norm norm, const float* x, const float* weight, const float* bias,
                          float eps, int width, float* y) {
  const float mean =
      norm == Norm::kLayer ? sum_over(x, width, [](Floats v) { return v; }) / width : 0;
  const float squares = sum_over(x, width, [mean](Floats v) { return (v - mean) * (v - mean); });
  const float inverse = 1 / std::sqrt(squares / width + eps);
  for (int at = 0; at < width; at += kLanes) {
    const int count = width - at;
    const Floats unit = (load(x + at, count) - mean) * inverse;
    const Floats shift = bias ? load(bias + at, count) : Floats{};
    store(y + at, fma(unit, load(weight + at, count), shift), count);
  }
}

}  // namespace warmserve
