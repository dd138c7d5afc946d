"""A model that reads whole texts, compiled for each bucket of token counts."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quant.execute.loading import load
from quant.execute.runtime import Runtime
from quant.inputs.texts import Tokens
from quant.models.embedder import EmbedderConfig, embedder_chain
from quant.models.encoder import EncoderConfig, encoder_links
from quant.models.packed import PackedTexts, as_tensor
from quant.models.parts import PartsUnder
from quant.models.readout import DenseLayers
from quant.ops import BLOCK_SIZE
from quant.sources.source import Source


class EncoderRunner:
    """An encoder takes a batch in one pass, so the largest bucket must hold it. A decoder that
    embeds takes it in as many as it needs, and keeps keys and values between them."""

    def __init__(
        self,
        source: Source,
        runtime: Runtime,
        config: EncoderConfig | EmbedderConfig,
        buckets: Sequence[int],
        *,
        max_context: int,
        max_texts: int,
        prefix: str = "",
    ) -> None:
        """`prefix` comes before the names of its parts, if it is one tower of two."""
        self.config, self.buckets, self.max_texts = config, buckets, max_texts
        self._runtime, self._table_width = runtime, -(-max_context // BLOCK_SIZE)
        # A CUDA graph copies its inputs to the GPU itself.
        self._device = "cpu" if runtime.backend.captures else runtime.device
        with load(source, runtime) as (loaded, cache):
            parts = PartsUnder(prefix, loaded)
            if isinstance(config, EncoderConfig):
                chain, row_inputs = [link(parts) for link in encoder_links(config)], 4
            else:  # Each text leaves less than a block unused.
                num_blocks = max(max_context, buckets[-1]) // BLOCK_SIZE + max_texts
                chain, row_inputs = (
                    embedder_chain(config.decoder, parts, num_blocks, max_context),
                    2,
                )
            dense = DenseLayers(config.readout, parts)
        self.weight_bytes = loaded.weight_bytes
        self._body = runtime.compile(chain, cache, buckets, row_inputs)
        self._dense = runtime.compile([dense], cache, [max_texts], 1) if dense.layers else None

    @torch.inference_mode()
    def __call__(self, texts: Sequence[Tokens], on_pass: Callable[[], None]) -> Tensor:
        """float32 [texts, outputs], on the CPU, before it is normalized or cut."""
        packed, readout, states = PackedTexts(texts), self.config.readout, []
        for count, inputs in self._passes(packed):
            states.append(self._body(*(x.to(self._device) for x in inputs))[:count].float())
            on_pass()
        hidden = torch.cat(states) if len(states) > 1 else states[0]
        pooled = [packed.pool(hidden, mode, readout.end_token) for mode in readout.pooling]
        return self._read_out(torch.cat(pooled, 1)).cpu()

    @torch.inference_mode()
    def warm(self, bucket: int) -> None:
        """Runs padding alone, and the dense layers."""
        nothing = np.zeros(0, np.int64)
        inputs = [as_tensor(nothing, bucket) for _ in ("tokens", "positions")]
        if isinstance(self.config, EncoderConfig):
            inputs += [as_tensor(nothing, bucket), as_tensor(nothing.reshape(0, 2), bucket)]
        else:
            inputs += [as_tensor(nothing, self.max_texts + 1), self._block_tables(nothing)]
        self._body(*(x.to(self._device) for x in inputs))
        if dense := self.config.readout.dense:
            self._read_out(
                torch.zeros(self.max_texts, dense[0].inputs, device=self._runtime.device)
            )

    def _passes(self, packed: PackedTexts) -> Iterator[tuple[int, list[Tensor]]]:
        """How many tokens each has, and its inputs."""
        total = len(packed.ids)
        if isinstance(self.config, EncoderConfig):
            rows, inputs = (
                self._body.padded(total),
                packed.encoder_inputs(self.config.padding_token),
            )
            yield total, [as_tensor(values, rows) for values in inputs]
            return
        tables = self._block_tables(packed.lengths)
        starts = np.pad(
            packed.starts, (0, self.max_texts + 1 - len(packed.starts)), constant_values=total
        )
        for at in range(0, total, self.buckets[-1]):
            count = min(self.buckets[-1], total - at)
            rows = self._body.padded(count)
            flat = [as_tensor(each[at : at + count], rows) for each in (packed.ids, packed.places)]
            yield count, [*flat, as_tensor((starts - at).clip(0, count), len(starts)), tables]

    def _block_tables(self, lengths: np.ndarray) -> Tensor:
        """The texts' blocks lie one after the other."""
        counts, columns = -(-lengths // BLOCK_SIZE), np.arange(self._table_width)
        tables = ((counts.cumsum() - counts)[:, None] + columns) * (columns < counts[:, None])
        return as_tensor(tables, self.max_texts)[None]

    def _read_out(self, pooled: Tensor) -> Tensor:
        if self._dense is None:
            return pooled
        x, count = pooled.to(self._runtime.backend.dtype), len(pooled)
        if self._dense.needs_padding:
            x = F.pad(x, (0, 0, 0, self.max_texts - count))
        return self._dense(x)[:count]
