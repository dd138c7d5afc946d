// Attention within each image of a batch.
#include <cmath>

#include "float_attention.h"
#include "int8_attention.h"
#include "pool.h"

namespace warmserve {
namespace {

constexpr int kRowsAhead = 8;  // A head's rows lie far apart, where no prefetcher follows.

template <typename Blocks>
class DenseKernel {
 public:
  explicit DenseKernel(const DenseAttention& op)
      : op_(op), depth_(round_up(op.head_dim, kBlockSize)), width_(op.heads * op.head_dim) {}

  void run(int threads) const {
    const int heads = op_.images * op_.heads, calls = ceil_div(op_.queries, Blocks::kMostQueries);
    // Each part of a head lays out its keys again, so heads are split only to occupy every thread.
    const int parts = std::min<int>(calls, ceil_div(threads, heads));
    parallel_for(heads * parts, threads, [&](int task) {
      const int part = task % parts, head = task / parts % op_.heads;
      const int64_t image = task / parts / op_.heads;
      const float* qkv = op_.qkv + image * op_.tokens * 3 * width_ + head * op_.head_dim;
      float* out = op_.out + image * op_.queries * width_ + head * op_.head_dim;
      const Blocks blocks = lay_out(qkv + width_);
      for (int call = calls * part / parts; call < calls * (part + 1) / parts; ++call) {
        const int first = call * Blocks::kMostQueries;
        attend_rows(blocks, qkv + first * 3 * width_, out + first * width_,
                    std::min(Blocks::kMostQueries, op_.queries - first));
      }
    });
  }

 private:
  // Channels from `d` on of one head of a token's queries, keys or values.
  Floats read(const float* first, int token, int d) const {
    const float* from = first + token * 3 * width_ + d;
    prefetch(from + kRowsAhead * 3 * width_);
    return load(from, op_.head_dim - d);
  }

  // Puts one head's keys and values into blocks. The softmax does not see a vector that all keys
  // share, so their mean is taken away before it can coarsen their rounding.
  Blocks lay_out(const float* keys) const {
    thread_local Scratch block_scratch, row_scratch;
    const int64_t bytes = Blocks::bytes(depth_);
    uint8_t* memory = block_scratch.reserve<uint8_t>(ceil_div(op_.tokens, kBlockSize) * bytes);
    const Blocks blocks({memory, nullptr, bytes}, depth_);
    float* mean = row_scratch.reserve<float>(3 * depth_);
    float *key = mean + depth_, *value = key + depth_;
    std::fill_n(mean, depth_, 0.0f);
    for (int token = 0; op_.int8 && token < op_.tokens; ++token) {
      for (int d = 0; d < depth_; d += kLanes) {
        store(mean + d, fma(read(keys, token, d), splat(1.0f / op_.tokens), load(mean + d)));
      }
    }
    for (int token = 0; token < op_.tokens; ++token) {
      for (int d = 0; d < depth_; d += kLanes) {
        store(key + d, read(keys, token, d) - load(mean + d));
        store(value + d, read(keys + width_, token, d));
      }
      blocks.put(token, key, value);
    }
    return blocks;
  }

  void attend_rows(const Blocks& blocks, const float* queries, float* out, int count) const {
    thread_local Scratch scratch;
    float* scaled = scratch.reserve<float>(Blocks::kMostQueries * depth_);
    const float scale = kLog2E / std::sqrt(float(op_.head_dim));
    Query rows[Blocks::kMostQueries];
    for (int r = 0; r < count; ++r) {
      rows[r] = {0, op_.tokens, out + r * width_};
      for (int d = 0; d < depth_; d += kLanes) {
        prefetch(rows[r].out + d);
        store(scaled + r * depth_ + d, read(queries, r, d) * scale);
      }
    }
    blocks.attend({std::span(rows, count), scaled, op_.head_dim, false});
  }

  const DenseAttention& op_;
  const int depth_;
  const int64_t width_;
};

}  // namespace

void attend(const DenseAttention& op, int threads) {
  if (op.images == 0) return;
  if (op.int8) return DenseKernel<Int8Blocks>(op).run(threads);
  DenseKernel<FloatBlocks<float>>(op).run(threads);
}

}  // namespace warmserve
