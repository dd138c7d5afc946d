"""Checks a back end against `reference`, on the values at which integer kernels go wrong."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quant.backends.base import BLOCK_SIZE, AttentionMetadata, AttentionShape, Backend
from quant.backends.reference import ReferenceBackend
from quant.errors import BackendError
from quant.layers import INT4_GROUP, INT8_LIMIT, Int4Codes, Layer, QuantizedWeight
from quant.options import Scheme
from quant.rotation import RUN, mix

_ROWS, _DEPTH = 70, 256  # Rows fill no whole number of any back end's tiles.


@torch.inference_mode()
def check(backend: Backend, scheme: Scheme) -> None:
    """Raises BackendError if an operator that `scheme` needs gives a wrong answer."""
    reference = ReferenceBackend.rounding_as(backend)
    tolerance = max(1e-3, 2 * torch.finfo(backend.dtype).eps)
    for (what, expected), (_, actual) in zip(
        _answers(reference, scheme), _answers(backend, scheme), strict=True
    ):
        error = float((actual.float().cpu() - expected).abs().max() / expected.abs().max())
        if not error <= tolerance:
            raise BackendError(
                f"The {backend.name} back end is wrong here: its {what} is off by {error:.1%} on "
                "worst-case values. Choose another with --backend."
            )


def _answers(backend: Backend, scheme: Scheme) -> Iterator[tuple[str, Tensor]]:
    random = torch.Generator().manual_seed(0)

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(backend.device, backend.dtype)

    def extremes(rows: int) -> Tensor:
        """All ones, all minus ones, then random signs: every sum at or near its largest."""
        signs = torch.randint(2, (rows, _DEPTH), generator=random) * 2.0 - 1
        signs[0], signs[1] = 1, -1
        return signs

    x = mix(extremes(19))  # Rotated, each value is at the limit, far from any rounding tie.
    weights = extremes(_ROWS)
    # Heads and embeddings stay in int8 under w4a8.
    needed: tuple[Scheme, ...] = ("w4a8", "w8a8") if scheme == "w4a8" else (scheme,)
    steps = (False, True) if backend.activation_steps > 1 else (False,)
    # Runs that take each step. No value is near a tie.
    uneven = x * torch.tensor([1, 11 / 16, 3 / 8, 3 / 16]).repeat_interleave(RUN)
    for each in needed:
        for stepped in steps if each == "w8a8" else (False,):
            linear = backend.linear(replace(_layer(weights, each), stepped=stepped))
            for rows in (1, len(x)):
                yield f"{each} matmul", linear(placed(x[:rows]))
            if each == "w8a8":  # Sums that just fit in 16 bits.
                small = replace(_layer(weights, each, 64 if stepped else 32), stepped=stepped)
                yield "w8a8 matmul", backend.linear(small)(placed(uneven))

    yield "attention", backend.attention(placed(_coarse(random, 2, 19, 3 * 64)), 2, 19)

    tokens = BLOCK_SIZE + 3
    attention = backend.paged_attention(AttentionShape(2, 1, 32, 0, 0.2, 0.0), 2, None)
    places = (torch.arange(tokens), torch.tensor([0, tokens]), torch.tensor([[1, 0]]))
    metadata = AttentionMetadata(*(place.to(backend.device, torch.int32) for place in places))
    yield "paged attention", attention(placed(_coarse(random, tokens, 4 * 32)), metadata, None)


def _coarse(random: torch.Generator, *shape: int) -> Tensor:
    """Values that any 16-bit float holds exactly."""
    return torch.randint(-16, 17, shape, generator=random) / 8


def _layer(signs: Tensor, scheme: Scheme, size: int = INT8_LIMIT) -> Layer:
    if scheme == "none":
        return Layer(signs)
    codes: Tensor | Int4Codes = (signs * size).to(torch.int8)
    if scheme == "w4a8":
        nibbles = (signs > 0).to(torch.uint8) * 15
        steps = torch.full((_ROWS, _DEPTH // INT4_GROUP), 16, dtype=torch.uint8)
        lows = torch.where(signs[:, ::INT4_GROUP] > 0, INT8_LIMIT - 16 * 15, -INT8_LIMIT)
        codes = Int4Codes(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, steps, lows.to(torch.int8))
    weight = QuantizedWeight(codes, torch.ones(_ROWS) / INT8_LIMIT, torch.ones(_DEPTH), _DEPTH)
    return Layer(weight, scheme=scheme)
