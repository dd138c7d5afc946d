"""The Triton kernels behind the operator contract.

Each operator is opaque to the compiler. Its Python runs once for a bucket, while the CUDA graph is
captured, so it is free to choose tiles by the shapes that it sees.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.backends.triton import attention, experts, matmul, paged, prologue
from quant.backends.triton.launch import INTERPRETED, gpu, recording_compiles, start_driver
from quant.backends.triton.tuning import tuning
from quant.errors import BackendError
from quant.formats.int4 import Int4Weight
from quant.formats.layer import Layer
from quant.formats.rotation import padded
from quant.formats.schemes import FLOAT, SCHEMES, W4A8, W8, W8A8
from quant.ops import (
    BLOCK_SIZE,
    AttentionMetadata,
    AttentionShape,
    Backend,
    KernelCompile,
    Linear,
    PagedAttention,
)


@torch.library.custom_op("warmserve_triton::linear", mutates_args=())
def _linear(
    x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor | None,
    values: Tensor, grids: Tensor | None, scale: Tensor | None, bias: Tensor | None,
    activation: str, gated: bool, norm: str, eps: float, rounds: bool, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    out = x.new_empty(*x.shape[:-1], len(values) // (1 + gated))
    if out.numel():
        rows = x.contiguous().view(-1, len(gain))
        weight = matmul.Weight(values, grids, scale, bias, activation, gated)
        matmul.multiply(
            *prologue.prepare(rows, gain, shift, norm, eps, dtype, rounds=rounds, **weight.needs),
            weight,
            None if residual is None else residual.expand_as(out).contiguous(),
            out,
        )
    return out


@_linear.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    values, gated = rest[3], rest[8]
    return x.new_empty(*x.shape[:-1], len(values) // (1 + gated))


@torch.library.custom_op("warmserve_triton::grouped_linear", mutates_args=())
def _grouped_linear(
    x: Tensor, chosen: Tensor, gain: Tensor, shift: Tensor | None,
    values: Tensor, grids: Tensor | None, scale: Tensor | None, bias: Tensor | None,
    activation: str, gated: bool, norm: str, eps: float, rounds: bool, dtype: torch.dtype,
    count: int,
) -> Tensor:  # fmt: skip
    out = x.new_empty(*chosen.shape, len(values) // count // (1 + gated))
    rows = x.contiguous().view(-1, len(gain))
    weight = matmul.Weight(values, grids, scale, bias, activation, gated)
    prepared = prologue.prepare(rows, gain, shift, norm, eps, dtype, rounds=rounds, **weight.needs)
    experts.multiply(*prepared, weight, chosen, count, out.flatten(0, 1))
    return out


@_grouped_linear.register_fake
def _(x: Tensor, chosen: Tensor, *rest: Any) -> Tensor:
    values, gated, count = rest[2], rest[7], rest[-1]
    return x.new_empty(*chosen.shape, len(values) // count // (1 + gated))


@torch.library.custom_op("warmserve_triton::look_up", mutates_args=())
def _look_up(
    ids: Tensor, codes: Tensor, scale: Tensor, channel_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    return prologue.look_up(ids.contiguous(), codes, scale, channel_scale, dtype)


@_look_up.register_fake
def _(ids: Tensor, codes: Tensor, scale: Tensor, channel_scale: Tensor, dtype: Any) -> Tensor:
    return codes.new_empty(len(ids), len(channel_scale), dtype=dtype)


@torch.library.custom_op("warmserve_triton::layer_norm", mutates_args=())
def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    rows = x.contiguous().view(-1, x.shape[-1])
    return prologue.layer_norm(rows, weight, bias, eps).view(x.shape)


@_layer_norm.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("warmserve_triton::attention", mutates_args=())
def _attention(qkv: Tensor, heads: int, queries: int) -> Tensor:
    _require_head_dim(qkv.shape[2] // (3 * heads))
    return attention.attend(qkv.contiguous(), heads, queries)


@_attention.register_fake
def _(qkv: Tensor, heads: int, queries: int) -> Tensor:
    return qkv.new_empty(len(qkv), queries, qkv.shape[2] // 3)


@torch.library.custom_op("warmserve_triton::packed_attention", mutates_args=())
def _packed_attention(
    qkv: Tensor, spans: Tensor, bias: Tensor | None, heads: int, causal: bool
) -> Tensor:
    _require_head_dim(qkv.shape[1] // (3 * heads))
    return attention.attend_packed(qkv.contiguous(), spans.contiguous(), bias, heads, causal)


@_packed_attention.register_fake
def _(qkv: Tensor, *rest: Any) -> Tensor:
    return qkv.new_empty(len(qkv), qkv.shape[1] // 3)


@torch.library.custom_op("warmserve_triton::paged_attention", mutates_args=())
def _paged_attention(
    qkv: Tensor, cache: Tensor, positions: Tensor, starts: Tensor, block_tables: Tensor,
    rope: Tensor | None, qk_norm: Tensor | None, heads: int, window: int, scale: float, eps: float,
    soft_cap: float,
) -> Tensor:  # fmt: skip
    shape = AttentionShape(heads, cache.shape[1], cache.shape[4], window, scale, eps, soft_cap)
    metadata = AttentionMetadata(positions, starts, block_tables)
    return paged.attend(qkv.contiguous(), cache, metadata, rope, qk_norm, shape)


@_paged_attention.register_fake
def _(qkv: Tensor, cache: Tensor, *rest: Any) -> Tensor:
    return qkv.new_empty(len(qkv), qkv.shape[1] - 2 * cache.shape[1] * cache.shape[4])


class TritonLinear(Linear):
    gain: Tensor  # The norm's weight and the channel scale, in one.
    shift: Tensor | None
    channel_scale: Tensor | None  # Of a table.
    values: Tensor
    grids: Tensor | None
    scale: Tensor | None
    bias: Tensor | None

    def __init__(self, layer: Layer, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(layer.in_features, layer.out_features, layer.experts)
        norm, weight, width = layer.norm, layer.weight, layer.in_features
        self.rounds, self.activation, self.gated = layer.int8_inputs, layer.activation, layer.gated
        self.norm, self.eps = (norm.kind, norm.eps) if norm else ("none", 0.0)
        self.dtype = dtype

        def by_channel(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, torch.float32, copy=True)

        def by_column(tensor: Tensor) -> Tensor:
            tensor = tensor.detach().to(device, copy=True)
            if layer.gated:
                tensor = tensor.unflatten(0, (layer.experts, 2, -1)).transpose(1, 2).flatten(0, 2)
            return tensor.contiguous()

        grids = scale = None
        factors = torch.ones(width, device=device)
        if layer.rotation:
            factors = by_channel(layer.rotation.channel_scale[:width])
        if weight.row_scale is None:
            values = F.pad(by_column(weight.unscaled()).to(dtype), (0, padded(width) - width))
        elif isinstance(weight, Int4Weight):
            values, scale = by_column(weight.nibbles).view(torch.int32), by_column(weight.scale)
            grids = by_column(weight.steps).short() | by_column(weight.lows).short() << 8
        else:
            values, scale = by_column(weight.unscaled()), by_column(weight.row_scale)
        buffers = {
            "gain": factors * by_channel(norm.weight) if norm else factors,
            "shift": factors * by_channel(norm.bias) if norm and norm.bias is not None else None,
            "channel_scale": factors if layer.table else None,
            "values": values,
            "grids": grids,
            "scale": scale,
            "bias": None if layer.bias is None else by_column(layer.bias).float(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "scheme" in state:  # As the first release pickled it.
            state["rounds"] = SCHEMES[state.pop("scheme")].int8_inputs
        super().__setstate__(state)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, chosen: Tensor | None = None
    ) -> Tensor:
        layer = (
            self.gain, self.shift, self.values, self.grids, self.scale, self.bias,
            self.activation, self.gated, self.norm, self.eps, self.rounds, self.dtype,
        )  # fmt: skip
        if chosen is None:
            return _linear(x, residual, *layer)
        return _grouped_linear(x, chosen, *layer, self.experts)

    def lookup(self, ids: Tensor) -> Tensor:
        if self.scale is None:
            return self.values[ids, : self.in_features]
        return _look_up(ids, self.values, self.scale, self.channel_scale, self.dtype)


class TritonPagedAttention(PagedAttention):
    def forward(self, qkv: Tensor, metadata: AttentionMetadata, rope: Tensor | None) -> Tensor:
        shape = self.shape
        return _paged_attention(
            qkv, self.cache, *metadata, rope, self.qk_norm,
            shape.heads, shape.window, shape.scale, shape.eps, shape.soft_cap,
        )  # fmt: skip


class TritonBackend(Backend):
    name = "triton"
    formats = (FLOAT, W8, W8A8, W4A8)

    def __init__(self, cache_dir: Path, dtype: torch.dtype | None = None) -> None:
        """`dtype` is bfloat16 or float16. Triton's interpreter has only the latter."""
        self._cache_dir = cache_dir
        self.dtype = dtype or (torch.float16 if INTERPRETED else torch.bfloat16)
        self.instruction_set = "interpreter" if INTERPRETED else f"sm_{gpu().capability}"
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir / "triton"))
        if not INTERPRETED:
            self.device, self.captures = torch.device("cuda", torch.cuda.current_device()), True
            start_driver()

    def linear(self, layer: Layer) -> Linear:
        self.require_format(layer)
        if layer.in_features > prologue.MOST_CHANNELS:
            raise BackendError(
                f"A layer has {layer.in_features:,} inputs, and the triton back end takes "
                f"{prologue.MOST_CHANNELS:,}. Use --device cpu."
            )
        linear = TritonLinear(layer, self.device, self.dtype)
        if not INTERPRETED:
            torch.cuda.synchronize()  # Kernels read weights without waiting for earlier kernels.
        return linear

    def kv_cache(self, shape: AttentionShape, num_blocks: int, int8: bool = False) -> Tensor:
        _require_head_dim(shape.head_dim)
        if int8:
            raise BackendError(
                "The triton back end has no kernel for an int8 KV cache. "
                "Leave --kv-cache-dtype at auto, or use --device cpu."
            )
        size = (num_blocks, shape.kv_heads, 2, BLOCK_SIZE, shape.head_dim)
        return torch.empty(size, dtype=torch.float16, device=self.device)

    def paged_attention(
        self, shape: AttentionShape, cache: Tensor, qk_norm: Tensor | None
    ) -> PagedAttention:
        return TritonPagedAttention(shape, cache, qk_norm).to(self.device)

    def attention(self, qkv: Tensor, heads: int, queries: int, int8: bool = False) -> Tensor:
        return _attention(qkv, heads, queries)

    def packed_attention(
        self, qkv: Tensor, spans: Tensor, bias: Tensor | None, heads: int, causal: bool, int8: bool
    ) -> Tensor:
        return _packed_attention(qkv, spans, bias, heads, causal)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return _layer_norm(x, weight, bias, eps)

    @contextmanager
    def building_kernels(self, tune: bool) -> Iterator[list[KernelCompile]]:
        with tuning(self._cache_dir, tune and not INTERPRETED), recording_compiles() as compiles:
            yield compiles


def _require_head_dim(head_dim: int) -> None:
    if head_dim > paged.MOST_HEAD_DIM:
        raise BackendError(
            f"The model's heads have {head_dim} channels, and the triton back end takes "
            f"{paged.MOST_HEAD_DIM}. Use --device cpu."
        )
