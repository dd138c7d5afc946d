"""From the states of a text's tokens to its vector or its logits: pooling, then dense layers."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor, nn

from quant.errors import ModelError
from quant.formats.layer import Layer
from quant.models.parts import Parts, Recipe
from quant.options import ClassScores
from quant.sources.pipeline import Dense, PoolingMode
from quant.sources.source import Source
from quant.sources.weights import Weights


@dataclass(frozen=True)
class Readout:
    pooling: tuple[PoolingMode, ...]  # Their results are joined. Empty if the files name none.
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None
    labels: tuple[str, ...] = ()  # If it gives logits.
    class_scores: ClassScores = "softmax"
    # For CLIP a text ends at the first token with this id, or with -1 at its highest id.
    end_token: int | None = None

    @classmethod
    def of_pipeline(cls, source: Source, width: int) -> Self:
        pipeline = source.pipeline
        width *= len(pipeline.pooling)
        for layer in pipeline.dense:
            if layer.inputs != width:
                raise ModelError(
                    f"{source.name} gives {width} values to {layer.name}, which takes "
                    f"{layer.inputs}. Check that its modules belong together."
                )
            width = layer.outputs
        return cls(pipeline.pooling, pipeline.dense, pipeline.normalize, pipeline.dimensions)

    def output_width(self, width: int) -> int:
        whole = self.dense[-1].outputs if self.dense else width * len(self.pooling)
        return min(whole, self.dimensions or whole)

    def recipe(self, weights: Weights) -> Recipe:
        def layer(dense: Dense) -> Layer:
            merged = weights.linear({dense.name: dense.outputs}, dense.inputs, bias=dense.bias)
            return Layer(*merged, None, "none" if dense.activation == "tanh" else dense.activation)

        return {f"readout.{n}": partial(layer, dense) for n, dense in enumerate(self.dense)}


class DenseLayers(nn.Module):
    """[texts, inputs] -> float32 [texts, outputs]"""

    def __init__(self, readout: Readout, parts: Parts) -> None:
        super().__init__()
        self.backend, self.tanh = parts.backend, [d.activation == "tanh" for d in readout.dense]
        self.layers = nn.ModuleList(parts.linear(f"readout.{n}") for n in range(len(self.tanh)))

    def forward(self, x: Tensor) -> Tensor:
        for layer, tanh in zip(self.layers, self.tanh, strict=True):
            x = self.backend.soft_cap(layer(x), 1.0) if tanh else layer(x)
        return x.float()
