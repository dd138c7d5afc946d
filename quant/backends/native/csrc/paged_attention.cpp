// Causal attention over the paged KV cache, which is read in place.
#include <vector>

#include "attention_tile.h"
#include "pool.h"
#include "prologue.h"

namespace warmserve {
namespace {

constexpr float kLargestHalf = 65504;

// Rows [first, first + count) of one sequence and key head. A row is a (token, query head) pair.
struct Task {
  int sequence, kv_head, first, count;
};

class PagedKernel {
 public:
  explicit PagedKernel(const PagedAttention& op)
      : op_(op), depth_(round_up(op.head_dim, kBlockSize)), group_(op.heads / op.kv_heads) {}

  void run(int threads) const {
    const int64_t width = op_.heads * op_.head_dim;
    std::fill(op_.out + op_.starts[op_.sequences] * width, op_.out + op_.tokens * width, 0.0f);

    // A sequence with one tile for each key head stores and attends in one go. Longer ones must
    // store all their tokens first.
    std::vector<Task> stores, tiles;
    for (int sequence = 0; sequence < op_.sequences; ++sequence) {
      const int tokens = length(sequence), rows = tokens * group_;
      for (int kv_head = 0; kv_head < op_.kv_heads && tokens > 0; ++kv_head) {
        for (int at = 0; at < tokens && rows > kTileRows; at += kBlockSize) {
          stores.push_back({sequence, kv_head, at, std::min(kBlockSize, tokens - at)});
        }
        for (int at = 0; at < rows; at += kTileRows) {
          tiles.push_back({sequence, kv_head, at, std::min(kTileRows, rows - at)});
        }
      }
    }
    parallel_for(stores.size(), threads, [&](int i) { store_tokens(stores[i]); });
    parallel_for(tiles.size(), threads, [&](int i) {
      const Task& task = tiles[i];
      const int tokens = length(task.sequence);
      if (tokens * group_ <= kTileRows) store_tokens({task.sequence, task.kv_head, 0, tokens});
      attend_rows(task);
    });
  }

 private:
  int length(int sequence) const { return op_.starts[sequence + 1] - op_.starts[sequence]; }

  Blocks<uint16_t> blocks(const Task& task) const {
    const int64_t head_size = 2 * kBlockSize * depth_;
    return {op_.cache + task.kv_head * head_size,
            op_.block_tables + int64_t(task.sequence) * op_.table_width, op_.kv_heads * head_size,
            depth_};
  }

  // Copies one of a token's heads, counting through queries, keys and values, and pads it.
  void read_head(int token, int head, float* to) const {
    const float* from =
        op_.qkv + (int64_t(token) * (op_.heads + 2 * op_.kv_heads) + head) * op_.head_dim;
    for (int d = 0; d < depth_; d += kLanes) store(to + d, load(from + d, op_.head_dim - d));
  }

  // Normalizes a query (0) or key (1), and applies RoPE.
  void norm_and_rope(int token, int which, float* x) const {
    const int size = op_.head_dim, half = op_.rotary_dim / 2;
    if (op_.qk_norm) {
      normalize_row(Norm::kRms, x, op_.qk_norm + which * size, nullptr, op_.eps, size, x);
    }
    if (!op_.rope) return;
    const float* angles = op_.rope + int64_t(op_.positions[token]) * op_.rotary_dim;
    for (int d = 0; d < half; d += kLanes) {
      const int count = half - d;
      const Floats cos = load(angles + d, count), sin = load(angles + half + d, count);
      const Floats a = load(x + d, count), b = load(x + half + d, count);
      store(x + d, a * cos - b * sin, count);
      store(x + half + d, b * cos + a * sin, count);
    }
  }

  // Here the task counts tokens, not rows.
  void store_tokens(const Task& task) const {
    thread_local Scratch float_scratch, half_scratch;
    float* pair = float_scratch.reserve<float>(2 * depth_);
    uint16_t* halves = half_scratch.reserve<uint16_t>(2 * depth_);
    const int first = op_.starts[task.sequence] + task.first;
    for (int token = first; token < first + task.count; ++token) {
      read_head(token, op_.heads + task.kv_head, pair);
      read_head(token, op_.heads + op_.kv_heads + task.kv_head, pair + depth_);
      norm_and_rope(token, 1, pair);
      for (int d = 0; d < 2 * depth_; d += kLanes) {
        store(halves + d, min(splat(kLargestHalf), max(splat(-kLargestHalf), load(pair + d))));
      }
      uint16_t* keys = blocks(task).keys(op_.positions[token]);
      for (int d = 0; d < depth_; ++d) keys[d * kBlockSize] = halves[d];
      std::copy_n(halves + depth_, depth_, blocks(task).values(op_.positions[token]));
    }
  }

  void attend_rows(const Task& task) const {
    thread_local Scratch scratch;
    float* scaled = scratch.reserve<float>(kTileRows * depth_);
    QueryTile tile = {scaled, {}, task.count, op_.head_dim, task.first == 0, op_.soft_cap * kLog2E};
    for (int r = 0; r < task.count; ++r) {
      const int token = op_.starts[task.sequence] + (task.first + r) / group_;
      const int head = task.kv_head * group_ + (task.first + r) % group_;
      float* query = scaled + r * depth_;
      read_head(token, head, query);
      norm_and_rope(token, 0, query);
      for (int d = 0; d < depth_; d += kLanes)
        store(query + d, load(query + d) * (op_.scale * kLog2E));
      const int end = op_.positions[token] + 1;
      tile.queries[r] = {op_.window ? std::max(0, end - op_.window) : 0, end,
                         op_.out + (int64_t(token) * op_.heads + head) * op_.head_dim};
    }
    attend_tile(tile, blocks(task));
  }

  const PagedAttention& op_;
  const int depth_;
  const int group_;  // Query heads that share a key head.
};

}  // namespace

void attend(const PagedAttention& op, int threads) { PagedKernel(op).run(threads); }

}  // namespace warmserve
