"""The rotation that makes one scale for each token accurate.

Each run of 64 input channels, of weights and activations alike, is multiplied by an orthonormal
Hadamard matrix. The product is unchanged, and an outlier is spread over its whole run.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 64


def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < RUN:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / RUN**0.5


HADAMARD = _hadamard()  # Symmetric, and its own inverse.


def padded(channels: int) -> int:
    """`channels`, rounded up to whole runs."""
    return -(-channels // RUN) * RUN


def signs(depth: int) -> Tensor:
    """A fixed scramble of signs. Without it a run's mean would gather in its first channel."""
    pattern = 0x9E3779B97F4A7C15
    return torch.tensor([-1.0 if pattern >> i & 1 else 1.0 for i in range(RUN)]).repeat(
        depth // RUN
    )


def mix(x: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, RUN)) @ HADAMARD.to(x)).flatten(-2)


def rotate(x: Tensor, channel_scale: Tensor) -> Tensor:
    """[..., channels] -> [..., depth], where `channel_scale` is [depth]."""
    return mix(F.pad(x, (0, len(channel_scale) - x.shape[-1])) * channel_scale)
