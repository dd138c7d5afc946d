"""The words and figures that the terminal and the report both show, as plain text."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loadtest.results import Results, Series, Stage
from loadtest.summary import Percentiles
from loadtest.units import format_number, format_seconds

_UNKNOWN = "-"
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]  # One for each stage, in order.


def printable(text: str) -> str:
    """Servers and files supply text that a terminal must not take for commands."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def heading(series: Series) -> str:
    return printable(f"{series.model} on {', '.join(series.targets)}")


def tables(series: Series) -> Iterator[Table]:
    def table(title: str, header: list[str], cells: Callable[[Stage], list[str]]) -> Table:
        rows = [[str(stage.load), *cells(stage)] for stage in series.stages]
        return Table(title, ["Load", *header], rows)

    yield table("Requests", ["Requests", "Errors", "Answers/s", "p50", "p95", "p99"], _requests)
    if series.kind == "text":
        header = ["Prompt tokens/s", "Output tokens/s"]
        yield table("Tokens", header, _tokens)
        header = ["First p50", "p95", "p99", "Between p50", "p95", "p99"]
        yield table("Time to first token, and between tokens", header, _token_times)
    if any(stage.activity for stage in series.stages):
        header = ["Mean batch", "Commonest sizes", "Recompiles", "oneDNN misses"]
        yield table("Server", header, _activity)


def remarks(series: Series) -> Iterator[str]:
    """Errors by code, warnings, and why each rate of a sweep was too high."""
    yield from map(printable, series.notes)
    for stage in series.stages:
        summary, lines = stage.summary, list(stage.summary.warnings)
        lines += [
            f"{count} × {code}: {summary.error_examples[code]}"
            for code, count in summary.errors.items()
        ]
        if series.swept and stage.load.rate and stage.breaches:
            lines.append(f"Missed the objective: {'; '.join(stage.breaches)}.")
        elif stage.falls_behind:
            lines.append("Latency kept growing: this rate is more than the server can take.")
        yield from (printable(f"{stage.load}: {line}") for line in lines)


def answer(series: Series) -> str | None:
    """How much it can take."""
    if series.best:
        return f"Highest rate within the objective: {series.best.load}."
    peak = max(series.stages, key=lambda stage: stage.summary.throughput)
    if series.swept or not peak.summary.throughput or not peak.summary.latency:
        return None
    return (
        f"Highest throughput: {format_number(peak.summary.throughput)} answers/s "
        f"({peak.load}), with a p99 of {format_seconds(peak.summary.latency.p99)}."
    )


def verdict(results: Results) -> list[str]:
    """Empty for a run that ended within its limits."""
    lines = [printable(f"Failed: {failure}.") for failure in results.failures]
    return [*lines, "Interrupted: these results are partial."] if results.interrupted else lines


def _percentiles(values: Percentiles | None) -> list[str]:
    if values is None:
        return [_UNKNOWN] * 3
    return [format_seconds(value) for value in (values.p50, values.p95, values.p99)]


def _requests(stage: Stage) -> list[str]:
    summary = stage.summary
    counts = [f"{summary.requests:,}", f"{summary.failed:,}", format_number(summary.throughput)]
    return counts + _percentiles(summary.latency)


def _tokens(stage: Stage) -> list[str]:
    rates = stage.summary.prompt_tokens_per_second, stage.summary.output_tokens_per_second
    return [format_number(rate) if rate else _UNKNOWN for rate in rates]


def _token_times(stage: Stage) -> list[str]:
    summary = stage.summary
    return _percentiles(summary.time_to_first_token) + _percentiles(summary.time_between_tokens)


def _activity(stage: Stage) -> list[str]:
    if not (activity := stage.activity):
        return [_UNKNOWN] * 4
    total = sum(activity.batch_sizes.values())
    commonest = Counter(activity.batch_sizes).most_common(2)
    return [
        f"{activity.mean_batch_size:.1f}" if activity.mean_batch_size else _UNKNOWN,
        ", ".join(f"{size} ({count / total:.0%})" for size, count in commonest),
        str(activity.count("recompile")),
        str(activity.count("miss")),
    ]
