// Attention in float32. T is float, or uint16_t for blocks of float16:
//
//   | keys [depth][kBlockSize] | values [kBlockSize][depth] |
//
// With keys transposed, scores and outputs are both plain running sums, one to a lane. A masked
// token adds an exact zero, so a query's result does not depend on the rest of its tile.
#pragma once

#include <algorithm>
#include <limits>

#include "activations.h"
#include "attention.h"
#include "scratch.h"
#include "simd.h"

namespace warmserve {

template <typename T>
class FloatBlocks {
 public:
  static constexpr int kMostQueries = kTileRows;

  static int64_t bytes(int depth) { return 2 * kBlockSize * depth * sizeof(T); }

  FloatBlocks(BlockTable table, int depth) : table_(table), depth_(depth) {}

  void put(int token, const float* key, const float* value) const {
    constexpr float kLargest = std::is_same_v<T, float> ? std::numeric_limits<float>::max() : 65504;
    const auto clamped = [](Floats v) { return min(splat(kLargest), max(splat(-kLargest), v)); };
    T *column = keys(token), *row = values(token);
    for (int d = 0; d < depth_; d += kLanes) {
      T some[kLanes];
      store(some, clamped(load(key + d)));
      UNROLL for (int i = 0; i < kLanes; ++i) column[(d + i) * kBlockSize] = some[i];
      store(row + d, clamped(load(value + d)));
    }
  }

  void attend(const Queries& tile) const {
    constexpr int kWidth = kTileVectors * kLanes;
    const int first = tile.rows.front().begin / kBlockSize * kBlockSize, end = tile.rows.back().end;
    const int length = round_up(end - first, kLanes);
    thread_local Scratch scratch;
    float* scores = scratch.reserve<float>(size_t(kTileRows) * length);
    float inverses[kTileRows];

    with_constant<kTileRows>(tile.rows.size(), [&](auto rows) {
      constexpr int kRows = rows;
      for (int at = 0; at < length; at += kWidth) {
        with_constant<kTileVectors>((length - at) / kLanes, [&](auto vectors) {
          score<kRows, vectors>(tile, first + at, end, scores + at, length);
        });
      }
      for (int at = 0; tile.soft_cap && at < kRows * length; at += kLanes) {
        store(scores + at, soft_capped(load(scores + at), tile.soft_cap));
      }
      for (int r = 0; r < kRows; ++r) {
        const Query& query = tile.rows[r];
        if (query.bias) add_bias(query, first, length, scores + r * length);
        inverses[r] = softmax(scores + r * length, length, query.begin - first, query.end - first);
      }
      for (int channel = 0; channel < tile.head_dim; channel += kWidth) {
        with_constant<kTileVectors>(ceil_div(tile.head_dim - channel, kLanes), [&](auto vectors) {
          weighted_sum<kRows, vectors>(tile, first, end, channel, scores, length, inverses);
        });
      }
    });
  }

 private:
  T* keys(int token) const {
    return reinterpret_cast<T*>(table_.block_of(token)) + token % kBlockSize;
  }

  T* values(int token) const {
    const int slot = token % kBlockSize;
    return keys(token - slot) + (kBlockSize + slot) * depth_;
  }

  // scores[r][i] = query r . key (token + i)
  template <int kRows, int kVectors>
  [[gnu::noinline]] void score(const Queries& tile, int token, int end, float* scores,
                               int stride) const {
    const T *own[kVectors], *next[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      own[v] = keys(token + v * kLanes);
      next[v] = keys(std::min(token + (v + kVectors) * kLanes, end - 1));
    }
    const int depth = depth_;
    const float* queries = tile.scaled;
    Floats sums[kRows][kVectors] = {};
    for (int d = 0; d < tile.head_dim; ++d) {
      Floats key[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) key[v] = load(own[v] + d * kBlockSize);
      if (tile.cold) {  // In turn, a line of these blocks' values and one of the next keys.
        UNROLL for (int v = 0; v < kVectors; ++v) {
          prefetch((d % 2 ? own[v] + depth * kBlockSize : next[v]) + d / 2 * 2 * kBlockSize);
        }
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats query = splat(queries[r * depth + d]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(query, key[v], sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(scores + r * stride + v * kLanes, sums[r][v]);
    }
  }

  // Turns scores into weights that are zero outside [begin, end), and returns 1 / their sum.
  static float softmax(float* scores, int length, int begin, int end) {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    std::fill(scores, scores + begin, kHidden);
    std::fill(scores + end, scores + length, kHidden);
    Floats peaks = splat(kHidden), sum = {};
    for (int at = 0; at < length; at += kLanes) peaks = max(peaks, load(scores + at));
    const float peak = max_of(peaks);
    for (int at = 0; at < length; at += kLanes) {
      const Floats below = load(scores + at) - peak;
      const Floats weight = below < kLeastLog2Weight ? Floats{} : exp2(below);
      store(scores + at, weight);
      sum += weight;
    }
    return 1 / sum_of(sum);
  }

  // Channels from `channel` on, of the weighted sum of the values of tokens [first, end).
  template <int kRows, int kVectors>
  [[gnu::noinline]] void weighted_sum(const Queries& tile, int first, int end, int channel,
                                      const float* weights, int stride,
                                      const float* inverses) const {
    const int depth = depth_, last_block = (end - 1) / kBlockSize * kBlockSize;
    Floats sums[kRows][kVectors] = {};
    for (int token = first; token < end; token += kBlockSize) {
      const T* row = values(token) + channel;
      // A long context has left the core's cache, and its blocks lie anywhere.
      const T* ahead = values(std::min(token + 2 * kBlockSize, last_block)) + channel;
      for (int left = std::min(kBlockSize, end - token); left > 0; --left) {
        Floats value[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) value[v] = load(row + v * kLanes);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats weight = splat(weights[r * stride]);
          UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(weight, value[v], sums[r][v]);
        }
        __builtin_prefetch(ahead);
        ahead += depth;
        row += depth;
        ++weights;
      }
    }
    Floats out[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) out[r][v] = sums[r][v] * inverses[r];
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0, at = channel; v < kVectors; ++v, at += kLanes) {
        store(tile.rows[r].out + at, out[r][v], tile.head_dim - at);
      }
    }
  }

  const BlockTable table_;
  const int depth_;
};

}  // namespace warmserve
