// Products summed in 16 bits, for AVX2 without VNNI, where widening them costs as much as
// multiplying them.
//
// A 16-bit lane adds up 16 products before it is widened. It may wrap on the way, and is right in
// the end if their true sum fits. By the Cauchy-Schwarz inequality it does if the lengths of the
// lane's 16 activations and 16 weights multiply to under 2^15. That is checked for each tile, and
// a tile that fails takes int8_tile. Both are exact, so no result depends on the choice.
//
// A lane takes two channels from each of kStripes stripes of the row. An outlier fills only its own
// group of 64 channels, so it lengthens no lane by much, and about 96% of real tiles pass.
//
// int4 has a tile of its own here, since its sums are always short.
#pragma once

#include <algorithm>

#include "layout.h"
#include "scratch.h"
#include "simd.h"
#include "tiles.h"

namespace warmserve {

#if defined(WARMSERVE_SHORT_SUMS)

constexpr int kStripes = 8;

// The squared length of the longest lane in a row of activations.
inline float longest_lane(const uint8_t* codes, int depth) {
  const int stripe = depth / kStripes;
  __m128i longest = {};
  for (int at = 0; at < stripe; at += 8) {
    __m128i squares = {};
    UNROLL for (int s = 0; s < kStripes; ++s) {
      const __m128i bytes = _mm_loadu_si64(codes + s * stripe + at);
      const __m128i size = _mm_abs_epi8(_mm_sub_epi8(bytes, _mm_set1_epi8(kActivationOffset)));
      squares = _mm_add_epi16(squares, _mm_maddubs_epi16(size, size));
    }
    longest = _mm_max_epu16(longest, squares);
  }
  return uint16_t(~_mm_cvtsi128_si32(_mm_minpos_epu16(~_mm_move_epi64(longest))));
}

// Copies a row into its tile of `rows`, in the order that the tile reads: [quad][stripe][row][4].
inline void interleave(const uint8_t* codes, int depth, int row, int rows, uint8_t* tile) {
  const int stripe = depth / kStripes;
  tile += 4 * row;
  for (int at = 0; at < stripe; at += 4) {
    UNROLL for (int s = 0; s < kStripes; ++s, tile += 4 * rows) {
      std::memcpy(tile, codes + s * stripe + at, 4);
    }
  }
}

class ShortPanel {
 public:
  ShortPanel(const Panel& panel, const uint8_t* weights, int depth)
      : weights_(weights),
        depth_(depth),
        longest_lane_(max_of(max(panel.longest_lane[0], panel.longest_lane[1]))) {
    thread_local Scratch scratch;
    Shorts* start = starts_ = scratch.reserve<Shorts>(depth / kStripes / 4 * kTileVectors);
    const Ints offsets = Ints{} + kActivationOffset * 0x01010101;
    const int64_t stripe = int64_t(depth) / kStripes * kPanelWidth;
    for (int64_t at = 0; at < stripe; at += sizeof(Ints)) {
      Shorts sum = {};
      UNROLL for (int s = 0; s < kStripes; ++s) {
        sum = dot2(sum, offsets, load_as<Ints>(weights + s * stripe + at));
      }
      *start++ = -sum;
    }
  }

  // `lanes` holds the longest_lane of each row.
  bool fits(const float* lanes, int rows) const {
    return double(*std::max_element(lanes, lanes + rows)) * longest_lane_ < 0x1p30;
  }

  // `x` is interleaved.
  template <int kRows>
  [[gnu::noinline]] void tile(const uint8_t* x, Lookahead ahead, Sums* out) const {
    const int64_t stripe = int64_t(depth_) / kStripes * kPanelWidth;
    const uint8_t* weights = weights_;
    const Shorts* start = starts_;
    Ints totals[kRows][kTileVectors];
    UNROLL for (auto& row : totals) { UNROLL for (Ints& total : row) keep(total, Ints{}); }
    for (const uint8_t* end = weights + stripe; weights < end; weights += kQuadBytes) {
      UNROLL for (int i = 0; i < 4 * kStripes / Lookahead::kChannels; ++i) ahead.advance();
      Shorts sums[kRows][kTileVectors];
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = start[v];
      }
      start += kTileVectors;
      UNROLL for (int s = 0; s < kStripes; ++s) {
        Ints w[kTileVectors];
        UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] =
            load_as<Ints>(weights + s * stripe + v * sizeof(Ints));
        UNROLL for (int r = 0; r < kRows; ++r, x += 4) {
          const Ints activations = load_as<int32_t>(x) + Ints{};
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] = dot2(sums[r][v], activations, w[v]);
          }
        }
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          keep(totals[r][v], totals[r][v] + widen(sums[r][v]));
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) out[r][v] = to_floats(totals[r][v]);
    }
  }

 private:
  const uint8_t* const weights_;
  const int depth_;
  const float longest_lane_;
  Shorts* starts_;  // Each lane starts from minus what kActivationOffset will add to it.
};

// The sum of a group's 32 bytes, in every lane.
inline Ints group_sum(const uint8_t* x) {
  __m256i sums = _mm256_sad_epu8(load_as<__m256i>(x), __m256i{});
  sums += _mm256_shuffle_epi32(sums, 0b01001110);
  sums += _mm256_permute2x128_si256(sums, sums, 1);
  return Ints(_mm256_shuffle_epi32(sums, 0));
}

// Sixteen products with bare nibbles always fit. A group's step is applied as they are widened.
template <int kRows>
[[gnu::noinline]] void int4_tile(const uint8_t* x, int depth, const Panel& panel, Lookahead ahead,
                                 Sums* out) {
  Ints totals[kRows][kTileVectors] = {};
  for (int group = 0; group < depth / kInt4Group; ++group, x += kInt4Group) {
    UNROLL for (int i = 0; i < kInt4Group / Lookahead::kChannels; ++i) ahead.advance();
    const uint8_t* chunk = panel.weights() + group / 2 * kInt4ChunkBytes;
    const uint8_t* nibbles = chunk + (1 + group % 2 * 4) * kQuadBytes;
    Shorts sums[kRows][kTileVectors] = {};
    UNROLL for (int quad = 0; quad < kInt4Group / 4; ++quad) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const auto both = load_as<Shorts>(nibbles + quad / 2 * kQuadBytes + v * sizeof(Ints));
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Ints activations = load_as<int32_t>(x + r * depth + 4 * quad) + Ints{};
          sums[r][v] = dot2(sums[r][v], activations, Ints(both >> quad % 2 * 4 & 0x0f0f));
        }
      }
    }
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Ints grid = load_as<Ints>(chunk + v * sizeof(Ints)) >> group % 2 * 16;
      const Ints step = grid & 0xff, low = grid << 16 >> 24;
      UNROLL for (int r = 0; r < kRows; ++r) {
        totals[r][v] += widen(sums[r][v], Shorts(step | step << 16)) +
                        widen(Shorts(group_sum(x + r * depth)), Shorts(low));
      }
    }
  }
  finish(panel, totals, out);
}

#else

// Elsewhere one instruction multiplies and widens, and there is nothing to gain.
constexpr int kStripes = 0;

inline float longest_lane(const uint8_t*, int) { return 0; }
inline void interleave(const uint8_t*, int, int, int, uint8_t*) {}

struct ShortPanel {
  ShortPanel(const Panel&, const uint8_t*, int) {}
  bool fits(const float*, int) const { return false; }
  template <int kRows>
  void tile(const uint8_t*, Lookahead, Sums*) const {}
};

#endif

}  // namespace warmserve
