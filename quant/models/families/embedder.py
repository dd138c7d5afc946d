"""A decoder of any family that sentence-transformers pools, such as Qwen3-Embedding."""

from dataclasses import replace

from torch import Tensor

from quant.errors import ModelError
from quant.formats.layer import Layer
from quant.models.embedder import EmbedderConfig
from quant.models.parts import Recipe
from quant.models.readout import Readout
from quant.sources.families import family_module
from quant.sources.source import Source
from quant.sources.weights import Weights


def read_config(source: Source) -> EmbedderConfig:
    model_type = source.config["model_type"]
    if model_type == "gpt2":
        raise ModelError(f"{source.name} embeds with GPT-2, which is not supported.")
    # Whatever head its class has goes unused.
    headless = replace(source, config=source.config | {"architectures": None})
    decoder = replace(family_module(model_type).read_config(headless), tied=True)
    return EmbedderConfig(model_type, decoder, Readout.of_pipeline(source, decoder.width))


def recipe(config: EmbedderConfig, weights: Weights) -> Recipe:
    parts = family_module(config.model_type).recipe(config.decoder, weights)

    def final_norm() -> Tensor:
        head = parts["head"]()  # The embedding table, with the norm that comes before a head.
        assert isinstance(head, Layer) and head.norm is not None
        return head.norm.weight

    return parts | {"norm": final_norm} | config.readout.recipe(weights)
