"""The figures of one recording."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loadtest.loops import TIMED_OUT, Recording, Sample
from loadtest.requests import Reply
from loadtest.units import format_seconds

_BUSY = 0.85  # Of one core, which is all that an event loop can use.
_HARMLESS_LAG = 0.01
# The values that each percentile needs. Of fewer, it would be the greatest under another name.
NEEDED = {"p50": 1, "p95": 20, "p99": 100}


@dataclass(frozen=True)
class Percentiles:
    """In seconds, by nearest rank: each is a value that was really seen."""

    mean: float
    p50: float
    p95: float
    p99: float
    max: float
    count: int  # Of the values that were measured.

    @classmethod
    def of(cls, values: ArrayLike) -> Self | None:
        ordered = np.sort(np.asarray(values, dtype=float))
        if not ordered.size:
            return None
        ranks = [-(-ordered.size * percent // 100) for percent in (50, 95, 99, 100)]
        p50, p95, p99, greatest = (float(ordered[rank - 1]) for rank in ranks)
        return cls(float(ordered.mean()), p50, p95, p99, greatest, ordered.size)

    def known(self) -> dict[str, float]:
        """The percentiles that there are enough values for, lowest first."""
        return {name: getattr(self, name) for name, least in NEEDED.items() if self.count >= least}


@dataclass(frozen=True)
class Summary:
    requests: int  # That ended, well or not.
    seconds: float
    throughput: float  # Answers a second, without errors.
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    latency: Percentiles | None
    time_to_first_token: Percentiles | None
    time_between_tokens: Percentiles | None
    time_between_pieces: Percentiles | None
    errors: dict[str, int]
    error_examples: dict[str, str]
    warnings: tuple[str, ...]

    @property
    def failed(self) -> int:
        return sum(self.errors.values())


def summarize(recording: Recording) -> Summary:
    replies = [(sample.due, sample.reply) for sample in recording.samples if sample.reply]
    streams = [(due, reply.arrivals) for due, reply in replies if reply.arrivals]
    between_tokens, between_pieces = _gaps([reply for _, reply in replies])
    seconds = recording.seconds or 1.0  # Nothing has ended in a loop that never began.
    latency = Percentiles.of([sample.latency for sample in timed(recording)])
    return Summary(
        requests=len(recording.samples),
        seconds=recording.seconds,
        throughput=len(replies) / seconds,
        prompt_tokens_per_second=sum(reply.prompt_tokens for _, reply in replies) / seconds,
        output_tokens_per_second=sum(reply.output_tokens for _, reply in replies) / seconds,
        latency=latency,
        time_to_first_token=Percentiles.of([arrivals[0] - due for due, arrivals in streams]),
        time_between_tokens=between_tokens,
        time_between_pieces=between_pieces,
        errors=dict(Counter(s.error for s in recording.samples if s.error).most_common()),
        error_examples=dict(recording.error_examples),
        warnings=tuple(_warnings(recording, latency)),
    )


def _gaps(replies: Sequence[Reply]) -> tuple[Percentiles | None, Percentiles | None]:
    """The times between tokens, and between the pieces that carried them.

    A server may hold tokens back to send several at once, so those of a piece share its wait.
    """
    if not (replies := [reply for reply in replies if len(reply.arrivals) > 1]):
        return None, None
    waits = np.concatenate([np.diff(reply.arrivals) for reply in replies])
    tokens = np.concatenate([_tokens_after_first_piece(reply) for reply in replies])
    shares = Percentiles.of(np.repeat(waits / tokens, np.rint(tokens).astype(int)))
    return shares and replace(shares, count=waits.size), Percentiles.of(waits)


def _tokens_after_first_piece(reply: Reply) -> NDArray[np.float64]:
    if len(reply.piece_tokens) == len(reply.arrivals):
        return np.array(reply.piece_tokens[1:], dtype=float)
    # OpenAI's protocol tells only the total. The first piece is taken to hold one token.
    pieces = len(reply.arrivals) - 1
    return np.full(pieces, max(1.0, (reply.output_tokens - 1) / pieces))


def timed(recording: Recording) -> list[Sample]:
    """The samples whose latency counts.

    A quick refusal would flatter the server, and so would leaving out a request that timed out.
    """
    return [sample for sample in recording.samples if sample.error in (None, TIMED_OUT)]


def falls_behind(samples: Sequence[Sample]) -> bool:
    """Whether latency grew all through a steady load, as it does past the server's capacity."""
    ordered = sorted(samples, key=lambda sample: sample.due)
    third = len(ordered) // 3
    if third < 5:
        return False
    first, last = ordered[:third], ordered[-third:]
    before, after = (median(sample.latency for sample in part) for part in (first, last))
    elapsed = last[third // 2].due - first[third // 2].due
    # A load 5% over capacity adds 50 ms of waiting each second.
    return after > 2 * before and after - before > 0.05 * elapsed


def _warnings(recording: Recording, latency: Percentiles | None) -> list[str]:
    warnings = []
    if recording.seconds >= 0.5 and (busy := recording.cpu_seconds / recording.seconds) > _BUSY:
        warnings.append(
            f"The generator used {busy:.0%} of a core, so it may be the bottleneck. "
            "Share the load between several generators."
        )
    lag = Percentiles.of(recording.lags)
    if lag and latency and lag.p99 > max(_HARMLESS_LAG, 0.1 * latency.p99):
        warnings.append(
            f"The generator ran late by {format_seconds(lag.p99)} at times, which is part of the "
            "latencies. Give it a core of its own."
        )
    if recording.abandoned:
        warnings.append(
            f"Left out: {len(recording.abandoned)} in flight at the interruption, "
            f"of which the oldest had waited {format_seconds(max(recording.abandoned))}."
        )
    return warnings
