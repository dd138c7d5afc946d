"""The rotation that makes one scale for each token accurate.

Each group of 64 input channels, of weights and activations alike, is multiplied by an orthonormal
Hadamard matrix. The matmul's result is unchanged, and an outlier is
spread over its whole group.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

ROTATION_GROUP = 64


def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION_GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / ROTATION_GROUP**0.5


HADAMARD = _hadamard()  # Symmetric, and its own inverse.


def padded(channels: int) -> int:
    """`channels`, rounded up to whole groups."""
    return -(-channels // ROTATION_GROUP) * ROTATION_GROUP


def _signs(depth: int) -> Tensor:
    """A fixed scramble of signs. Without it a group's mean would gather in its first channel."""
    pattern = 0x9E3779B97F4A7C15
    return torch.tensor([-1.0 if pattern >> i & 1 else 1.0 for i in range(ROTATION_GROUP)]).repeat(
        depth // ROTATION_GROUP
    )


def mix(x: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, ROTATION_GROUP)) @ HADAMARD.to(x)).flatten(-2)


def mix_head(x: Tensor) -> Tensor:
    """`mix` for a head of attention, whose last channels may go in groups of 16."""
    whole, rest = x.tensor_split([x.shape[-1] // ROTATION_GROUP * ROTATION_GROUP], -1)
    groups = [part @ (2 * HADAMARD[:16, :16]).to(x) for part in rest.split(16, -1) if part.numel()]
    return torch.cat([mix(whole), *groups] if whole.numel() else groups, -1)


def rotate(x: Tensor, channel_scale: Tensor) -> Tensor:
    """[..., channels] -> [..., depth], where `channel_scale` is [depth]."""
    return mix(F.pad(x, (0, len(channel_scale) - x.shape[-1])) * channel_scale)


@dataclass(frozen=True)
class Rotation:
    """x @ W.T = rotate(x, channel_scale) @ of_weights(W).T"""

    channel_scale: Tensor  # float32 [depth]: `channels`, padded to whole groups
    channels: int

    @classmethod
    def balanced(cls, balance: Tensor) -> Self:
        """Activations are multiplied by `balance` [channels], and weights divided."""
        depth, channels = padded(len(balance)), len(balance)
        padding = F.pad(balance, (0, depth - channels), value=1.0)
        return cls(_signs(depth).to(balance.device) * padding, channels)

    def of_weights(self, matrix: Tensor) -> Tensor:
        return rotate(matrix, 1 / self.channel_scale)

    def undo(self, rotated: Tensor) -> Tensor:
        """The inverse of `of_weights`."""
        return (mix(rotated) * self.channel_scale)[:, : self.channels]
