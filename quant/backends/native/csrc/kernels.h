// What the kernels offer. Free of torch and of any instruction set.
//
// Every float reduction here has a fixed order, so a token's result is bit-identical whatever its
// row, its company, the chunking of its sequence or the number of threads.
#pragma once

#include <cstdint>

namespace warmserve {

constexpr int kRotation = 64;   // Input channels that one Hadamard matrix mixes.
constexpr int kBlockSize = 16;  // Tokens in a block of the KV cache.

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The orders of these enums are those of pack.py.
enum class Format : int32_t { kFloat, kW8, kW8A8, kW4A8, kStepped };
enum class Norm : int32_t { kNone, kLayer, kRms };
enum class Activation : int32_t { kNone, kGelu, kGeluTanh, kQuickGelu, kRelu, kSilu };

// The first 64 bytes of a packed layer, which layout.h draws.
struct alignas(64) Layer {
  Format format;
  int32_t in_features;
  int32_t out_features;
  Activation activation;
  int32_t gated;
  Norm norm;
  float eps;
};

// What packing needs to know of the instruction set that the kernels were built for.
struct Target {
  const char* name;
  int panel_width;
  int activation_limit;
  int activation_offset;
  int stripes;           // Of short_sums.h, or 0.
  int activation_steps;  // Of stepped_sums.h, or 1.
};
Target target();

int64_t packed_bytes(const Layer& layer);

// y = activation(norm(x) W' + bias) + residual. `residual` may be null.
void linear(const Layer& layer, const float* x, const float* residual, float* y, int64_t rows,
            int threads);

// Row `id` of W, as floats.
void weight_row(const Layer& layer, int64_t id, float* y);

// `bias` may be null.
void normalize(Norm norm, const float* x, const float* weight, const float* bias, float eps,
               int width, float* y);

// Unmasked attention of each image's first `queries` tokens over all of its tokens.
struct DenseAttention {
  const float* qkv;  // [images, tokens, 3, heads, head_dim]
  float* out;        // [images, queries, heads, head_dim]
  int images, tokens, queries, heads, head_dim;
};
void attend(const DenseAttention& op, int threads);

// Adds a step's keys and values to the cache, then attends causally over it.
struct PagedAttention {
  const float* qkv;             // [tokens, heads + 2 * kv_heads, head_dim]
  float* out;                   // [tokens, heads, head_dim]
  uint16_t* cache;              // float16 [blocks, kv_heads, 2, kBlockSize * padded head_dim]
  const int32_t* positions;     // [tokens]
  const int32_t* starts;        // [sequences + 1]: each one's first token; the rest is padding
  const int32_t* block_tables;  // [sequences, table_width]
  const float* rope;            // [positions, 2, head_dim / 2]: cosines and sines; or null
  const float* qk_norm;         // [2, head_dim]: RMS weights of queries and keys; or null
  int tokens, sequences, table_width, heads, kv_heads, head_dim;
  int window;  // 0 is the whole context.
  float scale, eps;
};
void attend(const PagedAttention& op, int threads);

}  // namespace warmserve
