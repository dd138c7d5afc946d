// A run of blocks as one operator. Going back to Python after each product costs a small
// decoder a third of its step. Only binding.cpp includes this.
#pragma once

#include <vector>

#include "operators.h"

namespace warmserve {

// A tensor of one value that keeps a list of others, so that a graph has one input for hundreds.
struct Bundle {
  static void destroy(void* bundle) { delete static_cast<Bundle*>(bundle); }

  float value;
  std::vector<Tensor> tensors;
};

inline Tensor bundle_op(at::TensorList tensors) {
  Tensor handle = new_output({1});
  auto* bundle = new Bundle{0, tensors.vec()};
  handle.storage().set_data_ptr_noswap({&bundle->value, bundle, Bundle::destroy, c10::kCPU});
  return handle;
}

inline at::TensorList bundle_in(const Tensor& handle) {
  const auto* bundle = handle.storage().data_ptr().cast_context<Bundle>(Bundle::destroy);
  TORCH_CHECK(bundle, "this tensor is no bundle, and neither is a bundle's copy");
  return bundle->tensors;
}

constexpr size_t kBlockLayers = 4;  // qkv, out, up and down.

// attend(block, qkv) gives a block's attention.
template <typename Attend>
Tensor run_blocks(Tensor x, at::TensorList layers, Attend attend) {
  TORCH_CHECK(!layers.empty() && layers.size() % kBlockLayers == 0, "these are no whole blocks");
  for (size_t block = 0; block < layers.size() / kBlockLayers; ++block) {
    const auto apply = [&](int which, const Tensor& input, const OptionalTensor& residual) {
      const Tensor& packed = layers[block * kBlockLayers + which];
      return linear_op(input, packed, residual, layer_in(packed).out_features);
    };
    x = apply(1, attend(block, apply(0, x, {})), x);
    x = apply(3, apply(2, x, {}), x);
  }
  return x;
}

inline Tensor encoder_stack_op(const Tensor& x, const Tensor& layers, int64_t heads) {
  return run_blocks(x, bundle_in(layers), [&](size_t, const Tensor& qkv) {
    return attention_op(qkv, heads, qkv.size(1));
  });
}

// `layers`, `caches` and `qk_norms` are bundles.
inline Tensor decoder_stack_op(const Tensor& x, const Tensor& layers, const Tensor& caches,
                               const Tensor& positions, const Tensor& starts,
                               const Tensor& block_tables, const OptionalTensor& rope,
                               const OptionalTensor& qk_norms, int64_t heads,
                               at::IntArrayRef windows, at::ArrayRef<double> scales, double eps) {
  return run_blocks(x, bundle_in(layers), [&](size_t block, const Tensor& qkv) {
    const auto qk_norm = qk_norms ? OptionalTensor(bundle_in(*qk_norms).at(block)) : std::nullopt;
    return paged_attention_op(qkv, bundle_in(caches).at(block), positions, starts, block_tables,
                              rope, qk_norm, heads, windows.at(block), scales.at(block), eps);
  });
}

}  // namespace warmserve
