// A mixture of experts. A pair is a token with one of the experts that it chose.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "scratch.h"
#include "simd.h"

namespace warmserve {

void top_k(const float* logits, int experts, int k, int32_t* chosen) {
  // By insertion, which gives k distinct experts even if the logits hold NaN.
  for (int expert = 0; expert < experts; ++expert) {
    int place = std::min(expert, k);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
      if (place < k) chosen[place] = chosen[place - 1];
    }
    if (place < k) chosen[place] = expert;
  }
}

void grouped_linear(const GroupedLinear& op, int threads) {
  const int64_t in = op.first->in_features, out = op.first->out_features;
  const int64_t bytes = packed_bytes(*op.first);
  const auto layer_of = [&](int64_t pair) {
    const auto* all = reinterpret_cast<const uint8_t*>(op.first);
    return reinterpret_cast<const Layer*>(all + op.chosen[pair] * bytes);
  };
  std::vector<int64_t> pairs(op.pairs);
  std::iota(pairs.begin(), pairs.end(), 0);
  std::ranges::stable_sort(pairs, {}, layer_of);

  thread_local Scratch inputs, outputs;
  for (auto group = pairs.begin(); group != pairs.end();) {
    const Layer* layer = layer_of(*group);
    const auto end = std::ranges::upper_bound(group, pairs.end(), layer, {}, layer_of);
    const int64_t rows = end - group;
    float *x = inputs.reserve<float>(rows * in), *y = outputs.reserve<float>(rows * out);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(op.x + group[row] / op.pairs_per_row * in, in, x + row * in);
    }
    linear(*layer, x, nullptr, y, rows, threads);
    if (end != pairs.end()) read_ahead({layer_of(*end), bytes});
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(y + row * out, out, op.y + group[row] * out);
    }
    group = end;
  }
}

void combine_experts(const ExpertOutputs& op, int threads) {
  if (int64_t(op.tokens) * op.k * op.width < kFloatsWorthSharing) threads = 1;
  parallel_for(op.tokens, threads, [&](int64_t token) {
    const float* logits = op.logits + token * op.experts;
    const int32_t* chosen = op.chosen + token * op.k;
    const float peak = *std::max_element(logits, logits + op.experts);
    float total = 0;
    for (int i = 0; i < (op.renormalize ? op.k : op.experts); ++i) {
      total += std::exp(logits[op.renormalize ? chosen[i] : i] - peak);
    }
    float* y = op.y + token * op.width;
    std::fill_n(y, op.width, 0.0f);
    for (int i = 0; i < op.k; ++i) {
      const Floats weight = splat(std::exp(logits[chosen[i]] - peak) / total);
      const float* output = op.outputs + (token * op.k + i) * op.width;
      for (int at = 0; at < op.width; at += kLanes) {
        const int count = op.width - at;
        store(y + at, fma(weight, load(output + at, count), load(y + at, count)), count);
      }
    }
  });
}

}  // namespace warmserve
