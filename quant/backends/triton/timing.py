"""Timing work on a GPU, free of the cost of launching it."""

import statistics
from collections.abc import Callable

import torch


def replay_seconds(run: Callable[[], object], repeats: int, rounds: int = 5) -> float:
    """Seconds for one `run`: the median of `rounds` replays of a CUDA graph of `repeats` runs."""
    run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(repeats):
                run()
        finally:
            graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / repeats / 1e3
