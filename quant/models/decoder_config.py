"""All that is known of a language model before its weights are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from quant.backends.base import BLOCK_SIZE, AttentionShape
from quant.errors import ModelError
from quant.layers import Activation
from quant.models.parts import scheme_of
from quant.models.rope import Rope
from quant.options import Scheme
from quant.rotation import padded
from quant.source import Source
from quant.weights import Weights

_BITS: dict[Scheme, float] = {"w8": 8, "w8a8": 8, "w4a8": 4.5}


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
    end_tokens: frozenset[int]  # The configs'. The tokenizer may name one more.
    biased: frozenset[str] = frozenset()  # The layers of a block that may have a bias.
    qk_norm: bool = False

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

    def weight_bytes(self, scheme: Scheme, skip: Sequence[str] = (), float_bits: int = 32) -> int:
        """An estimate, which leaves out scales and norms. `float_bits` is the back end's."""
        bits = _BITS | {"none": float_bits}
        layers = sum(
            rows * padded(inputs) * bits[scheme_of(name, scheme, skip)]
            for name, (rows, inputs) in self._layer_shapes().items()
        )
        positions = 0 if self.rope else self.max_positions * self.width * float_bits
        return int(layers + positions) // 8

    def _layer_shapes(self) -> dict[str, tuple[int, int]]:
        shape, width = self.attention[0], self.width
        block = {
            "qkv": ((shape.heads + 2 * shape.kv_heads) * shape.head_dim, width),
            "out": (width, shape.heads * shape.head_dim),
            "up": ((1 + self.gated) * self.hidden, width),
            "down": (width, self.hidden),
        }
        tables = ["head"] if self.tied else ["head", "embedding"]
        return dict.fromkeys(tables, (self.vocab_size, width)) | {
            f"blocks.{i}.{name}": size
            for i in range(self.num_layers)
            for name, size in block.items()
        }


def read_tied(source: Source, embedding: str, *, default: bool) -> bool:
    """As in transformers, a stored head that differs from the embedding outranks the config."""
    if not source.config.get("tie_word_embeddings", default):
        return False
    if source.checkpoint:
        return source.checkpoint.dimensions.get("tables") != 2
    return not Weights(source).differ("lm_head.weight", embedding)


def read_end_tokens(source: Source) -> frozenset[int]:
    tokens: list[int] = []
    for config in (source.json("generation_config.json") or {}, source.config):
        given = config.get("eos_token_id")
        tokens += given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in tokens):
        raise ModelError(f"{source.name} has the eos_token_id {tokens}. Make each a whole number.")
    return frozenset(tokens)
