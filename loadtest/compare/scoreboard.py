"""Runs contenders in turn, and keeps and prints their figures."""

import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich import box
from rich.table import Table

from loadtest.output.tables import printable
from loadtest.output.terminal import plain_console
from loadtest.units import format_number
from quant import system

Measure = Callable[[], float]

BEST_PEER = "the best peer, in each round"

_SETTLE_SECONDS = 0.2  # Thread pools spin for a while after their last call.


@dataclass(frozen=True)
class Figure:
    work: str
    contender: str
    unit: str
    values: list[float]  # One for each round.
    # How many times better than the peer it was in each round.
    ratios: list[float] = field(default_factory=list)


class Scoreboard:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.threads = system.usable_cpus()
        self.figures: list[Figure] = []

    def race(
        self,
        work: str,
        unit: str,
        contenders: Mapping[str, Measure],
        *,
        rounds: int | None = None,
        warm_up: bool = True,
        peers: int = 1,
    ) -> dict[str, list[float]]:
        """Each round runs every contender once, so that a slow spell hits all alike."""
        self.announce(work)
        values: dict[str, list[float]] = {name: [] for name in contenders}
        for round in range(-warm_up, rounds or self.rounds):
            for name in in_turn(contenders, round):
                value = contenders[name]()
                if round >= 0:
                    values[name].append(value)
        self.record(work, unit, values, peers=peers)
        return values

    def announce(self, work: str) -> None:
        plain_console(stderr=True).print(f"{printable(work)} ...")

    def record(
        self, work: str, unit: str, values: Mapping[str, Sequence[float]], *, peers: int = 1
    ) -> None:
        """Each contender's rounds. Ratios are over the best of the first `peers` in each round.

        More is better in a unit of rate, and less in others.
        """
        rate = unit.endswith("/s")
        if peers > 1:
            rounds = zip(*list(values.values())[:peers], strict=True)
            values = {BEST_PEER: [(max if rate else min)(each) for each in rounds], **values}
        for place, (name, own) in enumerate(values.items()):
            first = next(iter(values.values()))
            pairs = zip(own, first, strict=True) if peers and place else ()
            ratios = [a / b if rate else b / a for a, b in pairs]
            self.figures.append(Figure(work, name, unit, list(own), ratios))

    def note(self, work: str, unit: str, values: Mapping[str, float]) -> None:
        """Figures that are taken once."""
        self.figures += [Figure(work, name, unit, [value]) for name, value in values.items()]

    def report(self, json_file: Path | None) -> None:
        machine = f"{system.cpu_name()}, {self.threads} threads"
        table = Table("Work", "Contender", "Median", "Range", "Over the first", box=box.SIMPLE_HEAD)
        table.caption, last_work = machine, ""
        for figure in self.figures:
            ratios = figure.ratios
            table.add_row(
                "" if figure.work == last_work else printable(figure.work),
                printable(figure.contender),
                _quantity(statistics.median(figure.values), figure.unit),
                _range(figure.values),
                f"{statistics.median(ratios):.2f}× ({_range(ratios) or 'once'})" if ratios else "",
            )
            last_work = figure.work
        console = plain_console()
        console.width = console.width if console.is_terminal else 160
        console.print(table)
        if json_file:
            document = {"machine": machine, "figures": [asdict(figure) for figure in self.figures]}
            json_file.write_text(json.dumps(document, indent=1))


def in_turn(names: Iterable[str], round: int) -> Iterator[str]:
    """Backwards in every other round, and each once the last one's threads are at rest."""
    for name in list(names)[:: -1 if round % 2 else 1]:
        time.sleep(_SETTLE_SECONDS)
        yield name


def fastest(variants: Mapping[str, Measure], *, rate: bool) -> dict[str, Measure]:
    """The one of a peer's settings that does best in a trial."""
    best = max if rate else min
    trial = {name: best(measure(), measure()) for name, measure in variants.items()}
    name = best(trial, key=trial.__getitem__)
    return {name: variants[name]}


def median_seconds(call: Callable[[], object], seconds: float = 1.0) -> float:
    """The median time of calls repeated for about `seconds`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _quantity(value: float, unit: str) -> str:
    """Correlations and cosines differ in their fourth decimal."""
    return f"{value:.4f}" if not unit and 0.1 <= value <= 1 else f"{_number(value)} {unit}"


def _number(value: float) -> str:
    return f"{value:.2g}" if abs(value) < 0.1 else format_number(value)


def _range(values: list[float]) -> str:
    return f"{_number(min(values))}–{_number(max(values))}" if len(values) > 1 else ""
