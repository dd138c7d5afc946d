"""Limits that set the exit code, and that a sweep takes as its objective."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BaseModel, Field, PlainValidator

from loadtest.loops import TIMED_OUT
from loadtest.results import Series
from loadtest.summary import Summary
from loadtest.units import format_number, format_seconds, parse_seconds


@dataclass(frozen=True)
class ErrorLimit:
    amount: float
    percent: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"(\d+)|(\d*\.?\d+)\s*%", text.strip())):
            raise ValueError("write a count such as 0, or a share such as 0.5%")
        return cls(float(match[1] or match[2]), percent=bool(match[2]))

    def allows(self, failed: int, requests: int) -> bool:
        return failed * 100 <= self.amount * requests if self.percent else failed <= self.amount

    def __str__(self) -> str:
        return f"{self.amount:g}{'%' if self.percent else ''}"


# A bare 500 that was meant as milliseconds would be a limit that cannot fail, so it is refused.
Latency = Annotated[float, PlainValidator(lambda value: parse_seconds(str(value)))]
Errors = Annotated[ErrorLimit, PlainValidator(lambda value: ErrorLimit.parse(str(value)))]


class Thresholds(BaseModel):
    max_p50: Latency | None = Field(None, description="Median latency, such as 250ms.")
    max_p95: Latency | None = Field(None, description="p95 latency.")
    max_p99: Latency | None = Field(None, description="p99 latency.")
    max_first_token: Latency | None = Field(None, description="p99 of the time to first token.")
    max_between_tokens: Latency | None = Field(None, description="p99 of the time between tokens.")
    max_errors: Errors | None = Field(None, description="Errors in a stage: a count, or 0.5%.")
    max_recompiles: int | None = Field(None, ge=0, description="Recompiles of a model.")
    max_misses: int | None = Field(None, ge=0, description="oneDNN cache misses of a model.")
    min_throughput: float | None = Field(
        None, gt=0, description="Answers a second in a model's best stage."
    )

    @property
    def needs_metrics(self) -> bool:
        return self.max_recompiles is not None or self.max_misses is not None

    def has_objective(self, *, text: bool) -> bool:
        limits = [self.max_p50, self.max_p95, self.max_p99]
        if text:
            limits += [self.max_first_token, self.max_between_tokens]
        return any(limit is not None for limit in limits)

    def breaches(self, summary: Summary, *, text: bool) -> Iterator[str]:
        """What one stage did beyond the limits on latency and errors."""
        if not summary.throughput:
            yield "no request was answered"
            return
        checks = [
            ("p50", self.max_p50, summary.latency, "p50"),
            ("p95", self.max_p95, summary.latency, "p95"),
            ("p99", self.max_p99, summary.latency, "p99"),
        ]
        token_checks = [
            ("p99 to first token", self.max_first_token, summary.time_to_first_token, "p99"),
            ("p99 between tokens", self.max_between_tokens, summary.time_between_tokens, "p99"),
        ]
        # A request that timed out leaves no token times, so a stalled server would pass.
        timed_out = summary.errors.get(TIMED_OUT, 0)
        if text and timed_out * 100 > summary.requests:
            for name, limit, *_ in token_checks:
                if limit is not None:
                    yield f"{name} is not known, as {timed_out} of {summary.requests} timed out"
        elif text:
            checks += token_checks
        for name, limit, percentiles, which in checks:
            if limit is None:
                continue
            if percentiles is None:
                yield f"{name} could not be measured"
            elif (value := getattr(percentiles, which)) > limit:
                if which not in percentiles.known():
                    name = f"{name}, taken as the slowest of {percentiles.count},"
                yield f"{name} is {format_seconds(value)}, over {format_seconds(limit)}"
        if self.max_errors and not self.max_errors.allows(summary.failed, summary.requests):
            yield f"{summary.failed} of {summary.requests} failed, over {self.max_errors}"

    def failures(self, series: Series) -> Iterator[str]:
        """Why a series fails the run. A sweep may break its objective on the way to its answer."""
        judged = series.stages
        if not series.swept:
            yield from (f"at {s.load}, {breach}" for s in judged for breach in s.breaches)
        elif series.best:
            judged = [series.best]
        else:
            yield "no rate met the objective"

        throughput = max((stage.summary.throughput for stage in judged), default=0.0)
        if self.min_throughput and throughput < self.min_throughput:
            yield f"throughput is {format_number(throughput)}/s, under {self.min_throughput:g}/s"

        activities = [stage.activity for stage in series.stages if stage.activity]
        if self.needs_metrics and len(activities) < len(series.stages):
            yield "the server's metrics could not be read after each stage"
        recompiles = sum(activity.count("recompile") for activity in activities)
        if self.max_recompiles is not None and recompiles > self.max_recompiles:
            yield f"recompiles: {recompiles}, over {self.max_recompiles}"
        misses = sum(activity.count("miss") for activity in activities)
        if self.max_misses is not None and misses > self.max_misses:
            yield f"oneDNN cache misses: {misses}, over {self.max_misses}"
