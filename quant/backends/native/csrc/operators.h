// Each kernel on tensors, with its arguments checked. Only binding.cpp includes this.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include "kernels.h"
#include "output_allocator.h"

namespace warmserve {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

template <typename T>
const T* data(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "native operators take contiguous tensors");
  return tensor.const_data_ptr<T>();
}

inline const float* data_or_null(const OptionalTensor& tensor) {
  return tensor ? data<float>(*tensor) : nullptr;
}

inline Tensor new_output(at::IntArrayRef sizes) {
  return at::detail::empty_generic(sizes, &OutputAllocator::instance(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), at::kFloat, {});
}

inline const Layer& layer_in(const Tensor& packed) {
  const uint8_t* bytes = data<uint8_t>(packed);
  const auto* layer = reinterpret_cast<const Layer*>(bytes);
  TORCH_CHECK(uintptr_t(bytes) % alignof(Layer) == 0 && size_t(packed.numel()) >= sizeof(Layer) &&
                  packed.numel() == packed_bytes(*layer) &&
                  (layer->format != Format::kStepped || target().activation_steps > 1),
              "this layer was not packed for ", target().name);
  return *layer;
}

inline Tensor linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& residual,
                        int64_t out_features) {
  const Layer& layer = layer_in(packed);
  TORCH_CHECK(x.size(-1) == layer.in_features && out_features == layer.out_features,
              "the layer maps ", layer.in_features, " features to ", layer.out_features, ", not ",
              x.size(-1), " to ", out_features);
  at::DimVector sizes(x.sizes());
  sizes.back() = out_features;
  Tensor y = new_output(sizes);
  TORCH_CHECK(!residual || residual->sizes() == y.sizes(), "the residual must be ", y.sizes());
  const auto input = x.expect_contiguous();
  const OptionalTensor added = residual ? OptionalTensor(residual->contiguous()) : std::nullopt;
  linear(layer, data<float>(*input), data_or_null(added), y.data_ptr<float>(),
         x.numel() / layer.in_features, at::get_num_threads());
  return y;
}

inline Tensor lookup_op(const Tensor& ids, const Tensor& packed) {
  const Layer& layer = layer_in(packed);
  TORCH_CHECK(layer.format != Format::kW4A8 && !layer.gated, "this layer is no table");
  Tensor y = new_output({ids.numel(), layer.in_features});
  for (int64_t i = 0; i < ids.numel(); ++i) {
    const int32_t id = data<int32_t>(ids)[i];
    TORCH_CHECK_INDEX(id >= 0 && id < layer.out_features, "no row ", id, " in ",
                      layer.out_features);
    weight_row(layer, id, y.data_ptr<float>() + i * layer.in_features);
  }
  return y;
}

inline Tensor layer_norm_op(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  const int64_t width = x.size(-1);
  TORCH_CHECK(weight.numel() == width && bias.numel() == width, "the norm must be ", width,
              " wide");
  const auto input = x.expect_contiguous();
  Tensor y = new_output(x.sizes());
  for (int64_t at = 0; at < x.numel(); at += width) {
    normalize(Norm::kLayer, data<float>(*input) + at, data<float>(weight), data<float>(bias), eps,
              width, y.data_ptr<float>() + at);
  }
  return y;
}

inline Tensor attention_op(const Tensor& qkv, int64_t heads, int64_t queries) {
  TORCH_CHECK(qkv.dim() == 3 && heads > 0 && qkv.size(2) % (3 * heads) == 0 && queries > 0 &&
                  queries <= qkv.size(1),
              "cannot attend ", queries, " queries of ", heads, " heads over ", qkv.sizes());
  Tensor out = new_output({qkv.size(0), queries, qkv.size(2) / 3});
  attend(DenseAttention{.qkv = data<float>(qkv),
                        .out = out.data_ptr<float>(),
                        .images = int(qkv.size(0)),
                        .tokens = int(qkv.size(1)),
                        .queries = int(queries),
                        .heads = int(heads),
                        .head_dim = int(qkv.size(2) / 3 / heads)},
         at::get_num_threads());
  return out;
}

inline Tensor paged_attention_op(const Tensor& qkv, const Tensor& cache, const Tensor& positions,
                                 const Tensor& starts, const Tensor& block_tables,
                                 const OptionalTensor& rope, const OptionalTensor& qk_norm,
                                 int64_t heads, int64_t window, double scale, double eps) {
  const int64_t kv_heads = cache.size(1), head_dim = qkv.size(1) / (heads + 2 * kv_heads);
  const int64_t sequences = block_tables.size(0);
  TORCH_CHECK(cache.size(3) == kBlockSize * round_up(head_dim, kBlockSize) &&
                  starts.numel() == sequences + 1 &&
                  data<int32_t>(starts)[sequences] <= qkv.size(0),
              "the cache or the step does not fit ", qkv.sizes());
  Tensor out = new_output({qkv.size(0), heads * head_dim});
  attend(PagedAttention{.qkv = data<float>(qkv),
                        .out = out.data_ptr<float>(),
                        .cache = reinterpret_cast<uint16_t*>(cache.data_ptr<at::Half>()),
                        .positions = data<int32_t>(positions),
                        .starts = data<int32_t>(starts),
                        .block_tables = data<int32_t>(block_tables),
                        .rope = data_or_null(rope),
                        .qk_norm = data_or_null(qk_norm),
                        .tokens = int(qkv.size(0)),
                        .sequences = int(sequences),
                        .table_width = int(block_tables.size(1)),
                        .heads = int(heads),
                        .kv_heads = int(kv_heads),
                        .head_dim = int(head_dim),
                        .window = int(window),
                        .scale = float(scale),
                        .eps = float(eps)},
         at::get_num_threads());
  return out;
}

}  // namespace warmserve
