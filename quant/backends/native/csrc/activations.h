#pragma once

#include "kernels.h"
#include "simd.h"

namespace warmserve {

// x * sigmoid(of)
inline Floats times_sigmoid(Floats x, Floats of) { return x / (1.0f + exp(-of)); }

// The normal distribution's tail is from Abramowitz and Stegun, 26.2.17: within 1e-7.
inline Floats gelu(Floats x) {
  constexpr float kDensityAtZero = 0.3989422804f;
  const Floats magnitude = abs(x);
  const Floats t = 1.0f / fma(magnitude, splat(0.2316419f), splat(1));
  Floats series = splat(kDensityAtZero * 1.330274429f);
  series = fma(series, t, splat(kDensityAtZero * -1.821255978f));
  series = fma(series, t, splat(kDensityAtZero * 1.781477937f));
  series = fma(series, t, splat(kDensityAtZero * -0.356563782f));
  series = fma(series, t, splat(kDensityAtZero * 0.319381530f));
  // Held above the denormals, which cost some CPUs a hundred cycles each.
  const Floats tail = series * t * exp(max(splat(-60), x * x * -0.5f));
  return fma(-magnitude, tail, max(Floats{}, x));
}

template <Activation kActivation>
Floats activate(Floats x) {
  switch (kActivation) {
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:  // 1 + tanh(u) is 2 sigmoid(2u).
      return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
    case Activation::kQuickGelu:
      return times_sigmoid(x, x * 1.702f);
    case Activation::kRelu:
      return max(Floats{}, x);
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kNone:
      break;
  }
  return x;
}

}  // namespace warmserve
