"""A text encoder's texts, packed into flat batches of tokens."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from quant.inputs.texts import Tokens
from quant.runners.encoder import EncoderRunner
from serve.engines.buckets import Warm, covering, fill, to_warm
from serve.engines.cards import Card, EncoderInput
from serve.engines.encode.engine import OnPass, Results
from serve.engines.messages import Row, unit_vectors
from serve.errors import ServeError

OUTPUT = 0  # A row's only one: its embedding, or its logits.


class PackedNetwork:
    def __init__(self, runner: EncoderRunner, card: Card, warm: Warm) -> None:
        self.weight_bytes = runner.weight_bytes
        self.to_warm = {f"{size} tokens": size for size in to_warm(warm, runner.buckets)}
        self._runner, self._card = runner, card

    takes = staticmethod(EncoderInput.takes)

    def split(self, rows: Sequence[Row]) -> Iterator[tuple[slice, int]]:
        most = self._runner.max_texts
        for span, tokens in fill(self._card.weigh(rows), self._card.batch_capacity):
            for start in range(span.start, span.stop, most):
                yield (
                    slice(start, min(start + most, span.stop)),
                    covering(self._runner.buckets, tokens),
                )

    def forward(self, rows: Sequence[Row], bucket: int, on_pass: OnPass) -> Results:
        readout = self._runner.config.readout
        outputs = self._runner(cast(Sequence[Tokens], rows), on_pass).numpy()
        finite = np.isfinite(outputs).all(1).tolist()
        # As in sentence-transformers, a model's own cut comes after it has normalized.
        outputs = (unit_vectors(outputs) if readout.normalize else outputs)[:, : readout.dimensions]
        return [
            (output,) if is_finite else ServeError("the model's answer to this text is not finite")
            for output, is_finite in zip(outputs, finite, strict=True)
        ]

    def run_zeros(self, bucket: int) -> None:
        self._runner.warm(bucket)
