"""The words and figures that the terminal and the report both show, as plain text."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loadtest.requests import Replica
from loadtest.results import Results, Series, Stage
from loadtest.summary import NEEDED, Percentiles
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


def setup(series: Series) -> Iterator[str]:
    """What was measured: a line for each kind of replica, and the workload."""
    for kind, count in Counter(map(_replica, series.replicas)).items():
        yield printable(f"{count} replica{'s' if count > 1 else ''}{kind}")
    yield printable(series.workload)


def _replica(replica: Replica) -> str:
    source = f" of {replica.source}" if replica.source else ""
    backend = f"{replica.backend} {replica.instruction_set}".strip()
    hardware = replica.processor or replica.device
    if replica.device == "cpu" and (threads := replica.threads):
        hardware = f"{threads} thread{'s' if threads > 1 else ''} of {hardware}"
    return f"{source}: scheme {replica.scheme}, back end {backend}, on {hardware}"


def tables(series: Series) -> Iterator[Table]:
    def table(title: str, header: list[str], cells: Callable[[Stage], list[str]]) -> Table:
        rows = [[str(stage.load), *cells(stage)] for stage in series.stages]
        return Table(title, ["Load", *header], rows)

    yield table("Requests", ["Requests", "Errors", "Answers/s", *NEEDED, "Max"], _requests)
    if series.kind == "encoder" and any(s.summary.prompt_tokens_per_second for s in series.stages):
        yield table("Tokens", ["Tokens/s"], lambda stage: _tokens(stage)[:1])
    if series.kind == "text":
        header = ["Prompt tokens/s", "Output tokens/s"]
        yield table("Tokens", header, _tokens)
        yield table("Time to first token", [*NEEDED, "Max"], _first_token)
        yield table("Time between tokens", [*NEEDED, "Longest pause"], _between_tokens)
    if any(stage.activity for stage in series.stages):
        header = ["Mean batch", "Commonest sizes", "Recompiles", "oneDNN misses"]
        yield table("Server", header, _activity)


def remarks(series: Series) -> Iterator[str]:
    """Errors by code, warnings, and why each rate of a sweep was too high."""
    yield from map(printable, series.notes)
    latencies = (stage.summary.latency for stage in series.stages)
    if any(latency and "p99" not in latency.known() for latency in latencies):
        yield f"A p95 needs {NEEDED['p95']} requests in a stage, and a p99 {NEEDED['p99']}."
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
    name, seconds = peak.summary.latency.known().popitem()
    return (
        f"Highest throughput: {format_number(peak.summary.throughput)} answers/s "
        f"({peak.load}), with a {name} of {format_seconds(seconds)}."
    )


def verdict(results: Results) -> list[str]:
    """Empty for a run that ended within its limits."""
    lines = [printable(f"Failed: {failure}.") for failure in results.failures]
    return [*lines, "Interrupted: these results are partial."] if results.interrupted else lines


def _percentiles(values: Percentiles | None) -> list[str]:
    known = values.known() if values else {}
    return [format_seconds(known[name]) if name in known else _UNKNOWN for name in NEEDED]


def _max(values: Percentiles | None) -> str:
    return format_seconds(values.max) if values else _UNKNOWN


def _requests(stage: Stage) -> list[str]:
    summary = stage.summary
    counts = [f"{summary.requests:,}", f"{summary.failed:,}", format_number(summary.throughput)]
    return [*counts, *_percentiles(summary.latency), _max(summary.latency)]


def _tokens(stage: Stage) -> list[str]:
    rates = stage.summary.prompt_tokens_per_second, stage.summary.output_tokens_per_second
    return [format_number(rate) if rate else _UNKNOWN for rate in rates]


def _first_token(stage: Stage) -> list[str]:
    times = stage.summary.time_to_first_token
    return [*_percentiles(times), _max(times)]


def _between_tokens(stage: Stage) -> list[str]:
    summary = stage.summary
    return [*_percentiles(summary.time_between_tokens), _max(summary.time_between_pieces)]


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
