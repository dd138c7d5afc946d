"""A run of blocks as one operator: csrc/stacks.h."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class EncoderStack(nn.Module):
    layers: Tensor

    def __init__(self, ops: Any, blocks: Sequence[nn.Module], heads: int) -> None:
        super().__init__()
        self.op, self.heads = ops.encoder_stack.default, heads
        self.register_buffer("layers", _bundle_layers(ops, blocks))

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.layers, self.heads)


class DecoderStack(nn.Module):
    layers: Tensor
    caches: Tensor
    qk_norms: Tensor | None
    rope: Tensor | None

    def __init__(self, ops: Any, blocks: Sequence[nn.Module], rope: Tensor | None) -> None:
        super().__init__()
        self.op = ops.decoder_stack.default
        attentions: list[Any] = [block.attend for block in blocks]
        shapes = [attention.shape for attention in attentions]
        [(self.heads, self.eps)] = {(shape.heads, shape.eps) for shape in shapes}
        self.windows = tuple(shape.window for shape in shapes)
        self.scales = tuple(shape.scale for shape in shapes)
        qk_norms = [each.qk_norm for each in attentions if each.qk_norm is not None]
        self.register_buffer("layers", _bundle_layers(ops, blocks))
        self.register_buffer("caches", ops.bundle([each.cache for each in attentions]))
        self.register_buffer("qk_norms", ops.bundle(qk_norms) if qk_norms else None)
        self.register_buffer("rope", rope)

    def forward(self, x: Tensor, *step: Tensor) -> Tensor:
        return self.op(
            *(x, self.layers, self.caches, *step, self.rope, self.qk_norms),
            *(self.heads, self.windows, self.scales, self.eps),
        )


def _bundle_layers(ops: Any, blocks: Sequence[nn.Module]) -> Tensor:
    names = ("qkv", "out", "up", "down")
    return ops.bundle([block.get_buffer(f"{name}.packed") for block in blocks for name in names])
