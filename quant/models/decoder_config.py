"""All that is known of a language model before its weights are read."""

from dataclasses import dataclass
from typing import Self

from quant.backends.base import BLOCK_SIZE, AttentionShape
from quant.errors import ModelError
from quant.layers import Activation
from quant.models.rope import Rope
from quant.options import Scheme
from quant.source import Source

_BITS: dict[Scheme, float] = {"none": 32, "w8": 8, "w8a8": 8, "w4a8": 4.5}


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    max_positions: int
    width: int
    hidden: int  # Of the feed-forward layer.
    activation: Activation
    gated: bool
    eps: float
    attention: tuple[AttentionShape, ...]  # One for each layer.
    rope: Rope | None  # None if positions are learned.
    tied: bool  # The head is the embedding table.
    end_tokens: frozenset[int]

    @classmethod
    def read(cls, source: Source) -> Self:
        return source.family.read_config(source)

    @property
    def num_layers(self) -> int:
        return len(self.attention)

    @property
    def kv_bytes_per_token(self) -> int:
        depth = -(-self.attention[0].head_dim // BLOCK_SIZE) * BLOCK_SIZE
        return self.num_layers * 2 * self.attention[0].kv_heads * depth * 2

    def weight_bytes(self, scheme: Scheme) -> int:
        """An estimate, which leaves out scales and norms."""
        shape = self.attention[0]
        attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        blocks = self.num_layers * self.width * (attention + (2 + self.gated) * self.hidden)
        tables = (1 if self.tied else 2) * self.vocab_size * self.width
        return int(blocks * _BITS[scheme] + tables * max(_BITS[scheme], 8)) // 8


def read_end_tokens(source: Source) -> frozenset[int]:
    tokens: list[int] = []
    for config in (source.json("generation_config.json") or {}, source.config):
        given = config.get("eos_token_id")
        tokens += given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in tokens):
        raise ModelError(f"{source.name} has the eos_token_id {tokens}. Make each a whole number.")
    return frozenset(tokens)
