"""Weights as a model's files have them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quant.formats.base import Field, Weight

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class FloatWeight(Weight):
    weight: Tensor

    name = "float"
    bits = 32

    @classmethod
    def fields(cls, rows: int, depth: int) -> dict[str, Field]:
        return {"weight": Field((rows, depth), FLOATS)}

    @classmethod
    def quantize(cls, matrix: Tensor) -> Self:
        return cls(matrix)

    @property
    def depth(self) -> int:
        return self.weight.shape[1]

    def unscaled(self) -> Tensor:
        return self.weight
