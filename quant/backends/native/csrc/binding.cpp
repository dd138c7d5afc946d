// Registers the torch operators. Each instruction set has a namespace of its own.
#include <torch/library.h>

#include "operators.h"
#include "stacks.h"

namespace warmserve {
namespace {

std::vector<int64_t> target_op() {
  const Target built = target();
  return {built.panel_width, built.activation_limit, built.activation_offset, built.stripes,
          built.activation_steps};
}

torch::Library register_operators() {
  torch::Library library(torch::Library::DEF, std::string("warmserve_") + target().name,
                         std::nullopt, __FILE__, __LINE__);
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CPU, function));
  };
  library.def("target() -> int[]", TORCH_FN(target_op));
  define("linear(Tensor x, Tensor packed, Tensor? residual, int out_features) -> Tensor",
         TORCH_FN(linear_op));
  define("lookup(Tensor ids, Tensor packed) -> Tensor", TORCH_FN(lookup_op));
  define("layer_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor",
         TORCH_FN(layer_norm_op));
  define("attention(Tensor qkv, int heads, int queries) -> Tensor", TORCH_FN(attention_op));
  define(
      "paged_attention(Tensor qkv, Tensor cache, Tensor positions, Tensor starts, "
      "Tensor block_tables, Tensor? rope, Tensor? qk_norm, int heads, int window, float scale, "
      "float eps) -> Tensor",
      TORCH_FN(paged_attention_op));
  define("bundle(Tensor[] tensors) -> Tensor", TORCH_FN(bundle_op));
  define("encoder_stack(Tensor x, Tensor layers, int heads) -> Tensor", TORCH_FN(encoder_stack_op));
  define(
      "decoder_stack(Tensor x, Tensor layers, Tensor caches, Tensor positions, Tensor starts, "
      "Tensor block_tables, Tensor? rope, Tensor? qk_norms, int heads, int[] windows, "
      "float[] scales, float eps) -> Tensor",
      TORCH_FN(decoder_stack_op));
  return library;
}

const torch::Library kLibrary = register_operators();

}  // namespace
}  // namespace warmserve
