"""The text encoder. It sees a flat batch of tokens, whichever texts they belong to.

Each module takes the previous one's output, and then the same int32 inputs: `positions` and
`segments` [tokens], and the `spans` of `Backend.packed_attention`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from quant.formats.layer import Activation
from quant.inputs.texts import TextFormat, read_text_format
from quant.inputs.tokenizer import TokenizerFiles
from quant.models.parts import Parts
from quant.models.readout import Readout
from quant.sources.source import Source


@dataclass(frozen=True)
class EncoderConfig:
    vocab_size: int
    max_positions: int  # Tokens of a text.
    width: int
    hidden: int  # Of the feed-forward layer.
    heads: int
    num_layers: int
    activation: Activation
    eps: float
    readout: Readout
    # CLIP normalizes each sublayer's input, and the last output. BERT normalizes the embeddings,
    # and each sum of a sublayer and its residual.
    pre_norm: bool = False
    causal: bool = False
    segments: int = 0  # How many it has embeddings for.
    # RoBERTa counts positions from after this token's id, and does not count the token.
    padding_token: int | None = None
    relative_bias: bool = False
    fixed_length: bool = False  # Every text is padded to `max_positions`, and the padding is read.

    def read_text_format(self, source: Source) -> tuple[TokenizerFiles, TextFormat, int]:
        return read_text_format(source, self.max_positions, self.segments, self.fixed_length)


class LayerNorm(nn.Module):
    affine: Tensor  # [2, width]: the weight and the bias.

    def __init__(self, parts: Parts, name: str, eps: float) -> None:
        super().__init__()
        self.backend, self.eps = parts.backend, eps
        self.register_buffer("affine", parts.tensor(name))

    def forward(self, x: Tensor, *_: Tensor) -> Tensor:
        return self.backend.layer_norm(x, self.affine[0], self.affine[1], self.eps)


class Embeddings(nn.Module):
    """int32 [tokens] -> [tokens, width]"""

    positions: Tensor
    segments: Tensor | None

    def __init__(self, config: EncoderConfig, parts: Parts) -> None:
        super().__init__()
        self.table = parts.linear("embedding")
        self.register_buffer("positions", parts.tensor("positions"))
        self.register_buffer("segments", parts.tensor("segments") if config.segments else None)
        self.norm = None if config.pre_norm else LayerNorm(parts, "norm", config.eps)

    def forward(self, tokens: Tensor, positions: Tensor, segments: Tensor, _: Tensor) -> Tensor:
        x = self.table.lookup(tokens)
        if self.segments is not None:
            x = x + self.segments[segments]
        x = x + self.positions[positions]
        return x if self.norm is None else self.norm(x)


class Block(nn.Module):
    """[tokens, width] -> [tokens, width]. A norm before a sublayer is part of its first matmul."""

    bias: Tensor | None

    def __init__(self, config: EncoderConfig, parts: Parts, index: int) -> None:
        super().__init__()
        at = f"blocks.{index}"
        self.backend, self.int8 = parts.backend, parts.int8_attention
        self.heads, self.causal = config.heads, config.causal
        self.qkv, self.out, self.up, self.down = (
            parts.linear(f"{at}.{name}") for name in ("qkv", "out", "up", "down")
        )
        self.attention_norm, self.mlp_norm = (
            nn.Identity() if config.pre_norm else LayerNorm(parts, f"{at}.{name}", config.eps)
            for name in ("attention_norm", "mlp_norm")
        )
        bias = parts.tensor("relative_bias") if config.relative_bias else None
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor, positions: Tensor, segments: Tensor, spans: Tensor) -> Tensor:
        attended = self.backend.packed_attention(
            self.qkv(x), spans, self.bias, self.heads, self.causal, self.int8
        )
        x = self.attention_norm(self.out(attended, x))
        return self.mlp_norm(self.down(self.up(x), x))


def encoder_links(config: EncoderConfig) -> list[Callable[[Parts], nn.Module]]:
    """What makes each module of the chain."""
    blocks = [partial(Block, config, index=index) for index in range(config.num_layers)]
    last = [partial(LayerNorm, name="norm", eps=config.eps)] if config.pre_norm else []
    return [partial(Embeddings, config), *blocks, *last]
