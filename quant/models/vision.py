"""The Vision Transformer, as a chain of modules: a stem, blocks, and a tail."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from quant.images import Preprocessing
from quant.layers import Activation
from quant.models.parts import Parts
from quant.options import ClassScores, Pooling


@dataclass(frozen=True)
class VisionConfig:
    preprocessing: Preprocessing
    patch: int
    width: int
    hidden: int  # Of the feed-forward layer.
    heads: int
    num_layers: int
    activation: Activation
    eps: float
    lead_tokens: int  # The class token, and DeiT's distillation token.
    labels: tuple[str, ...]  # Empty if there is no classifier.
    # What the classifier reads: the class token, both lead tokens, or the class token and the mean.
    classifier_input: Literal["cls", "lead", "cls_and_mean"]
    class_scores: ClassScores = "softmax"
    qkv_bias: bool = True
    gated: bool = False
    fixed_positions: bool = False  # The position embeddings are for pictures of just this size.

    @property
    def grid(self) -> tuple[int, int]:
        return self.preprocessing.height // self.patch, self.preprocessing.width // self.patch

    @property
    def tokens(self) -> int:
        return self.lead_tokens + self.grid[0] * self.grid[1]


class Stem(nn.Module):
    """[images, 3, height, width] -> [images, tokens, width]"""

    lead: Tensor
    positions: Tensor

    def __init__(self, config: VisionConfig, parts: Parts) -> None:
        super().__init__()
        self.patch, self.grid = config.patch, config.grid
        self.project = parts.linear("patches")
        self.register_buffer("lead", parts.tensor("lead_tokens"))
        self.register_buffer("positions", parts.tensor("positions"))

    def forward(self, pixels: Tensor) -> Tensor:
        (rows, columns), patch, images = self.grid, self.patch, pixels.shape[0]
        pixels = pixels[:, :, : rows * patch, : columns * patch].to(self.lead.dtype)
        patches = pixels.reshape(images, 3, rows, patch, columns, patch).permute(0, 2, 4, 1, 3, 5)
        x = self.project(patches.reshape(images, rows * columns, -1))
        return torch.cat([self.lead.expand(images, -1, -1), x], 1) + self.positions


class Block(nn.Module):
    """[images, tokens, width] -> [images, kept, width]: the first `kept` tokens go on."""

    def __init__(self, config: VisionConfig, parts: Parts, index: int, kept: int) -> None:
        super().__init__()
        self.backend, self.heads, self.kept = parts.backend, config.heads, kept
        self.qkv, self.out, self.up, self.down = (
            parts.linear(f"blocks.{index}.{name}") for name in ("qkv", "out", "up", "down")
        )

    def forward(self, x: Tensor) -> Tensor:
        attended = self.backend.attention(self.qkv(x), self.heads, self.kept)
        x = self.out(attended, x if self.kept == x.shape[1] else x[:, : self.kept])
        return self.down(self.up(x), x)


class Tail(nn.Module):
    """The last block and the heads: [images, tokens, width] -> (logits, embedding)"""

    norm: Tensor

    def __init__(self, config: VisionConfig, parts: Parts, pooling: Pooling) -> None:
        super().__init__()
        self.backend, self.eps, self.lead_tokens = parts.backend, config.eps, config.lead_tokens
        self.pooling, self.reads = pooling, config.classifier_input
        # Where nothing reads the patches' outputs, the last block does not compute them.
        needs_patches = pooling == "mean" or self.reads == "cls_and_mean"
        kept = config.tokens if needs_patches else config.lead_tokens
        self.block = Block(config, parts, config.num_layers - 1, kept)
        self.classifier = parts.linear("classifier") if config.labels else None
        self.register_buffer("norm", parts.tensor("norm"))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.backend.layer_norm(self.block(x), self.norm[0], self.norm[1], self.eps)
        embedding = self._mean(x) if self.pooling == "mean" else x[:, 0]
        if self.classifier is None:
            return embedding[:, :0].float(), embedding.float()
        if self.reads == "cls_and_mean":
            features = torch.cat([x[:, 0], self._mean(x)], 1)
        else:
            features = x[:, : self.lead_tokens].flatten(1) if self.reads == "lead" else x[:, 0]
        return self.classifier(features).float(), embedding.float()

    def _mean(self, x: Tensor) -> Tensor:
        return self.backend.mean(x[:, self.lead_tokens :])
