#pragma once

#include "kernels.h"
#include "simd.h"

namespace warmserve {

// x * sigmoid(of)
inline Floats times_sigmoid(Floats x, Floats of) {
  constexpr float kSaturated = 100;
  return x / (1.0f + exp2(min(splat(kSaturated), max(splat(-kSaturated), of * -kLog2E))));
}

// Within 1e-6. The polynomial is a minimax fit to log2 of the normal distribution's tail.
inline Floats gelu(Floats x) {
  const Floats magnitude = min(abs(x), splat(6));
  const Floats tail = exp2(polynomial(magnitude, {-0.00048754484f, 0.00719377653f, -0.0521300999f,
                                                  -0.459621816f, -1.15098148f, -1.00000519f}));
  return fma(-magnitude, tail, max(Floats{}, x));
}

// cap * tanh(x / cap), by tanh(u) = 2 sigmoid(2u) - 1.
inline Floats soft_capped(Floats x, float cap) {
  return times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap;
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
