"""Our engine in process, where a step can be timed alone."""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np

from loadtest.compare import served
from loadtest.compare.isolation import peak_megabytes, resident_megabytes
from loadtest.compare.scoreboard import median_seconds
from serve.engines.cards import ImageInput
from serve.engines.load import load_engine
from serve.engines.messages import Sampling, TextRequest
from serve.settings import ModelSettings


def warm_engine(model: str | Path, cache_dir: Path, **options: Any) -> Any:
    settings = {"name": "m", "source": str(model), "device": "cpu", **options}
    engine = load_engine(ModelSettings.model_validate(settings), cache_dir, watch_onednn=False)
    engine.warm()
    return engine


class Probe:
    def __init__(self, model: str | Path, cache_dir: Path, **options: Any) -> None:
        self._engine = warm_engine(model, cache_dir, **options)
        self._ids = map(str, itertools.count())

    def image_ms(self) -> float:
        size = self._engine.card[ImageInput].preprocessing
        row = (np.zeros((size.height, size.width, 3), np.uint8),)
        return median_seconds(lambda: self._engine.run([row])) * 1e3

    def step_ms(self, streams: int, context: int) -> float:
        """A step that decodes one token for each stream."""
        ids = self._begin(streams, context)
        steps = [self._engine.step()[1].seconds for _ in range(16)]
        for id in ids:
            self._engine.cancel(id)
        return float(np.median(steps)) * 1e3

    def prefill_ms(self, context: int) -> float:
        start = time.perf_counter()
        [id] = self._begin(1, context)
        self._engine.cancel(id)
        return (time.perf_counter() - start) * 1e3

    def megabytes(self) -> dict[str, float]:
        weights = self._engine.info.weight_bytes / 1e6
        return {"weights": weights, "resident": resident_megabytes(), "peak": peak_megabytes()}

    def _add(self, context: int) -> str:
        id = next(self._ids)
        self._engine.add(
            TextRequest(id, served.random_prompt(context), Sampling(1000, seed=0, ignore_eos=True))
        )
        return id

    def _begin(self, streams: int, context: int) -> list[str]:
        ids = [self._add(context) for _ in range(streams)]
        waiting = set(ids)
        while waiting:
            waiting -= {update.id for update in self._engine.step()[0]}
        return ids
