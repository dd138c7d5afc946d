// Attention within each image of a batch.
#include <cmath>

#include "attention_tile.h"
#include "pool.h"

namespace warmserve {
namespace {

// Copies one head's keys and values into blocks. A token's value lies `width` after its key.
void lay_out(const float* keys, int64_t width, int tokens, int head_dim,
             const Blocks<float>& blocks) {
  for (int first = 0; first < tokens; first += kLanes) {
    for (int d = 0; d < blocks.depth; d += kLanes) {
      Floats square[kLanes];
      float* values = blocks.values(first) + d;
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const float* key = keys + std::min(first + i, tokens - 1) * 3 * width + d;
        prefetch(key + kLanes * 3 * width);
        prefetch(key + kLanes * 3 * width + width);
        square[i] = load(key, head_dim - d);
        store(values + i * blocks.depth, load(key + width, head_dim - d));
      }
      transpose(square);
      float* columns = blocks.keys(first) + d * kBlockSize;
      UNROLL for (int i = 0; i < kLanes; ++i) store(columns + i * kBlockSize, square[i]);
    }
  }
}

}  // namespace

void attend(const DenseAttention& op, int threads) {
  if (op.images == 0) return;
  const int depth = round_up(op.head_dim, kBlockSize);
  const int64_t width = op.heads * op.head_dim, block_size = 2 * kBlockSize * depth;
  const float scale = kLog2E / std::sqrt(float(op.head_dim));
  const int heads = op.images * op.heads, tiles = ceil_div(op.queries, kTileRows);
  // Each part of a head lays out its keys again, so heads are split only to occupy every thread.
  const int parts = std::min<int>(tiles, ceil_div(threads, heads));

  parallel_for(heads * parts, threads, [&](int task) {
    const int part = task % parts, head = task / parts % op.heads, image = task / parts / op.heads;
    const float* qkv = op.qkv + int64_t(image) * op.tokens * 3 * width + head * op.head_dim;
    float* out = op.out + int64_t(image) * op.queries * width + head * op.head_dim;

    thread_local Scratch block_scratch, row_scratch;
    float* memory = block_scratch.reserve<float>(ceil_div(op.tokens, kBlockSize) * block_size);
    float* rows = row_scratch.reserve<float>(kTileRows * depth);
    const Blocks<float> blocks = {memory, nullptr, block_size, depth};
    lay_out(qkv + width, width, op.tokens, op.head_dim, blocks);
    for (int index = tiles * part / parts; index < tiles * (part + 1) / parts; ++index) {
      const int first = index * kTileRows;
      QueryTile tile = {rows, {}, std::min(kTileRows, op.queries - first), op.head_dim, false};
      for (int r = 0; r < tile.count; ++r) {
        const float* query = qkv + (first + r) * 3 * width;
        for (int d = 0; d < depth; d += kLanes) {
          prefetch(query + d + kTileRows * 3 * width);
          prefetch(out + d + (first + r) * width);
          store(rows + r * depth + d, load(query + d, op.head_dim - d) * scale);
        }
        tile.queries[r] = {0, op.tokens, out + (first + r) * width};
      }
      attend_tile(tile, blocks);
    }
  });
}

}  // namespace warmserve
