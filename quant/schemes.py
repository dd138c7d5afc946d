"""Rounding float weights to a scheme, with no calibration data."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.errors import ModelError
from quant.layers import INT4_GROUP, INT8_LIMIT, Int4Codes, Layer, QuantizedWeight
from quant.options import Scheme
from quant.rotation import padded, rotate, signs

INT4_LIMIT = 15
_LARGEST_STEP = 2 * INT8_LIMIT // INT4_LIMIT
# Rows are rounded a slice at a time: it stays in the cache, and no float32 copy is ever whole.
_SLICE_VALUES = 1 << 18


def quantize_layer(layer: Layer, scheme: Scheme) -> Layer:
    """A float layer in `scheme`."""
    weight = layer.weight
    assert isinstance(weight, Tensor), "the layer is quantized already"
    if scheme == "none":
        return layer
    rows, channels = weight.shape
    depth = padded(channels)
    slices = weight.detach().split(max(1, _SLICE_VALUES // depth))
    channel_scale = signs(depth).to(weight.device)
    if scheme == "w4a8":
        channel_scale *= F.pad(column_balance(slices), (0, depth - channels), value=1.0)

    def empty(columns: int, dtype: torch.dtype) -> Tensor:
        return weight.new_empty(rows, columns, dtype=dtype)

    groups = depth // INT4_GROUP
    scale = empty(1, torch.float32)
    outputs = (
        [empty(depth // 2, torch.uint8), empty(groups, torch.uint8), empty(groups, torch.int8)]
        if scheme == "w4a8"
        else [empty(depth, torch.int8)]
    )
    at = 0
    for part in slices:
        values, part_scale = in_int8_units(rotate(part.float(), 1 / channel_scale))
        rounded = _round_int4(values) if scheme == "w4a8" else [values.round()]
        for output, result in zip([scale, *outputs], [part_scale, *rounded], strict=True):
            output[at : at + len(part)] = result
        at += len(part)
    if not scale.isfinite().all():
        raise ModelError("A layer's weights hold NaN or infinity. Get an undamaged checkpoint.")
    codes = Int4Codes(*outputs) if scheme == "w4a8" else outputs[0]
    return replace(
        layer, weight=QuantizedWeight(codes, scale[:, 0], channel_scale, channels), scheme=scheme
    )


def in_int8_units(rotated: Tensor) -> tuple[Tensor, Tensor]:
    """Rows scaled to fill the int8 range, not yet rounded, and their scales [rows, 1]."""
    scale = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30) / INT8_LIMIT
    return rotated / scale, scale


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


def pair_nibbles(nibbles: Tensor) -> Tensor:
    """[rows, depth] -> uint8 [rows, depth / 2]"""
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)


def _round_int4(values: Tensor) -> list[Tensor]:
    groups = values.unflatten(1, (-1, INT4_GROUP))
    step, low = fit_grid(groups)
    return [pair_nibbles(nearest_nibbles(groups, step, low).flatten(1)), step[..., 0], low[..., 0]]


def column_balance(slices: Sequence[Tensor]) -> Tensor:
    """Moves half of the unevenness of the weights' columns to the activations, which have bits
    to spare."""
    shares = [F.normalize(part.float(), dim=1).square().sum(0) for part in slices]
    energy = torch.stack(shares).sum(0)
    return (energy / energy.mean().clamp(min=1e-30)).clamp(min=1e-4) ** 0.25
