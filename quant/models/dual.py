"""Two towers that embed pictures and texts into one space: CLIP and SigLIP."""

from dataclasses import dataclass

from quant.models.encoder import EncoderConfig
from quant.models.vision import VisionConfig
from quant.sources.source import Source

TEXT = "text."  # Before the names of the text tower's parts.
# A part [2]: the factor and the bias that make a logit of a picture's and a text's cosine.
LOGIT_SCALE = "logit_scale"


@dataclass(frozen=True)
class DualConfig:
    vision: VisionConfig
    text: EncoderConfig


def vision_config(source: Source) -> VisionConfig:
    """Of a vision model, or of a dual encoder's tower for pictures."""
    config = source.family.read_config(source)
    return config.vision if isinstance(config, DualConfig) else config
