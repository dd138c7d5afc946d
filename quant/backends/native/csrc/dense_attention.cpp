// Attention within each image of a batch.
#include <cmath>

#include "attention_tile.h"
#include "pool.h"

namespace warmserve {

void attend(const DenseAttention& op, int threads) {
  if (op.images == 0) return;
  const int depth = round_up(op.head_dim, kBlockSize);
  const int64_t width = op.heads * op.head_dim, block_size = 2 * kBlockSize * depth;
  const float scale = 1 / std::sqrt(float(op.head_dim));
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
    // Part 0, 1 or 2 of a token (query, key or value), scaled and padded to `depth`.
    const auto copy = [&](int token, int which, float factor, float* to) {
      const float* from = qkv + (token * 3 + which) * width;
      for (int d = 0; d < depth; d += kLanes) {
        prefetch(from + d + kTileRows * 3 * width);
        store(to + d, load(from + d, op.head_dim - d) * factor);
      }
    };
    for (int token = 0; token < op.tokens; ++token) {
      copy(token, 1, 1, rows);
      copy(token, 2, 1, rows + depth);
      blocks.put(token, rows, rows + depth);
    }
    for (int index = tiles * part / parts; index < tiles * (part + 1) / parts; ++index) {
      const int first = index * kTileRows;
      QueryTile tile = {rows, {}, std::min(kTileRows, op.queries - first), op.head_dim, false};
      for (int r = 0; r < tile.count; ++r) {
        copy(first + r, 0, scale, rows + r * depth);
        tile.queries[r] = {0, op.tokens, out + (first + r) * width};
      }
      attend_tile(tile, blocks);
    }
  });
}

}  // namespace warmserve
