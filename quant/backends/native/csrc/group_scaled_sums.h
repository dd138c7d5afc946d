// Finer activations for AVX2 without VNNI, where they have only seven bits.
//
// Each group of 64 channels has a scale of its own, from 1 to kMaxGroupScale times the row's
// scale, so a group with an outlier does not coarsen the others. That is as good as eight bits.
//
// As in short_sums.h, products are summed in 16 bits where a bound proves that exact. But a lane
// takes that scale as it is widened, so it must stay within a group. It then adds up only 8
// products, which costs a tenth of the speed. Here the weights are the unsigned operand, so what
// their offset adds depends on the row alone.
#pragma once

#include <algorithm>

#include "layout.h"
#include "prologue.h"
#include "simd.h"
#include "tiles.h"

namespace warmserve {

#if defined(WARMSERVE_SHORT_SUMS)

constexpr int kMaxGroupScale = 4;

// One group of each row of a tile.
class alignas(64) ScaledGroup {
 public:
  // Quantizes a row into `groups`, and returns its scale. A tile's rows are put in order.
  static float put(const float* x, int depth, float peak, int row, ScaledGroup* groups) {
    const float scale = std::max(peak, kLeastPeak) / (kActivationLimit * kMaxGroupScale);
    for (int at = 0; at < depth; at += kRotationGroup) groups++->put(x + at, 1 / scale, row);
    return scale;
  }

  template <int kRows>
  [[gnu::noinline]] static void tile(const ScaledGroup* group, int depth, const Panel& panel,
                                     Lookahead ahead, Sums* out) {
    const float longest = max_of(max(panel.longest_lane[0], panel.longest_lane[1]));
    const int allowed = 0x1p30 / (longest + 1.0);
    const uint8_t* weights = panel.weights();
    Ints totals[kRows][kTileVectors];
    UNROLL for (auto& row : totals) { UNROLL for (Ints& total : row) keep(total, Ints{}); }
    for (const ScaledGroup* end = group + depth / kRotationGroup; group < end; ++group) {
      if (group->longest_lane_ < allowed) [[likely]] {
        group->add<kLaneQuads>(weights, ahead, totals);
      } else {
        group->add<1>(weights, ahead, totals);
      }
      weights += kRotationGroup * kPanelWidth;
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) out[r][v] = to_floats(totals[r][v]);
    }
  }

 private:
  using Pair = int32_t;  // The two 16-bit lanes of a column.
  static constexpr int kLaneQuads = Lookahead::kChannels / 4;

  static Shorts spread(Pair pair) { return Shorts(pair + Ints{}); }

  // Of each four neighbouring pairs, in all four.
  static Shorts sum_of_four(Shorts v) {
    v += Shorts(swap_lanes<1>(Floats(v)));
    return v + Shorts(swap_lanes<2>(Floats(v)));
  }

  // Minus what kWeightOffset will add to the products with these codes.
  static Shorts start_of(Ints codes) {
    return -dot2(Shorts{}, Ints{} + int32_t(kWeightOffset * 0x01010101u), codes);
  }

  Ints quad(int row, int index) const { return load_as<Pair>(codes_[row] + 4 * index) + Ints{}; }

  void put(const float* x, float inverse, int row) {
    Floats peaks = {};
    UNROLL for (int i = 0; i < kGroupVectors; ++i) peaks = max(peaks, abs(load(x + i * kLanes)));
    const float peak = max_of(peaks) * inverse;
    int own_scale = 1;
    UNROLL for (int i = 1; i < kMaxGroupScale; ++i) own_scale += peak > i * kActivationLimit;
    scales_[row] = own_scale * 0x10001;
    if (row == 0) longest_lane_ = 0;
    UNROLL for (int half = 0; half < 2; ++half) {
      const Ints codes = round_to_bytes(x + half * sizeof(Ints), inverse / own_scale);
      std::memcpy(codes_[row] + half * sizeof(Ints), &codes, sizeof codes);
      const Ints starts = Ints(sum_of_four(start_of(codes)));
      starts_[row][2 * half] = starts[0];
      starts_[row][2 * half + 1] = starts[kLaneQuads];
      const Ints sizes = Ints(_mm256_abs_epi8(__m256i(codes)));
      const Shorts lanes = sum_of_four(dot2(Shorts{}, sizes, sizes));
      longest_lane_ = std::max({longest_lane_, lanes[0], lanes[1], lanes[8], lanes[9]});
    }
  }

  // A lane adds up kQuads pairs of products. One pair always fits.
  template <int kQuads, int kRows>
  [[gnu::always_inline]] void add(const uint8_t* weights, Lookahead& ahead,
                                  Ints (&totals)[kRows][kTileVectors]) const {
    for (int part = 0; part < kRotationGroup / 4 / kQuads; ++part) {
      if (part * kQuads % kLaneQuads == 0) ahead.advance();
      Shorts sums[kRows][kTileVectors];
      UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][0] = sums[r][1] = kQuads == 1 ? start_of(quad(r, part)) : spread(starts_[r][part]);
      }
      UNROLL for (int i = 0; i < kQuads; ++i, weights += kQuadBytes) {
        const Ints w[] = {load_as<Ints>(weights), load_as<Ints>(weights + sizeof(Ints))};
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Ints codes = quad(r, part * kQuads + i);
          UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = dot2(sums[r][v], w[v], codes);
        }
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          keep(totals[r][v], totals[r][v] + widen(sums[r][v], spread(scales_[r])));
        }
      }
    }
  }

  int8_t codes_[kTileRows][kRotationGroup];
  Pair starts_[kTileRows][kRotationGroup / 4 / kLaneQuads];
  Pair scales_[kTileRows];
  uint16_t longest_lane_;  // Squared.
};

#else

// Elsewhere activations have eight bits, and no layer is group-scaled.
constexpr int kMaxGroupScale = 1;

struct ScaledGroup {
  static float put(const float*, int, float, int, ScaledGroup*) { return 0; }
  template <int kRows>
  static void tile(const ScaledGroup*, int, const Panel&, Lookahead, Sums*) {}
};

#endif

}  // namespace warmserve
