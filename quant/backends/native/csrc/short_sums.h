// Products summed in 16 bits, for AVX2 without VNNI, where widening them costs as much as
// multiplying them.
//
// A 16-bit lane adds up 16 products before it is widened. It may wrap on the way, and is right in
// the end if their true sum fits. By the Cauchy-Schwarz inequality it does if the lengths of the
// lane's 16 activations and 16 weights multiply to under 2^15. That is checked for each tile, and
// a tile that fails takes int8_tile. Both are exact, so no result depends on the choice.
//
// A lane takes two channels from each of kStripes stripes of the row. An outlier fills only its own
// group of 64 channels, so it lengthens no lane by much, and nearly all real tiles pass.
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
constexpr int kLaneProducts = 2 * kStripes;

// Of signed bytes, summed in pairs that are unsigned. Only negated do two of -128 fit on the way.
inline __m256i squares(__m256i bytes) {
  const __m256i sizes = _mm256_abs_epi8(bytes);
  return _mm256_abs_epi16(_mm256_maddubs_epi16(sizes, _mm256_sub_epi8(__m256i{}, sizes)));
}

// A tile's rows, in the order in which it reads them, and the squared lengths of their lanes.
class ShortRows {
 public:
  static int64_t bytes(int depth) {
    return round_up(lanes_at(depth) + lanes_bytes(depth), kCacheLine);
  }

  ShortRows(uint8_t* memory, int depth) : memory_(memory), depth_(depth) {}

  // [quad][row][stripe][4]
  const uint8_t* codes() const { return memory_; }
  // [quad][2]: of each lane, the longest among the rows. Last comes the longest of all.
  float* lanes() const { return reinterpret_cast<float*>(memory_ + lanes_at(depth_)); }
  float longest() const { return lanes()[depth_ / kLaneProducts]; }

  // Rows come in order.
  void put(const uint8_t* row_codes, int row, int rows) const {
    const int stripe = depth_ / kStripes;
    auto* to = reinterpret_cast<__m256*>(memory_) + row;
    float* lane = lanes();
    __m128 longest = {};
    for (int at = 0; at < stripe; at += 8, to += 2 * rows, lane += 4) {
      const auto two_quads = [=](int s) { return load_as<int64_t>(row_codes + s * stripe + at); };
      const __m256i a = {two_quads(0), two_quads(1), two_quads(4), two_quads(5)};
      const __m256i b = {two_quads(2), two_quads(3), two_quads(6), two_quads(7)};
      to[0] = _mm256_shuffle_ps(__m256(a), __m256(b), 0b10001000);
      to[rows] = _mm256_shuffle_ps(__m256(a), __m256(b), 0b11011101);

      const __m256i offset = _mm256_set1_epi8(kActivationOffset);
      const __m256i both = _mm256_add_epi16(squares(_mm256_sub_epi8(a, offset)),
                                            squares(_mm256_sub_epi8(b, offset)));
      __m128i sum = _mm_add_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
      sum = _mm_add_epi16(sum, _mm_unpackhi_epi64(sum, sum));
      __m128 lengths = _mm_cvtepi32_ps(_mm_cvtepu16_epi32(sum));
      if (row) lengths = _mm_max_ps(lengths, _mm_load_ps(lane));
      _mm_store_ps(lane, lengths);
      longest = _mm_max_ps(longest, lengths);
    }
    *lane = max_of(_mm256_set_m128(longest, longest));
  }

 private:
  static int64_t lanes_at(int depth) { return int64_t(kTileRows) * depth; }
  static int64_t lanes_bytes(int depth) { return (depth / kLaneProducts + 1) * sizeof(float); }

  uint8_t* const memory_;
  const int depth_;
};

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

  // The longest lanes of the two seldom meet, so if those are too long, it looks at each pair.
  bool fits(ShortRows rows) {
    constexpr float kLimit = 0x1p30f;  // A product that is rounded to below this was below it.
    if (rows.longest() * longest_lane_ < kLimit) return true;
    if (!lanes_) lanes_ = measure_lanes();
    __m128 most = {};
    for (int at = 0; at < depth_ / kLaneProducts; at += 4) {
      most = _mm_max_ps(most, _mm_load_ps(rows.lanes() + at) * _mm_load_ps(lanes_ + at));
    }
    return max_of(_mm256_set_m128(most, most)) < kLimit;
  }

  template <int kRows>
  [[gnu::noinline]] void tile(ShortRows rows, Lookahead ahead, Sums* out) const {
    const uint8_t* x = rows.codes();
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
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Ints activations = load_as<int32_t>(x + 4 * (r * kStripes + s)) + Ints{};
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] = dot2(sums[r][v], activations, w[v]);
          }
        }
      }
      x += 4 * kRows * kStripes;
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
  // As ShortRows::lanes, among the panel's columns.
  const float* measure_lanes() const {
    thread_local Scratch scratch;
    float* lanes = scratch.reserve<float>(depth_ / kLaneProducts);
    const int64_t stripe = int64_t(depth_) / kStripes * kPanelWidth;
    for (int64_t at = 0, lane = 0; at < stripe; at += kQuadBytes, lane += 2) {
      Floats first = {}, second = {};
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Ints low = {}, high = {};
        UNROLL for (int s = 0; s < kStripes; ++s) {
          const auto pairs =
              Ints(squares(load_as<__m256i>(weights_ + s * stripe + at + v * sizeof(Ints))));
          low += pairs & 0xffff;
          high += Ints(_mm256_srli_epi32(__m256i(pairs), 16));
        }
        first = max(first, to_floats(low));
        second = max(second, to_floats(high));
      }
      lanes[lane] = max_of(first);
      lanes[lane + 1] = max_of(second);
    }
    return lanes;
  }

  const uint8_t* const weights_;
  const int depth_;
  const float longest_lane_;
  Shorts* starts_;  // Each lane starts from minus what kActivationOffset will add to it.
  const float* lanes_ = nullptr;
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

struct ShortRows {
  static int64_t bytes(int) { return 0; }
  ShortRows(uint8_t*, int) {}
  void put(const uint8_t*, int, int) const {}
};

struct ShortPanel {
  ShortPanel(const Panel&, const uint8_t*, int) {}
  bool fits(ShortRows) { return false; }
  template <int kRows>
  void tile(ShortRows, Lookahead, Sums*) const {}
};

#endif

}  // namespace warmserve
