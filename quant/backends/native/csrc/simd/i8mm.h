// The matrix tile of Arm with i8mm: Neoverse V1 and N2, Graviton 3, Apple M2 and later. All else
// there is neon.h.
//
// smmla multiplies two rows by two columns over eight channels, which is twice the work of sdot.
// Zipping two quads of a panel gives such columns, so the panel needs no repacking.
#pragma once

#include <arm_neon.h>

#include "../tiles.h"

namespace warmserve {

constexpr int kMatrixRows = 6;

class MatrixUnit {
 public:
  // Two rows would not repay the zips.
  static bool suits(int rows) { return rows > 2; }

  // As int8_tile. It reads and writes whole pairs of rows.
  void tile(const uint8_t* x, int rows, int depth, const Panel& panel, const uint8_t* weights,
            Lookahead ahead, Sums* out) const {
    with_constant<kMatrixRows / 2>(ceil_div(rows, 2), [&](auto pairs) {
      multiply<pairs>(x, depth, panel, weights, ahead, out);
    });
  }

 private:
  template <int kPairs>
  [[gnu::noinline]] static void multiply(const uint8_t* x, int depth, const Panel& panel,
                                         const uint8_t* weights, Lookahead ahead, Sums* out) {
    // Each holds two columns of a pair's first row, then of its second.
    int32x4_t left[kPairs][kTileVectors] = {}, right[kPairs][kTileVectors] = {};
    for (const uint8_t* end = x + depth; x < end; x += 8, weights += 2 * kQuadBytes) {
      if ((end - x) % Lookahead::kChannels == 0) ahead.advance();
      int8x16_t pairs[kPairs];
      UNROLL for (int p = 0; p < kPairs; ++p) {
        const uint8_t* row = x + 2 * p * depth;
        pairs[p] = vcombine_s8(load_as<int8x8_t>(row), load_as<int8x8_t>(row + depth));
      }
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const auto first = load_as<int32x4_t>(weights + v * sizeof(Ints));
        const auto second = load_as<int32x4_t>(weights + kQuadBytes + v * sizeof(Ints));
        UNROLL for (int p = 0; p < kPairs; ++p) {
          left[p][v] = vmmlaq_s32(left[p][v], pairs[p], int8x16_t(vzip1q_s32(first, second)));
          right[p][v] = vmmlaq_s32(right[p][v], pairs[p], int8x16_t(vzip2q_s32(first, second)));
        }
      }
    }
    Ints sums[2 * kPairs][kTileVectors];
    UNROLL for (int p = 0; p < kPairs; ++p) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[2 * p][v] = Ints(vzip1q_s64(int64x2_t(left[p][v]), int64x2_t(right[p][v])));
        sums[2 * p + 1][v] = Ints(vzip2q_s64(int64x2_t(left[p][v]), int64x2_t(right[p][v])));
      }
    }
    finish(panel, sums, out);
  }
};

}  // namespace warmserve
