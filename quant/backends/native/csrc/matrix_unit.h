// Instructions that multiply small int8 matrices. Their sums are those of int8_tile exactly, so no
// result depends on which of the two runs.
#pragma once

#include "tiles.h"

#if defined(__AMX_INT8__)
#include "simd/amx.h"
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "simd/i8mm.h"
#else

namespace warmserve {

constexpr int kMatrixRows = 0;

struct MatrixUnit {
  static bool suits(int) { return false; }
  void tile(const uint8_t*, int, int, const Panel&, const uint8_t*, Lookahead, Sums*) const {}
};

}  // namespace warmserve

#endif
