"""Language models of real sizes: start-up, memory and decoding."""

import tempfile
import time
from pathlib import Path

import torch

from loadtest.compare import random_models
from loadtest.compare.isolation import in_new_process, isolated
from loadtest.compare.probe import Probe
from loadtest.compare.scoreboard import Scoreboard, median_seconds
from quant import system
from quant.sources.source import Source


def measure(board: Scoreboard, shape: str, scheme: str, text: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = Source.open(text).folder
        folder = in_new_process(
            random_models.write_decoder, Path(scratch, "model"), shape, tokenizer
        )
        cache = Path(scratch, "cache")
        for label in ("cold", "again"):
            began = time.perf_counter()
            with isolated(Probe, folder, cache, scheme=scheme, max_context=2048) as engine:
                board.note(f"{shape} {scheme}, start-up", "s", {label: time.perf_counter() - began})
                board.note(f"{shape} {scheme}, memory, {label}", "MB", engine.megabytes())
                if label == "again":
                    _decode(board, f"{shape} {scheme}", engine, shape)


def _decode(board: Scoreboard, work: str, engine: Probe, shape: str) -> None:
    read = engine.megabytes()["weights"] * random_models.SHAPES[shape].share_read()
    rates = {
        "a plain sum": read_bandwidth,
        "decoding one stream": lambda: read / engine.step_ms(1, 16),
    }
    board.race(f"{work}, reading memory", "GB/s", rates)
    board.note(f"{work}, between tokens", "ms", {"one stream": engine.step_ms(1, 16)})


def read_bandwidth() -> float:
    torch.set_num_threads(system.usable_cpus())
    values = torch.ones(1 << 28)
    return values.nbytes / median_seconds(values.sum, 0.3) / 1e9
