"""int8, with one scale for each row."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quant.formats.base import Field, Weight

INT8_LIMIT = 127  # Without -128, a code can be negated.


@dataclass(frozen=True)
class Int8Weight(Weight):
    codes: Tensor
    scale: Tensor

    name = "int8"
    bits = 8

    @classmethod
    def fields(cls, rows: int, depth: int) -> dict[str, Field]:
        return {
            "codes": Field((rows, depth), (torch.int8,)),
            "scale": Field((rows,), (torch.float32,)),
        }

    @classmethod
    def quantize(cls, matrix: Tensor) -> Self:
        values, scale = in_int8_units(matrix)
        return cls(values.round().to(torch.int8), scale)

    @property
    def depth(self) -> int:
        return self.codes.shape[1]

    @property
    def row_scale(self) -> Tensor:
        return self.scale

    def unscaled(self) -> Tensor:
        return self.codes


def in_int8_units(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Rows scaled to fill the int8 range, not yet rounded, and their scales [rows]."""
    scale = matrix.abs().amax(1).clamp(min=1e-30) / INT8_LIMIT
    return matrix / scale[:, None], scale
