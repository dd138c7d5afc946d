// The one arithmetic of attention, for images, prefill and decoding alike.
//
// Keys and values lie in blocks of kBlockSize tokens. `depth` is head_dim, padded to kBlockSize.
//
//   | keys [depth][kBlockSize] | values [kBlockSize][depth] |
//
// With keys transposed, scores and outputs are both plain running sums, one to a lane. A masked
// token adds an exact zero, so a query's result does not depend on the rest of its tile.
#pragma once

#include <algorithm>
#include <limits>

#include "activations.h"
#include "kernels.h"
#include "scratch.h"
#include "simd.h"

namespace warmserve {

// One head's blocks of one sequence. T is float, or uint16_t for float16.
template <typename T>
struct Blocks {
  T* keys(int token) const {
    const int block = token / kBlockSize;
    return base + (table ? table[block] : block) * stride + token % kBlockSize;
  }

  T* values(int token) const {
    const int slot = token % kBlockSize;
    return keys(token - slot) + (kBlockSize + slot) * depth;
  }

  T* base;
  const int32_t* table;  // Null if the blocks lie in order.
  int64_t stride;
  int depth;
};

struct Query {
  int begin, end;  // The tokens that it sees.
  float* out;
};

// Up to kTileRows queries that share a key head, in order of position.
struct QueryTile {
  const float* scaled;  // [count][depth], times the scale and kLog2E
  Query queries[kTileRows];
  int count;
  int head_dim;
  bool cold;           // Nothing has just read these blocks.
  float soft_cap = 0;  // Times kLog2E too; 0 is none.
};

// scores[r][i] = query r . key (token + i)
template <int kRows, int kVectors, typename T>
[[gnu::noinline]] void score(const QueryTile& tile, const Blocks<T>& blocks, int token, int end,
                             float* scores, int stride) {
  const T *keys[kVectors], *next[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    keys[v] = blocks.keys(token + v * kLanes);
    next[v] = blocks.keys(std::min(token + (v + kVectors) * kLanes, end - 1));
  }
  const int depth = blocks.depth;
  const float* queries = tile.scaled;
  Floats sums[kRows][kVectors] = {};
  for (int d = 0; d < tile.head_dim; ++d) {
    Floats key[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) key[v] = load(keys[v] + d * kBlockSize);
    if (tile.cold) {  // In turn, a line of these blocks' values and one of the next keys.
      UNROLL for (int v = 0; v < kVectors; ++v) {
        prefetch((d % 2 ? keys[v] + depth * kBlockSize : next[v]) + d / 2 * 2 * kBlockSize);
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
inline float softmax(float* scores, int length, int begin, int end) {
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  // Weights below 2^-80 change nothing, and their products would be slow denormals.
  constexpr float kFloor = -80;
  std::fill(scores, scores + begin, kHidden);
  std::fill(scores + end, scores + length, kHidden);
  Floats peaks = splat(kHidden), sum = {};
  for (int at = 0; at < length; at += kLanes) peaks = max(peaks, load(scores + at));
  const float peak = max_of(peaks);
  for (int at = 0; at < length; at += kLanes) {
    const Floats below = load(scores + at) - peak;
    const Floats weight = below < kFloor ? Floats{} : exp2(below);
    store(scores + at, weight);
    sum += weight;
  }
  return 1 / sum_of(sum);
}

// Channels from `channel` on, of the weighted sum of the values of tokens [first, end).
template <int kRows, int kVectors, typename T>
[[gnu::noinline]] void weighted_sum(const QueryTile& tile, const Blocks<T>& blocks, int first,
                                    int end, int channel, const float* weights, int stride,
                                    const float* inverses) {
  const int depth = blocks.depth, last_block = (end - 1) / kBlockSize * kBlockSize;
  Floats sums[kRows][kVectors] = {};
  for (int token = first; token < end; token += kBlockSize) {
    const T* values = blocks.values(token) + channel;
    // A long context has left the core's cache, and its blocks lie anywhere.
    const T* ahead = blocks.values(std::min(token + 2 * kBlockSize, last_block)) + channel;
    for (int left = std::min(kBlockSize, end - token); left > 0; --left) {
      Floats value[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) value[v] = load(values + v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats weight = splat(weights[r * stride]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(weight, value[v], sums[r][v]);
      }
      __builtin_prefetch(ahead);
      ahead += depth;
      values += depth;
      ++weights;
    }
  }
  Floats out[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) out[r][v] = sums[r][v] * inverses[r];
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0, at = channel; v < kVectors; ++v, at += kLanes) {
      store(tile.queries[r].out + at, out[r][v], tile.head_dim - at);
    }
  }
}

template <typename T>
void attend_tile(const QueryTile& tile, const Blocks<T>& blocks) {
  constexpr int kSpan = kTileVectors * kLanes;
  const int first = tile.queries[0].begin / kBlockSize * kBlockSize;
  const int end = tile.queries[tile.count - 1].end;
  const int length = round_up(end - first, kLanes);
  thread_local Scratch scratch;
  float* scores = scratch.reserve<float>(size_t(kTileRows) * length);
  float inverses[kTileRows];

  with_constant<kTileRows>(tile.count, [&](auto rows) {
    constexpr int kRows = rows;
    for (int at = 0; at < length; at += kSpan) {
      with_constant<kTileVectors>((length - at) / kLanes, [&](auto vectors) {
        score<kRows, vectors>(tile, blocks, first + at, end, scores + at, length);
      });
    }
    for (int at = 0; tile.soft_cap && at < kRows * length; at += kLanes) {
      store(scores + at, soft_capped(load(scores + at), tile.soft_cap));
    }
    for (int r = 0; r < kRows; ++r) {
      const Query& query = tile.queries[r];
      inverses[r] = softmax(scores + r * length, length, query.begin - first, query.end - first);
    }
    for (int channel = 0; channel < tile.head_dim; channel += kSpan) {
      with_constant<kTileVectors>(ceil_div(tile.head_dim - channel, kLanes), [&](auto vectors) {
        weighted_sum<kRows, vectors>(tile, blocks, first, end, channel, scores, length, inverses);
      });
    }
  });
}

}  // namespace warmserve
