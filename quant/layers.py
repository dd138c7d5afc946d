"""A linear layer and all that is fused into it, in the portable form that every back end packs."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from quant.options import Scheme
from quant.rotation import mix

Activation = Literal["none", "gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]

INT8_LIMIT = 127
INT4_GROUP = 32


@dataclass(frozen=True)
class Norm:
    kind: Literal["layer", "rms"]
    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Int4Codes:
    """int8 codes in 4.5 bits each: code = low + step * nibble, for groups of 32 channels.

    Steps and lows are integers, so a whole row still adds up in one int32 sum, and the kernels
    for int4 are those for int8 with three more instructions.
    """

    nibbles: Tensor  # uint8 [rows, depth / 2]; the even channel is the low nibble
    steps: Tensor  # uint8 [rows, depth / 32]
    lows: Tensor  # int8 [rows, depth / 32]

    def __getitem__(self, rows: Tensor | slice) -> "Int4Codes":
        return Int4Codes(self.nibbles[rows], self.steps[rows], self.lows[rows])

    def unpaired(self) -> Tensor:
        """The nibbles as uint8 [rows, depth]."""
        return torch.stack([self.nibbles & 15, self.nibbles >> 4], -1).flatten(1)

    def widen(self, unpaired: Tensor | None = None) -> Tensor:
        """The int8 [rows, depth] that these stand for."""
        nibbles = self.unpaired() if unpaired is None else unpaired
        grouped = nibbles.view(*self.steps.shape, INT4_GROUP) * self.steps[..., None]
        return (grouped.to(torch.int16) + self.lows[..., None]).to(torch.int8).flatten(1)


@dataclass(frozen=True)
class QuantizedWeight:
    """x @ W.T = (rotate(x, channel_scale) @ codes.T) * scale

    `depth` is the number of input channels, padded to whole runs of the rotation.
    """

    codes: Tensor | Int4Codes  # int8 [rows, depth], within INT8_LIMIT
    scale: Tensor  # float32 [rows]
    channel_scale: Tensor  # float32 [depth]
    in_features: int

    def __getitem__(self, rows: slice) -> "QuantizedWeight":
        return replace(self, codes=self.codes[rows], scale=self.scale[rows])

    def int8(self) -> Tensor:
        return self.codes.widen() if isinstance(self.codes, Int4Codes) else self.codes

    def dequantize(self) -> Tensor:
        """W, as float32 [rows, in_features]."""
        return (mix(self.int8() * self.scale[:, None]) * self.channel_scale)[:, : self.in_features]


@dataclass(frozen=True)
class Layer:
    """y = activation(norm(x) @ W.T + bias) + residual

    In a gated layer the first half of W's rows are gates, and y = activation(gates) * the rest.
    A layer of experts holds the rows of each in turn, and they share its norm and its rotation.
    """

    weight: Tensor | QuantizedWeight  # [rows, in_features]; a Tensor if the scheme is "none"
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation = "none"
    gated: bool = False
    table: bool = False  # Its rows are also looked up, as embeddings.
    scheme: Scheme = "none"
    # Under w8a8: its activations take steps, where a back end has them. That trades a tenth of
    # the product's speed for accuracy.
    stepped: bool = False
    experts: int = 1

    def __post_init__(self) -> None:
        assert not self.stepped or self.scheme == "w8a8", f"{self.scheme} takes no steps"

    def expert(self, index: int) -> "Layer":
        size = self.rows // self.experts
        rows = slice(index * size, (index + 1) * size)
        bias = None if self.bias is None else self.bias[rows]
        return replace(self, weight=self.weight[rows], bias=bias, experts=1)

    @property
    def in_features(self) -> int:
        return self.weight.shape[1] if isinstance(self.weight, Tensor) else self.weight.in_features

    @property
    def rows(self) -> int:
        return len(self.weight if isinstance(self.weight, Tensor) else self.weight.scale)

    @property
    def out_features(self) -> int:
        return self.rows // self.experts // (2 if self.gated else 1)
