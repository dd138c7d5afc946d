"""A language model's vision tower, compiled in stages so that other work can come between."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quant.execute.graphs import Graphs
from quant.execute.loading import load
from quant.execute.runtime import Runtime
from quant.models.parts import PartsUnder
from quant.models.tower import PREFIX, Connector, TowerConfig, tower_layers
from quant.sources.source import Source


class TowerRunner:
    """It takes one tile at a time, whose tokens are rows enough for any matmul."""

    def __init__(self, source: Source, runtime: Runtime, config: TowerConfig) -> None:
        self.config, self._device = config, runtime.device
        with load(source, runtime) as (loaded, cache):
            parts = PartsUnder(PREFIX, loaded)
            layers, connector = tower_layers(config.vision, parts), Connector(config, parts)
        self.weight_bytes = loaded.weight_bytes

        # On a CPU half a block takes as long as several steps of decoding. A GPU needs no pause.
        self._stages: list[tuple[Graphs, int]] = []  # Each with the layer that it ends in.
        chain = []
        for index, modules in enumerate(layers):
            for module in modules:
                chain.append(module)
                is_read = index in config.feature_layers and module is modules[-1]
                if is_read or not runtime.backend.captures:
                    self._stages.append((runtime.compile(chain, cache, [1], row_inputs=1), index))
                    chain = []
        self._connector = runtime.compile([connector], cache, [1], len(config.feature_layers))
        self.num_stages = len(self._stages) + 1

    def encode(self, tile: NDArray[np.uint8]) -> Iterator[Tensor | None]:
        """Each `next` runs one stage. The last gives the features: [tokens_per_tile, width]."""
        pixels = self.config.vision.preprocessing.normalize(tile)
        x, layers = torch.from_numpy(pixels)[None].to(self._device), self.config.feature_layers
        states = {}
        for graphs, layer in self._stages:
            x = graphs(x)
            if layer in layers:
                states[layer] = x
            yield None
        features = self._connector(*(states[layer] for layer in layers))[0]
        torch.get_device_module(self._device).synchronize(self._device)  # So that it can be timed.
        yield features

    def warm(self) -> None:
        size = self.config.vision.preprocessing
        list(self.encode(np.zeros((size.height, size.width, 3), np.uint8)))
