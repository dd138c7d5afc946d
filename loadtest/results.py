"""The outcome of a run: a series for each model, and a stage for each level of load."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from loadtest.loops import Recording
from loadtest.requests import Kind, Replica
from loadtest.scrape import Activity
from loadtest.summary import Summary
from loadtest.units import format_number


@dataclass(frozen=True)
class Load:
    """A closed loop's clients, or an open loop's rate. With neither, a trace sets the times."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        if self.concurrency:
            return f"{self.concurrency} client{'s' if self.concurrency > 1 else ''}"
        return f"{format_number(self.rate)}/s" if self.rate else "trace"


@dataclass(frozen=True)
class Stage:
    load: Load
    recording: Recording
    summary: Summary
    falls_behind: bool
    breaches: tuple[str, ...]  # Of the limits on latency and errors.
    whole: bool  # False if an interruption cut it short.
    activity: Activity | None = None


@dataclass
class Series:
    name: str
    targets: tuple[str, ...]
    model: str
    kind: Kind
    workload: str
    stages: list[Stage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    swept: bool = False
    replicas: tuple[Replica, ...] = ()  # As the run began.
    stream_interval: float | None = None
    task: str = ""

    @property
    def best(self) -> Stage | None:
        """In a sweep, the stage with the highest rate that met the objective."""
        trials = [stage for stage in self.stages if self.swept and stage.load.rate and stage.whole]
        met = [stage for stage in trials if not stage.breaches]
        return max(met, key=lambda stage: stage.load.rate or 0, default=None)


@dataclass
class Results:
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    series: list[Series] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    interrupted: bool = False
