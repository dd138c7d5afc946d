"""Learns how long steps take on this machine, so that they can be sized in time."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from serve.engines.buckets import covering
from serve.engines.generate.step import ScheduledChunk

# Guesses, for until steps of several kinds have been timed: the tokens whose matmuls take as long
# as reading the weights, and the context at which a token's attention takes as long as its matmuls.
_RIDGE_TOKENS, _RIDGE_CONTEXT = 8, 4096
# Reading a context from memory takes about as long as this many tokens' attention over it.
_READ_TOKENS = 3
_LEARNING_RATE = 0.3
# A step that lost its core, or compiled, counts as no slower than this times the prediction.
_MOST_SURPRISE = 1.5
# No accident makes a step this much faster than predicted, so the earlier ones were the accident.
_LEAST_SURPRISE = 1 / 3


class Work(NamedTuple):
    tokens: int = 0
    pairs: int = 0  # Of a query and a key.

    @classmethod
    def of(cls, chunks: Iterable[ScheduledChunk]) -> "Work":
        tokens = pairs = 0
        for chunk in chunks:
            tokens += len(chunk.tokens)
            pairs += _pairs(chunk.start, len(chunk.tokens))
        return cls(tokens, pairs)

    def with_chunk(self, start: int, count: int) -> "Work":
        return Work(self.tokens + count, self.pairs + _pairs(start, count))

    def with_token(self, position: int) -> "Work":
        """One more in a chunk that is counted already."""
        return Work(self.tokens + 1, self.pairs + position)


def _pairs(start: int, count: int) -> int:
    return (count + _READ_TOKENS) * (start + count // 2)


class StepTimer:
    """A roofline with a rounded corner, for the matmuls, plus attention:

    seconds = hypot(weights, per_token * tokens) + per_pair * pairs
    """

    def __init__(self, buckets: Sequence[int] = ()) -> None:
        """With `buckets`, a step costs as much as the one that it is padded to."""
        self.is_measured = False
        self._buckets = buckets
        self._weights = 1.0
        self._per_token = 1 / _RIDGE_TOKENS
        self._per_pair = self._per_token / _RIDGE_CONTEXT

    def seconds(self, work: Work) -> float:
        return math.hypot(self._weights, self._matmuls(work)) + self._per_pair * work.pairs

    def is_memory_bound(self, work: Work) -> bool:
        return self.is_measured and self._matmuls(work) < self._weights

    def record(self, work: Work, seconds: float) -> None:
        """Each term takes its share of the blame for the error. The first step scales them all."""
        predicted = self.seconds(work)
        error, shares = seconds / predicted, (1.0, 1.0, 1.0)
        if self.is_measured and error > _LEAST_SURPRISE:
            error = min(error, _MOST_SURPRISE) ** _LEARNING_RATE
            attention = self._per_pair * work.pairs / predicted
            memory = self._weights**2 / (self._weights**2 + self._matmuls(work) ** 2)
            # Only small steps tell what the weights take. Among large ones alone, that term would
            # swallow the cost of sampling, and further tokens would seem cheap.
            memory *= work.tokens <= _RIDGE_TOKENS
            shares = ((1 - attention) * memory, (1 - attention) * (1 - memory), attention)
        self._weights *= error ** shares[0]
        self._per_token *= error ** shares[1]
        self._per_pair *= error ** shares[2]
        self.is_measured = True

    def _matmuls(self, work: Work) -> float:
        return self._per_token * (
            covering(self._buckets, work.tokens) if self._buckets else work.tokens
        )
