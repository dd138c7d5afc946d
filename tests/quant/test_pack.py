"""Users keep packed layers in state_dicts, so each released format keeps its bytes."""

import hashlib

import pytest
import torch

from quant.backends.native.pack import Target, pack
from quant.layers import Int4Codes, Layer, QuantizedWeight

RELEASED = {
    "avx2": (Target(16, 63, 64, 8, 4), "73e5e688ea7d7f44"),
    "avx512_vnni": (Target(64, 127, 128, 0, 1), "f2b241ff333e01a5"),
    "neon": (Target(16, 127, 0, 0, 1), "fe5d693fa2fdf75f"),
}


def numbers(rows, columns, below):
    return torch.arange(rows * columns).view(rows, columns) ** 2 // 7 % below


def layer(scheme):
    codes = (numbers(70, 128, 255) - 127).to(torch.int8)
    if scheme == "w4a8":
        steps, lows = 1 + numbers(70, 4, 8), -numbers(70, 4, 127)
        codes = Int4Codes(numbers(70, 64, 256).byte(), steps.byte(), lows.to(torch.int8))
    weight = QuantizedWeight(codes, torch.arange(70.0), torch.arange(128.0), 100)
    if scheme == "none":
        weight = numbers(70, 100, 99).float()
    return Layer(weight, -torch.arange(70.0), scheme=scheme)


def digest(target):
    packed = [pack(layer(scheme), target) for scheme in ("none", "w8", "w8a8", "w4a8")]
    return hashlib.sha256(torch.cat(packed).numpy()).hexdigest()[:16]


@pytest.mark.parametrize("name", RELEASED)
def test_packed_layers_keep_their_bytes(name):
    target, expected = RELEASED[name]
    assert digest(target) == expected
