"""What one model runs on: threads, a checked back end, and its graphs' policy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from quant import system
from quant.backends.choose import choose
from quant.cache import ModelCache
from quant.compile.cuda_graphs import graphs_for
from quant.compile.graphs import Compilation, Graphs
from quant.events import Emit, discard
from quant.options import LoadOptions, Scheme
from quant.source import DEFAULT_SCHEME, Source


class Runtime:
    def __init__(
        self, options: LoadOptions, emit: Emit = discard, source: Source | None = None
    ) -> None:
        """Give `source` if it may be a checkpoint, which has a scheme of its own."""
        self.options, self.emit = options, emit
        self.scheme: Scheme = source.scheme(options) if source else options.scheme or DEFAULT_SCHEME
        self.threads = options.threads or system.usable_cpus()
        torch.set_num_threads(self.threads)
        self.backend, self.backend_reason = choose(options, self.scheme)
        self.device = self.backend.device
        self._compilation = Compilation(self.backend, emit, options.on_unwarmed)

    def cache_for(self, model: Any) -> ModelCache:
        """The disk cache of the model that `model`, any JSON, identifies."""
        identity = [model, self.scheme, self.options.skip, self.backend.name]
        return ModelCache(self.options.cache_dir, identity)

    def compile(self, modules: Sequence[nn.Module], cache: ModelCache, buckets: int) -> Graphs:
        """`modules` as a chain of graphs, for about `buckets` shapes."""
        return graphs_for(modules, self._compilation, cache.graphs, buckets)

    def mark_ready(self) -> None:
        """Ends warm-up: from here on a compile is a recompile."""
        self._compilation.ready = True
