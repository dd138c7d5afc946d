"""How time and memory grow with the work, and language models of real sizes."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loadtest import workloads
from loadtest.compare import random_models, served
from loadtest.compare.isolation import in_new_process, isolated, peak_megabytes, resident_megabytes
from loadtest.compare.scoreboard import Scoreboard, median_seconds
from loadtest.requests import Model
from loadtest.summary import Percentiles
from quant import system
from quant.options import default_cache_dir
from quant.source import Source
from serve.engines.load import load_engine
from serve.engines.messages import Sampling, TextRequest
from serve.settings import ModelSettings

LONG_PROMPT = 1024


class Engine:
    """Our engine in process, where a step can be timed alone."""

    def __init__(self, model: str | Path, cache_dir: Path, **options: Any) -> None:
        settings = ModelSettings.model_validate(
            {"name": "m", "source": str(model), "device": "cpu", **options}
        )
        self._engine: Any = load_engine(settings, cache_dir, watch_onednn=False)
        self._engine.warm()
        self._ids = map(str, itertools.count())

    def image_ms(self) -> float:
        size = self._engine.card.preprocessing
        row = (np.zeros((size.height, size.width, 3), np.uint8),)
        return median_seconds(lambda: self._engine.run([row])) * 1e3

    def step_ms(self, streams: int, context: int) -> float:
        """A step that decodes one token for each stream."""
        ids = self._begin(streams, context)
        steps = [self._engine.step()[1].seconds for _ in range(16)]
        for id in ids:
            self._engine.cancel(id)
        return float(np.median(steps)) * 1e3

    def gap_ms(self) -> float:
        """The p99 between one stream's tokens while another's long prompt is prefilled."""
        [running], arriving = self._begin(1, 16), self._add(LONG_PROMPT)
        times, ids = [time.perf_counter()], []
        while arriving not in ids:
            ids = [update.id for update in self._engine.step()[0]]
            if running in ids:
                times.append(time.perf_counter())
        for id in (running, arriving):
            self._engine.cancel(id)
        gaps = Percentiles.of(np.diff(times))
        assert gaps is not None
        return gaps.p99 * 1e3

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


def tenfold(board: Scoreboard, vision: str, text: str) -> None:
    """Each pair is some work, and ten times as much."""
    cache = default_cache_dir()
    for streams, context in [(6, 64), (60, 64), (1, 512), (1, 5120)]:
        with isolated(Engine, text, cache, prefix_cache=False) as engine:
            case = f"{streams} × {context} tokens"
            board.note("A decoding step", "ms", {case: engine.step_ms(streams, context)})
            board.note("Resident memory", "MB", {case: engine.megabytes()["resident"]})
    with tempfile.TemporaryDirectory() as scratch:
        for side in (224, 704):
            folder = random_models.with_picture_size(
                Source.open(vision).folder, Path(scratch, str(side)), side
            )
            with isolated(Engine, folder, cache, max_batch=1) as engine:
                board.note("An image", "ms", {f"{side} pixels square": engine.image_ms()})
                board.note(
                    "Resident memory",
                    "MB",
                    {f"{side} pixels square": engine.megabytes()["resident"]},
                )
    requests = workloads.images(workloads.synthetic_pictures(500, 375))
    for count in (1, 10):
        start, case = time.perf_counter(), f"{count} × {vision}"
        with served.serving(*(f"copy{i}={vision}" for i in range(count))) as server:
            board.note("Start-up", "s", {case: time.perf_counter() - start})
            latency = served.latency_ms(server.address, requests, 2.0, Model("copy0", "vision"))
            board.note("An image over gRPC", "ms", {case: latency})
            board.note("Memory of the whole server", "MB", {case: served.memory_megabytes(server)})
    board.figures.sort(key=lambda figure: figure.work)


def real_size(board: Scoreboard, shape: str, scheme: str, text: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = Source.open(text).folder
        folder = in_new_process(
            random_models.write_decoder, Path(scratch, "model"), shape, tokenizer
        )
        cache = Path(scratch, "cache")
        for label in ("cold", "again"):
            began = time.perf_counter()
            with isolated(Engine, folder, cache, scheme=scheme, max_context=2048) as engine:
                board.note(f"{shape} {scheme}, start-up", "s", {label: time.perf_counter() - began})
                board.note(f"{shape} {scheme}, memory, {label}", "MB", engine.megabytes())
                if label == "again":
                    _decode(board, f"{shape} {scheme}", engine, shape)


def _decode(board: Scoreboard, work: str, engine: Engine, shape: str) -> None:
    width, *_, vocabulary, tied = random_models.SHAPES[shape]
    # A step reads every weight but those of a table that is only looked up.
    read = engine.megabytes()["weights"] - (0 if tied else vocabulary * width / 1e6)
    rates = {
        "a plain sum": read_bandwidth,
        "decoding one stream": lambda: read / engine.step_ms(1, 16),
    }
    board.race(f"{work}, reading memory", "GB/s", rates)
    board.note(
        f"{work}, between tokens",
        "ms",
        {"alone": engine.step_ms(1, 16), f"p99 beside a prompt of {LONG_PROMPT}": engine.gap_ms()},
    )


def read_bandwidth() -> float:
    torch.set_num_threads(system.usable_cpus())
    values = torch.ones(1 << 28)
    return values.nbytes / median_seconds(values.sum, 0.3) / 1e9
