"""A decoder whose last states are pooled, and never reach its head."""

from dataclasses import dataclass

from torch import Tensor, nn

from quant.inputs.texts import TextFormat, read_text_format
from quant.inputs.tokenizer import TokenizerFiles
from quant.models.decoder import Embedding, RmsNorm, layer_ranges
from quant.models.decoder_config import DecoderConfig
from quant.models.kv_layout import KvLayout
from quant.models.parts import Parts
from quant.models.readout import Readout
from quant.sources.source import Source


@dataclass(frozen=True)
class EmbedderConfig:
    model_type: str
    decoder: DecoderConfig
    readout: Readout

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    @property
    def width(self) -> int:
        return self.decoder.width

    @property
    def num_layers(self) -> int:
        return self.decoder.num_layers

    def read_text_format(self, source: Source) -> tuple[TokenizerFiles, TextFormat, int]:
        return read_text_format(source, self.decoder.default_context)


class FinalNorm(RmsNorm):
    def forward(self, x: Tensor, *_: Tensor) -> Tensor:
        return super().forward(x)


def embedder_chain(
    config: DecoderConfig, parts: Parts, num_blocks: int, max_context: int
) -> list[nn.Module]:
    """All layers share one block table: no block is freed before its text ends."""
    layout = KvLayout.of([0] * config.num_layers, max_context)
    ranges = layer_ranges(config, parts, layout, num_blocks, max_context)
    return [Embedding(config, parts), *ranges, FinalNorm(parts, "norm", config.eps)]
