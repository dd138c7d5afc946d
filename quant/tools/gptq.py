"""Rounds one layer to int4 so that its outputs, not its weights, stay close to the float ones.

This is the GPTQ method (Frantar et al., 2022), on our grid and in the rotated space: columns are
rounded in turn, and each one's error is made up for by the columns that are still free.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.errors import ModelError
from quant.formats.int4 import INT4_GROUP, Int4Weight, fit_grid, nearest_nibbles
from quant.formats.int8 import in_int8_units
from quant.formats.layer import Layer
from quant.formats.rotation import Rotation, rotate
from quant.formats.schemes import FLOAT, column_balance

_DAMPING = 0.02  # Of the mean diagonal. It keeps the fit from trusting rare directions.
# The share of the earlier layers' error that a layer tries to undo. All of it would overfit.
_CORRECTION = 0.5
# A token counts as at most this many times the median's size. First tokens can be a thousand.
_LOUDEST = 3.0
# Rows are rounded in slices, as each takes seven float copies of itself, and experts have many.
_SLICE_VALUES = 1 << 25


class InputStatistics:
    """What a layer's inputs are like in the model as rounded so far, and how they are off."""

    def __init__(self, layer: Layer) -> None:
        assert layer.format == FLOAT, "the layer is quantized already"
        self.layer, self.weight = layer, layer.dequantize()
        rows, channels = self.weight.shape
        self.hessian = torch.zeros(channels, channels)  # x.T @ x
        # x.T @ (exact - x), kept before or after the matmul with W.T: whichever is smaller.
        self._after = rows < channels
        self._drift = torch.zeros(channels, min(rows, channels))

    def add(self, x: Tensor, exact: Tensor) -> None:
        """`x` [tokens, channels] goes into the layer where the float model has `exact`."""
        x, exact = self._normalized(x), self._normalized(exact)
        sizes = x.norm(dim=1, keepdim=True).clamp(min=1e-30)
        share = (_LOUDEST * sizes.median() / sizes).clamp(max=1)
        x, miss = x * share, (exact - x) * share
        self.hessian.addmm_(x.T, x)
        self._drift.addmm_(x.T, miss @ self.weight.T if self._after else miss)

    def output_drift(self, rows: slice) -> Tensor:
        """x.T @ (what the float layer's outputs are off by): [channels, rows]"""
        return self._drift[:, rows] if self._after else self._drift @ self.weight[rows].T

    def _normalized(self, x: Tensor) -> Tensor:
        norm = self.layer.norm
        if norm is None:
            return x
        if norm.kind == "layer":
            return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def round_calibrated(statistics: InputStatistics) -> Layer:
    """The layer of `statistics` in w4a8."""
    weight, hessian = statistics.weight, statistics.hessian
    height = max(1, _SLICE_VALUES // weight.shape[1])
    if not all(each.isfinite().all() for each in (hessian, *weight.split(height))):
        raise ModelError(
            "A layer's weights or inputs hold NaN or infinity. Get an undamaged model."
        )
    # Weights that meet large inputs are scaled up, and so rounded more finely.
    energy = hessian.diagonal() / hessian.diagonal().mean().clamp(min=1e-30)
    balance = column_balance(weight.split(height)) / energy.clamp(min=1e-3) ** 0.25
    rotation = Rotation.balanced(balance)
    channel_scale = rotation.channel_scale

    hessian = rotate(rotate(hessian, channel_scale).T, channel_scale)
    size = hessian.diagonal().mean().clamp(min=1e-30)
    damped = (hessian / size).double() + _DAMPING * torch.eye(len(hessian))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    factor = torch.linalg.cholesky(inverse, upper=True).float()

    rounded = Int4Weight.empty(len(weight), len(hessian), weight.device)
    for rows in (slice(at, at + height) for at in range(0, len(weight), height)):
        drift = rotate(statistics.output_drift(rows).T, channel_scale) / size
        target = rotation.of_weights(weight[rows]) + _CORRECTION * drift @ inverse.float()
        values, scale = in_int8_units(target)
        rounded[rows] = Int4Weight.from_numbers(*_round_in_turn(values, factor), scale)
    return replace(statistics.layer, matrix=rounded, rotation=rotation, int8_inputs=True)


def _round_in_turn(values: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Nibbles, steps and lows. `factor` is the upper Cholesky factor of the inverse Hessian."""
    columns = values.T.contiguous()
    # Row i: how the later columns move for a unit of error in column i.
    spread = factor / factor.diagonal()[:, None]
    nibbles, grids = torch.empty_like(columns), []
    for begin in range(0, len(columns), INT4_GROUP):
        end = begin + INT4_GROUP
        step, low = (each[:, 0] for each in fit_grid(columns[begin:end].T.contiguous()))
        grids.append((step, low))
        for i in range(begin, end):
            nibbles[i] = nearest_nibbles(columns[i], step, low)
            columns[i] -= low + step * nibbles[i]  # From here on it holds its error.
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(spread[begin:end, end:].T, columns[begin:end], alpha=-1)
    steps, lows = (torch.stack(each, 1) for each in zip(*grids, strict=True))
    return nibbles.T.contiguous(), steps, lows
