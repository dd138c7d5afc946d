"""The formats that `--scheme` names, and rounding float layers to them with no calibration data."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.errors import ModelError
from quant.formats.floating import FloatWeight
from quant.formats.int4 import Int4Weight
from quant.formats.int8 import Int8Weight
from quant.formats.layer import Layer, LayerFormat
from quant.formats.rotation import Rotation, padded
from quant.options import Scheme

FLOAT = LayerFormat(FloatWeight, rotated=False, int8_inputs=False)
W8 = LayerFormat(Int8Weight, rotated=True, int8_inputs=False)
W8A8 = LayerFormat(Int8Weight, rotated=True, int8_inputs=True)
W4A8 = LayerFormat(Int4Weight, rotated=True, int8_inputs=True)

SCHEMES: dict[Scheme, LayerFormat] = {"none": FLOAT, "w8": W8, "w8a8": W8A8, "w4a8": W4A8}
WEIGHTS = {format.weight.name: format.weight for format in SCHEMES.values()}

# Rows are rounded a slice at a time: it stays in the cache, and no float32 copy is ever whole.
_SLICE_VALUES = 1 << 18


def outside_blocks(scheme: Scheme) -> Scheme:
    """Embeddings and heads lose too much below 8 bits, and stay in int8."""
    return "w8a8" if SCHEMES[scheme].weight.bits < 8 else scheme


def quantize_layer(layer: Layer, scheme: Scheme) -> Layer:
    """A float layer in `scheme`."""
    assert layer.format == FLOAT, "the layer is quantized already"
    format, matrix = SCHEMES[scheme], layer.weight.unscaled().detach()
    if format == FLOAT:
        return layer
    rows, channels = matrix.shape
    size = max(1, _SLICE_VALUES // padded(channels))
    slices = matrix.split(size)
    even = torch.ones(channels, device=matrix.device)
    rotation = Rotation.balanced(column_balance(slices) if format.weight.wants_balance else even)
    weight = format.weight.empty(rows, padded(channels), matrix.device)
    for at, part in zip(range(0, rows, size), slices, strict=True):
        rotated = rotation.of_weights(part.float())
        if not rotated.abs().amax().isfinite():
            raise ModelError("A layer's weights hold NaN or infinity. Get an undamaged checkpoint.")
        weight[at : at + size] = format.weight.quantize(rotated)
    return replace(layer, matrix=weight, rotation=rotation, int8_inputs=format.int8_inputs)


def column_balance(slices: Sequence[Tensor]) -> Tensor:
    """Moves half of the unevenness of the weights' columns to the activations, which have bits
    to spare."""
    shares = [F.normalize(part.float(), dim=1).square().sum(0) for part in slices]
    energy = torch.stack(shares).sum(0)
    return (energy / energy.mean().clamp(min=1e-30)).clamp(min=1e-4) ** 0.25
