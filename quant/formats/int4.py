"""int8 codes in 4.5 bits each: code = low + step * nibble, for groups of 32 channels.

Steps and lows are integers, so a whole row still adds up in one int32 sum, and the kernels for int4
are those for int8 with three more instructions.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quant.formats.base import Field, Weight
from quant.formats.int8 import INT8_LIMIT, in_int8_units

INT4_GROUP = 32
INT4_LIMIT = 15
_LARGEST_STEP = 2 * INT8_LIMIT // INT4_LIMIT


@dataclass(frozen=True)
class Int4Weight(Weight):
    nibbles: Tensor  # The even channel is the low nibble.
    steps: Tensor
    lows: Tensor
    scale: Tensor

    name = "int4"
    bits = 4.5
    wants_balance = True

    @classmethod
    def fields(cls, rows: int, depth: int) -> dict[str, Field]:
        return {
            "nibbles": Field((rows, depth // 2), (torch.uint8,)),
            "steps": Field((rows, depth // INT4_GROUP), (torch.uint8,)),
            "lows": Field((rows, depth // INT4_GROUP), (torch.int8,)),
            "scale": Field((rows,), (torch.float32,)),
        }

    @classmethod
    def quantize(cls, matrix: Tensor) -> Self:
        values, scale = in_int8_units(matrix)
        groups = values.unflatten(1, (-1, INT4_GROUP))
        step, low = fit_grid(groups)
        nibbles = nearest_nibbles(groups, step, low).flatten(1)
        return cls.from_numbers(nibbles, step[..., 0], low[..., 0], scale)

    @classmethod
    def from_numbers(cls, nibbles: Tensor, steps: Tensor, lows: Tensor, scale: Tensor) -> Self:
        """From whole numbers of any dtype. `nibbles` is [rows, depth]."""
        paired = nibbles[:, 0::2] + 16 * nibbles[:, 1::2]
        return cls(paired.byte(), steps.byte(), lows.char(), scale)

    @property
    def depth(self) -> int:
        return 2 * self.nibbles.shape[1]

    @property
    def row_scale(self) -> Tensor:
        return self.scale

    def unscaled(self) -> Tensor:
        return self.widen(self.unpaired())

    def unpaired(self) -> Tensor:
        """The nibbles as uint8 [rows, depth]."""
        return torch.stack([self.nibbles & 15, self.nibbles >> 4], -1).flatten(1)

    def widen(self, unpaired: Tensor) -> Tensor:
        """The int8 codes that the nibbles stand for."""
        grouped = unpaired.view(*self.steps.shape, INT4_GROUP) * self.steps[..., None]
        return (grouped.to(torch.int16) + self.lows[..., None]).to(torch.int8).flatten(1)


def fit_grid(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The integer (step, low) [..., 1] whose 16 levels lie closest to `groups` [..., 32]."""
    least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Clipping a little beats spanning the whole range.
    nominal = ((most - least) * (0.97 / INT4_LIMIT)).round()
    best_error = torch.full_like(least, torch.inf)
    best_step, best_low = nominal, least
    for change in (-1, 0, 1):
        step = (nominal + change).clamp(1, _LARGEST_STEP)
        span = step * INT4_LIMIT
        for shift in (-1 / 3, 0, 1 / 3):
            low = (least + most - span) / 2 + shift * step
            misses = groups - low - step * nearest_nibbles(groups, step, low)
            drift = misses.mean(-1, keepdim=True)
            fitted = (low + drift).round().clamp(min=-INT8_LIMIT).minimum(INT8_LIMIT - span)
            error = misses.sub_(fitted - low).square_().sum(-1, keepdim=True)
            better = error < best_error
            best_error = error.where(better, best_error)
            best_step, best_low = step.where(better, best_step), fitted.where(better, best_low)
    return best_step, best_low


def nearest_nibbles(values: Tensor, step: Tensor, low: Tensor) -> Tensor:
    return (values - low).div_(step).round_().clamp_(0, INT4_LIMIT)
