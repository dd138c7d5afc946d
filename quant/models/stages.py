"""A model as stages that run eagerly, one after the other, each over all the samples.

So only one stage's weights need be in memory, which is what calibration and evaluation want.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from quant.inputs.texts import Tokens, marks
from quant.models import decoder, encoder, vision
from quant.models.decoder_config import DecoderConfig
from quant.models.embedder import EmbedderConfig
from quant.models.packed import PackedTexts, as_tensor
from quant.models.parts import Parts
from quant.models.readout import DenseLayers, Readout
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


def encoder_stages(config: encoder.EncoderConfig | EmbedderConfig, longest: int) -> list[Stage]:
    """From the ids of one text of at most `longest` tokens to (logits, embedding)."""
    readout = partial(TextReadout, config.readout)
    if isinstance(config, EmbedderConfig):
        norm = partial(decoder.RmsNorm, name="norm", eps=config.decoder.eps)
        return [*text_stages(config.decoder, longest)[:-1], norm, readout]
    links = encoder.encoder_links(config)
    return [*(partial(WholeText, link, config.padding_token) for link in links), readout]


def _alone(x: Tensor) -> PackedTexts:
    """One text, by its ids or by its states, which need no ids."""
    ids = x.cpu().numpy() if x.dim() == 1 else np.zeros(len(x), np.int32)
    return PackedTexts([Tokens(ids, marks())])


class WholeText(nn.Module):
    """A link of an encoder's chain, over one text."""

    def __init__(self, link: Stage, padding_token: int | None, parts: Parts) -> None:
        super().__init__()
        self.link, self._padding_token = link(parts), padding_token

    def forward(self, x: Tensor) -> Tensor:
        _, *rest = _alone(x).encoder_inputs(self._padding_token)
        return self.link(x, *(as_tensor(values, len(x)).to(x.device) for values in rest))


class TextReadout(nn.Module):
    """[tokens, width] -> (logits, embedding). A classifier's embedding is what it pools."""

    def __init__(self, readout: Readout, parts: Parts) -> None:
        super().__init__()
        self.dense, self._readout = DenseLayers(readout, parts), readout

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        modes = self._readout.pooling or ("mean",)
        pooled = torch.cat([_alone(x).pool(x.float(), mode) for mode in modes], 1)
        output = self.dense(pooled.to(x.dtype))
        return (output, pooled) if self._readout.labels else (output[:, :0], output)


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
