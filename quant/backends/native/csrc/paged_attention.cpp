// Causal attention over the paged KV cache, which is read in place.
#include <vector>

#include "float_attention.h"
#include "int8_attention.h"
#include "pool.h"
#include "prologue.h"

namespace warmserve {
namespace {

// Rows [first, first + count) of one sequence and key head. A row is a (token, query head) pair.
struct Task {
  int sequence, kv_head, first, count;
};

template <typename Blocks>
class PagedKernel {
 public:
  explicit PagedKernel(const PagedAttention& op)
      : op_(op), depth_(round_up(op.head_dim, kBlockSize)), group_(op.heads / op.kv_heads) {}

  void run(int threads) const {
    const int64_t width = op_.heads * op_.head_dim;
    std::fill(op_.out + op_.starts[op_.sequences] * width, op_.out + op_.tokens * width, 0.0f);

    // A sequence with one task for each key head stores and attends in one go. Longer ones must
    // store all their tokens first, a block to a task.
    std::vector<Task> stores, tasks;
    for (int sequence = 0; sequence < op_.sequences; ++sequence) {
      const int tokens = length(sequence), rows = tokens * group_;
      const int parts = ceil_div(rows, Blocks::kMostQueries);
      for (int kv_head = 0; kv_head < op_.kv_heads && tokens > 0; ++kv_head) {
        for (int at = 0, count; at < tokens && parts > 1; at += count) {
          const int slot = op_.positions[op_.starts[sequence] + at] % kBlockSize;
          count = std::min(kBlockSize - slot, tokens - at);
          stores.push_back({sequence, kv_head, at, count});
        }
        for (int at = 0; at < rows; at += Blocks::kMostQueries) {
          tasks.push_back({sequence, kv_head, at, std::min(Blocks::kMostQueries, rows - at)});
        }
      }
    }
    parallel_for(stores.size(), threads, [&](int i) { store_tokens(stores[i]); });
    parallel_for(tasks.size(), threads, [&](int i) {
      const Task& task = tasks[i];
      const int tokens = length(task.sequence);
      if (task.count == tokens * group_) store_tokens({task.sequence, task.kv_head, 0, tokens});
      attend_rows(task);
    });
  }

 private:
  int length(int sequence) const { return op_.starts[sequence + 1] - op_.starts[sequence]; }

  Blocks blocks(const Task& task) const {
    const int64_t bytes = Blocks::bytes(depth_);
    const int32_t* table = op_.block_tables + int64_t(task.sequence) * op_.table_width;
    return {{op_.cache + task.kv_head * bytes, table, op_.kv_heads * bytes}, depth_};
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
    thread_local Scratch scratch;
    float *key = scratch.reserve<float>(2 * depth_), *value = key + depth_;
    const Blocks own = blocks(task);
    const int first = op_.starts[task.sequence] + task.first;
    for (int token = first; token < first + task.count; ++token) {
      read_head(token, op_.heads + task.kv_head, key);
      read_head(token, op_.heads + op_.kv_heads + task.kv_head, value);
      norm_and_rope(token, 1, key);
      own.put(op_.positions[token], key, value);
    }
  }

  void attend_rows(const Task& task) const {
    thread_local Scratch scratch;
    float* scaled = scratch.reserve<float>(Blocks::kMostQueries * depth_);
    Query rows[Blocks::kMostQueries];
    for (int r = 0; r < task.count; ++r) {
      const int token = op_.starts[task.sequence] + (task.first + r) / group_;
      const int head = task.kv_head * group_ + (task.first + r) % group_;
      float* query = scaled + r * depth_;
      read_head(token, head, query);
      norm_and_rope(token, 0, query);
      for (int d = 0; d < depth_; d += kLanes) {
        store(query + d, load(query + d) * (op_.scale * kLog2E));
      }
      const int end = op_.positions[token] + 1;
      rows[r] = {op_.window ? std::max(0, end - op_.window) : 0, end,
                 op_.out + (int64_t(token) * op_.heads + head) * op_.head_dim};
    }
    blocks(task).attend({std::span(rows, task.count), scaled, op_.head_dim, task.first == 0,
                         op_.soft_cap * kLog2E});
  }

  const PagedAttention& op_;
  const int depth_;
  const int group_;  // Query heads that share a key head.
};

}  // namespace

int64_t kv_block_bytes(int64_t head_dim, bool int8) {
  const int depth = round_up(head_dim, kBlockSize);
  return int8 ? Int8Blocks::bytes(depth) : FloatBlocks<uint16_t>::bytes(depth);
}

void attend(const PagedAttention& op, int threads) {
  if (op.int8) return PagedKernel<Int8Blocks>(op).run(threads);
  PagedKernel<FloatBlocks<uint16_t>>(op).run(threads);
}

}  // namespace warmserve
