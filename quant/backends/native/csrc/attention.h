// What float_attention.h and int8_attention.h share. Each is the whole arithmetic of attention, for
// encoders, prefill and decoding alike: a class for one head's blocks of keys and values, with
//
//   kMostQueries          how many queries one call of `attend` takes
//   bytes(depth)          the size of a block
//   put(token, key, value)
//   attend(queries)
//
// `depth` is head_dim, padded with zeros to a multiple of kBlockSize.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "activations.h"
#include "kernels.h"
#include "simd.h"

namespace warmserve {

// Softmax weights below 2 to this change nothing, and their products would be slow denormals.
constexpr float kLeastLog2Weight = -80;

// Where one head's blocks of one sequence lie.
struct BlockTable {
  uint8_t* block_of(int token) const {
    const int index = token / kBlockSize;
    return base + (table ? table[index] : index) * stride;
  }

  uint8_t* base;
  const int32_t* table;  // Null if the blocks lie in order.
  int64_t stride;
};

struct Query {
  int begin, end;  // The tokens that it sees.
  float* out;
  const float* bias = nullptr;  // Of each token's score. All queries of a call have one, or none.
};

// `scores` are those of the `count` tokens from `first` on.
inline void add_bias(const Query& query, int first, int count, float* scores) {
  for (int at = 0, end = std::min(count, query.end - first); at < end; at += kLanes) {
    const Floats bias = load(query.bias + first + at, end - at);
    store(scores + at, fma(bias, splat(kLog2E), load(scores + at)));
  }
}

// Queries that share a key head, in order of position.
struct Queries {
  std::span<const Query> rows;
  float* scaled;  // [rows][depth], times the scale and kLog2E. `attend` may change them.
  int head_dim;
  bool cold;           // Nothing has just read these blocks.
  float soft_cap = 0;  // Times kLog2E too; 0 is none.
};

}  // namespace warmserve
