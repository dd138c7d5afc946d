"""The native kernels behind the operator contract."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quant import system
from quant.backends.base import BLOCK_SIZE, AttentionShape, Backend, Linear, PagedAttention, Step
from quant.backends.native import build
from quant.backends.native.pack import Target, features_of, pack
from quant.backends.native.stacks import DecoderStack, EncoderStack
from quant.errors import BackendError
from quant.layers import Layer
from quant.options import default_cache_dir


class NativeLinear(Linear):
    packed: Tensor

    def __init__(self, ops: Any, packed: Tensor) -> None:
        super().__init__(*features_of(packed))
        self.linear_op, self.lookup_op = ops.linear.default, ops.lookup.default
        self.register_buffer("packed", packed)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.linear_op(x, self.packed, residual, self.out_features)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.lookup_op(ids, self.packed)

    def __reduce__(self) -> tuple[Any, ...]:
        # Operators cannot be pickled, and another process has yet to load them.
        return _reopen, (self.linear_op.namespace.removeprefix("warmserve_"), self.packed)


def _reopen(instruction_set: str, packed: Tensor) -> Linear:
    if instruction_set not in build.runnable(system.architecture(), system.cpu_features()):
        raise BackendError(
            f"This module was packed for {instruction_set}, which this CPU lacks. "
            "Load the float module, and quantize it here."
        )
    return NativeBackend(default_cache_dir(), instruction_set).from_packed(packed)


class NativePagedAttention(PagedAttention):
    def __init__(
        self, ops: Any, shape: AttentionShape, num_blocks: int, qk_norm: Tensor | None
    ) -> None:
        depth = -(-shape.head_dim // BLOCK_SIZE) * BLOCK_SIZE
        # Untouched, so blocks take memory only once they are used.
        cache = torch.empty(num_blocks, shape.kv_heads, 2, BLOCK_SIZE * depth, dtype=torch.float16)
        super().__init__(shape, cache, qk_norm)
        self.op = ops.paged_attention.default

    def forward(self, qkv: Tensor, step: Step, rope: Tensor | None) -> Tensor:
        shape = self.shape
        return self.op(
            qkv,
            self.cache,
            *step,
            rope,
            self.qk_norm,
            shape.heads,
            shape.window,
            shape.scale,
            shape.eps,
        )


class NativeBackend(Backend):
    name = "native"

    def __init__(self, cache_dir: Path, instruction_set: str | None = None) -> None:
        best = build.runnable(system.architecture(), system.cpu_features())[0]
        self.instruction_set = instruction_set or best
        first_use = build.load(self.instruction_set, cache_dir)
        self._ops = getattr(torch.ops, f"warmserve_{self.instruction_set}")
        if first_use:
            _register_shapes(self._ops)
        self._target = Target(*self._ops.target())
        self.activation_limit = self._target.activation_limit
        self.activation_steps = self._target.activation_steps

    def pack(self, layer: Layer) -> Tensor:
        """The whole layer as bytes, which can be stored and mapped."""
        return pack(layer, self._target)

    def from_packed(self, packed: Tensor) -> Linear:
        return NativeLinear(self._ops, packed)

    def linear(self, layer: Layer) -> Linear:
        return self.from_packed(self.pack(layer))

    def paged_attention(
        self, shape: AttentionShape, num_blocks: int, qk_norm: Tensor | None
    ) -> PagedAttention:
        return NativePagedAttention(self._ops, shape, num_blocks, qk_norm)

    def attention(self, qkv: Tensor, heads: int, queries: int) -> Tensor:
        return self._ops.attention.default(qkv, heads, queries)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._ops.layer_norm.default(x, weight, bias, eps)

    def encoder_stack(self, blocks: Sequence[nn.Module], heads: int) -> nn.Module | None:
        return EncoderStack(self._ops, blocks, heads) if blocks else None

    def decoder_stack(self, blocks: Sequence[nn.Module], rope: Tensor | None) -> nn.Module:
        return DecoderStack(self._ops, blocks, rope)

    def compile_arguments(self) -> dict[str, Any]:
        # Small loops between our operators are not worth waking OpenMP's threads beside our own.
        return {"backend": "inductor", "options": {"cpp.min_chunk_size": 1 << 20}}


def _register_shapes(ops: Any) -> None:
    """Tells the compiler what each operator returns."""

    @torch.library.register_fake(ops.linear.default)
    def _(x: Tensor, packed: Tensor, residual: Tensor | None, out_features: int) -> Tensor:
        return x.new_empty(*x.shape[:-1], out_features)

    for op in (ops.layer_norm, ops.encoder_stack, ops.decoder_stack):
        torch.library.register_fake(op.default, lambda x, *rest: x.new_empty(x.shape))

    @torch.library.register_fake(ops.attention.default)
    def _(qkv: Tensor, heads: int, queries: int) -> Tensor:
        return qkv.new_empty(len(qkv), queries, qkv.shape[2] // 3)

    @torch.library.register_fake(ops.paged_attention.default)
    def _(qkv: Tensor, cache: Tensor, *rest: Any) -> Tensor:
        heads = rest[5]
        return qkv.new_empty(len(qkv), qkv.shape[1] // (heads + 2 * cache.shape[1]) * heads)
