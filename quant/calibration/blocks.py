"""Calibrates a decoder layer by layer. Only one block's weights are in memory at a time."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from quant.backends.reference import ReferenceBackend
from quant.calibration.gptq import InputStatistics, round_calibrated
from quant.layers import Layer
from quant.loading import LoadedParts, float_recipe, quantized
from quant.models.decoder_config import DecoderConfig
from quant.models.parts import scheme_of
from quant.models.stages import WindowBlock, text_stages
from quant.source import Source

# Each window's values in the model as rounded so far, and in the float model.
Pairs = list[tuple[Tensor, Tensor]]


def calibrated_parts(
    source: Source, windows: Sequence[Tensor], skip: Sequence[str] = ()
) -> Iterator[tuple[str, Layer | Tensor]]:
    """All the parts of the model in w4a8, by name."""
    config, floats = DecoderConfig.read(source), float_recipe(source)
    plain = quantized(floats, "w4a8", skip)
    backend, longest = ReferenceBackend(), max(map(len, windows))
    done: dict[str, Layer] = {}

    def through(name: str, inputs: Pairs, residuals: Pairs | None = None) -> Pairs:
        """Rounds a layer for `inputs`, and applies it."""
        layer = floats[name]()
        assert isinstance(layer, Layer), f"{name} is a tensor"
        done[name] = layer
        if scheme_of(name, "w4a8", skip) == "w4a8":
            statistics = InputStatistics(layer)
            for pair in inputs:
                statistics.add(*pair)
            done[name] = round_calibrated(statistics)
        rounded, exact = backend.linear(done[name]), backend.linear(layer)
        added: Sequence[tuple[Tensor | None, Tensor | None]]
        added = residuals or [(None, None)] * len(inputs)
        return [
            (rounded(x, residual), exact(float_x, float_residual))
            for (x, float_x), (residual, float_residual) in zip(inputs, added, strict=True)
        ]

    embedding = text_stages(config, longest)[0]
    embeddings = (map(embedding(LoadedParts(each, backend)), windows) for each in (plain, floats))
    x = list(zip(*embeddings, strict=True))
    del embeddings
    remaining = dict(plain)
    for index in range(config.num_layers):
        at = f"blocks.{index}"
        attend = WindowBlock(config, LoadedParts(floats, backend), index, longest).attend
        attended = [(attend(qkv), attend(exact)) for qkv, exact in through(f"{at}.qkv", x)]
        x = through(f"{at}.out", attended, x)
        del attend, attended
        x = through(f"{at}.down", through(f"{at}.up", x), x)
        for name in list(done):
            del remaining[name]
            yield name, done.pop(name)
    for name, make in remaining.items():
        yield name, make()
