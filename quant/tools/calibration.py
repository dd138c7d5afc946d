"""Calibrates a decoder layer by layer. Only one block's weights are in memory at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NoReturn

from torch import Tensor, nn

from quant.backends.reference import ReferenceBackend
from quant.execute.loading import LoadedParts, float_recipe, quantized
from quant.formats.layer import Layer
from quant.models.decoder_config import DecoderConfig
from quant.models.parts import Recipe, scheme_of
from quant.models.stages import WindowBlock, text_stages
from quant.ops import Linear
from quant.sources.source import Source
from quant.tools.gptq import InputStatistics, round_calibrated

_IN_ORDER = ("qkv", "out", "up", "down")


def calibrated_parts(
    source: Source, windows: Sequence[Tensor], skip: Sequence[str] = ()
) -> Iterator[tuple[str, Layer | Tensor]]:
    """All the parts of the model in w4a8, by name."""
    config, floats = DecoderConfig.read(source), float_recipe(source)
    plain = quantized(floats, "w4a8", skip)
    backend, longest = ReferenceBackend(), max(map(len, windows))
    embedding = text_stages(config, longest)[0]
    embeddings = (map(embedding(LoadedParts(each, backend)), windows) for each in (plain, floats))
    # Each window's values in the model as rounded so far, and in the float model.
    x = list(zip(*embeddings, strict=True))
    del embeddings
    remaining = dict(plain)
    for index in range(config.num_layers):
        names = [f"blocks.{index}.{name}" for name in _IN_ORDER]
        exact = {name: backend.linear(_layer(floats, name)) for name in names}
        rounded = dict(exact)  # Each layer meets the inputs that the rounded ones before it give.

        def block_of(linears: dict[str, Linear], index: int = index) -> WindowBlock:
            return WindowBlock(config, LoadedParts(floats, backend, linears), index, longest)

        for name in names:
            layer = _layer(floats, name)
            # Each expert's hidden channels are its own, so they have no statistics in common.
            has_inputs = layer.experts == 1 or name.endswith(".up")
            if scheme_of(name, "w4a8", skip) == "w4a8" and has_inputs:
                statistics, blocks = InputStatistics(layer), (block_of(rounded), block_of(exact))
                for pair in x:
                    statistics.add(*map(partial(_input_of, exact[name]), blocks, pair))
                layer = round_calibrated(statistics)
            else:
                layer = _layer(plain, name)
            rounded[name] = backend.linear(layer)
            del remaining[name]
            yield name, layer
        ours, theirs = block_of(rounded), block_of(exact)
        x = [(ours(own), theirs(float_x)) for own, float_x in x]
    for name, make in remaining.items():
        yield name, make()


def _layer(recipe: Recipe, name: str) -> Layer:
    layer = recipe[name]()
    assert isinstance(layer, Layer), f"{name} is a tensor"
    return layer


class _Reached(Exception):
    """Ends a forward pass early, with a layer's input."""


def _input_of(linear: Linear, block: nn.Module, x: Tensor) -> Tensor:
    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> NoReturn:
        raise _Reached(inputs[0])

    try:
        with linear.register_forward_pre_hook(stop):
            block(x)
    except _Reached as reached:
        return reached.args[0]
    raise AssertionError("the block never runs this layer")
