"""The vision tower of a language model, and the connector that makes its output embeddings."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from quant.formats.layer import Activation
from quant.formats.rotation import padded
from quant.inputs.tiles import TileFormat
from quant.models.parts import Parts, Recipe, prefixed
from quant.models.vision import Block, Stem, VisionConfig
from quant.sources.source import Source
from quant.sources.weights import Weights

PREFIX = "vision."  # Of the names of its parts, among the language model's.


@dataclass(frozen=True)
class TowerConfig:
    vision: VisionConfig  # Without the blocks that nothing reads.
    format: TileFormat
    out_width: int
    # The hidden states that the connector reads, side by side, each by the blocks before it.
    feature_layers: tuple[int, ...]
    dropped_tokens: int = 0  # The first ones, which the connector does not read.
    final_norm: bool = False
    shuffle: int = 1  # Squares of this many patches a side become one token.
    # With one, the connector is two layers. Otherwise it is one.
    activation: Activation | None = None
    connector_bias: bool = False

    @classmethod
    def read(cls, source: Source) -> Self | None:
        """None if the model takes no pictures."""
        family = source.tower_family
        return family.read_config(source) if family else None

    @property
    def in_width(self) -> int:
        """Of the connector."""
        return self.vision.width * len(self.feature_layers) * self.shuffle**2

    @property
    def num_weights(self) -> int:
        """In its matmuls."""
        vision, out = self.vision, self.out_width
        width, hidden = vision.width, vision.hidden
        block = (4 * width + hidden) * padded(width) + width * padded(hidden)
        connector = out * (padded(self.in_width) + padded(out) * bool(self.activation))
        return width * padded(3 * vision.patch**2) + vision.num_layers * block + connector


def tower_recipe(source: Source, weights: Weights) -> Recipe:
    """Empty if the model takes no pictures."""
    if (family := source.tower_family) is None:
        return {}
    return prefixed(PREFIX, family.recipe(family.read_config(source), weights))


class Attention(nn.Module):
    """Half of a block: [tiles, tokens, width] -> the same"""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return self.block.attend(x)


class FeedForward(Attention):
    def forward(self, x: Tensor) -> Tensor:
        return self.block.feed_forward(x)


def tower_layers(config: VisionConfig, parts: Parts) -> list[list[nn.Module]]:
    """The modules that make each hidden state from the one before it, or from the pixels."""
    blocks = [Block(config, parts, index, config.tokens) for index in range(config.num_layers)]
    halves: list[list[nn.Module]] = [[Attention(each), FeedForward(each)] for each in blocks]
    return [[Stem(config, parts)], *halves]


class Connector(nn.Module):
    """Hidden states, each [tiles, tokens, width] -> [tiles, tokens_per_tile, out_width]"""

    norm: Tensor | None

    def __init__(self, config: TowerConfig, parts: Parts) -> None:
        super().__init__()
        self.backend, self.eps, self.grid = parts.backend, config.vision.eps, config.vision.grid
        self.dropped, self.shuffle = config.dropped_tokens, config.shuffle
        self.register_buffer("norm", parts.tensor("norm") if config.final_norm else None)
        self.up = parts.linear("connector.up") if config.activation else None
        self.out = parts.linear("connector.out")

    def forward(self, *states: Tensor) -> Tensor:
        x = torch.cat([state[:, self.dropped :] for state in states], 2)
        if self.norm is not None:
            x = self.backend.layer_norm(x, self.norm[0], self.norm[1], self.eps)
        if (side := self.shuffle) > 1:
            tiles, rows, columns = x.shape[0], self.grid[0] // side, self.grid[1] // side
            squares = x.view(tiles, rows, side, columns, -1).transpose(2, 3)
            x = squares.reshape(tiles, rows * columns, -1)
        return self.out(x if self.up is None else self.up(x))
