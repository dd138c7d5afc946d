"""A model as stages that run eagerly, one after the other, each over all the samples.

So only one stage's weights need be in memory, which is what calibration and evaluation want.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from quant.models import decoder, vision
from quant.models.decoder_config import DecoderConfig
from quant.models.parts import Parts
from quant.ops import BLOCK_SIZE, AttentionMetadata

Stage = Callable[[Parts], nn.Module]


def vision_stages(config: vision.VisionConfig) -> list[Stage]:
    """From a batch of pixels to (logits, embedding)."""
    blocks = range(config.num_layers - 1)
    return [
        partial(vision.Stem, config),
        *(partial(vision.Block, config, index=i, kept=config.tokens) for i in blocks),
        partial(vision.Tail, config, pooling="cls"),
    ]


def text_stages(config: DecoderConfig, longest: int) -> list[Stage]:
    """From the ids of one window of at most `longest` tokens to its logits."""
    return [
        partial(decoder.Embedding, config),
        *(partial(WindowBlock, config, index=i, longest=longest) for i in range(config.num_layers)),
        partial(decoder.Head, config),
    ]


class WindowBlock(nn.Module):
    """A decoder block over one whole sequence: [tokens, width] -> [tokens, width]"""

    def __init__(self, config: DecoderConfig, parts: Parts, index: int, longest: int) -> None:
        super().__init__()
        blocks, device = -(-longest // BLOCK_SIZE), parts.backend.device
        rope = config.blocks[index].rope
        table = rope.table(longest).to(device) if rope else None
        cache = parts.backend.kv_cache(config.blocks[index].attention, blocks, parts.int8_attention)
        self.block = decoder.Block(config, parts, index, cache, table)
        self._table = torch.arange(blocks, dtype=torch.int32, device=device)[None]

    def forward(self, x: Tensor) -> Tensor:
        positions = torch.arange(len(x), dtype=torch.int32, device=x.device)
        starts = positions.new_tensor([0, len(x)])
        return self.block(x, AttentionMetadata(positions, starts, self._table))
