"""Runs the vision tower for as long as each step allows, and holds the features that it makes."""

import math
import time
from collections.abc import Iterable, Iterator

from torch import Tensor

from quant.runners.tower import TowerRunner
from serve.engines.generate.step import ScheduledTile, TileResult
from serve.engines.lifecycle import client_error
from serve.engines.messages import Tile

_LEARNING_RATE = 0.3
# A stage that lost its core counts as no slower than this times the prediction.
_MOST_SURPRISE = 1.5


class TileEncoder:
    def __init__(self, runner: TowerRunner) -> None:
        self.runner = runner
        self._features: dict[bytes, Tensor] = {}
        self._stage_seconds = [math.inf] * runner.num_stages  # Until they have been timed.
        self._digest: bytes | None = None  # Of the tile that is under way.
        self._stages: Iterator[Tensor | None] = iter(())
        self._num_done, self._spent = 0, 0.0

    def run(self, work: ScheduledTile) -> TileResult:
        """One stage, and as many more as should end in time."""
        tile, started = work.tile, time.perf_counter()
        if tile.digest != self._digest:
            self._digest, self._stages = tile.digest, self.runner.encode(tile.pixels)
            self._num_done, self._spent = 0, 0.0
        try:
            while (features := self._run_stage()) is None:
                seconds = time.perf_counter() - started
                if seconds + self._stage_seconds[self._num_done] > work.seconds:
                    return TileResult(seconds)
        except Exception as error:
            self._digest = None
            return TileResult(time.perf_counter() - started, error=client_error(error))
        self._features[tile.digest] = features
        self._digest, self._stages = None, iter(())
        return TileResult(time.perf_counter() - started, total_seconds=self._spent)

    def features(self, tiles: Iterable[Tile], start: int, end: int) -> list[tuple[int, Tensor]]:
        """Those of a prompt's tokens from `start` to `end`, as a `Chunk` takes them."""
        return [
            (
                max(tile.start - start, 0),
                self._features[tile.digest][max(start - tile.start, 0) : end - tile.start],
            )
            for tile in tiles
            if tile.start < end and start < tile.end
        ]

    def evict(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            del self._features[digest]

    def _run_stage(self) -> Tensor | None:
        started, stage = time.perf_counter(), self._num_done
        features = next(self._stages)
        seconds, predicted = time.perf_counter() - started, self._stage_seconds[stage]
        self._num_done += 1
        self._spent += seconds
        if seconds < predicted / _MOST_SURPRISE:  # No accident makes a stage faster.
            self._stage_seconds[stage] = seconds
        else:
            error = min(seconds, _MOST_SURPRISE * predicted) - predicted
            self._stage_seconds[stage] += _LEARNING_RATE * error
        return features
