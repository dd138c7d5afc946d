"""Live progress, and the tables at the end."""

import contextlib
import time
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from loadtest.loops import Recording
from loadtest.output import tables
from loadtest.results import Results
from loadtest.summary import Percentiles
from loadtest.units import format_number, format_seconds

_RECENT = 200  # Requests. Progress must cost the same however long the run is.


def plain_console(*, stderr: bool = False) -> Console:
    """A console that takes nothing in a string for markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextlib.contextmanager
def live_progress(title: str, recording: Recording, seconds: float | None) -> Iterator[None]:
    """One moving line on a terminal. In a log, a line as each stage starts and ends."""
    console, title = plain_console(stderr=True), tables.printable(title)

    def line() -> Table:
        bar = ProgressBar(seconds, time.perf_counter() - recording.started, width=12)
        grid = Table.grid(padding=(0, 1))
        grid.add_row(Text(title, "bold", no_wrap=True), bar, Text(_so_far(recording)))
        return grid

    if console.is_terminal:
        with Live(console=console, get_renderable=line, refresh_per_second=2, transient=True):
            yield
    else:
        console.print(f"{title} ...", soft_wrap=True)
        yield
    console.print(f"{title}: {_so_far(recording)}", soft_wrap=True)


def _so_far(recording: Recording) -> str:
    ended = len(recording.samples)
    rate = ended / (time.perf_counter() - recording.started)
    parts = [f"{ended:,} done", f"{format_number(rate)}/s"]
    if recent := Percentiles.of([s.latency for s in recording.samples[-_RECENT:] if s.reply]):
        parts.append(f"p50 {format_seconds(recent.p50)}")
    if recording.in_flight:
        parts.append(f"{recording.in_flight:,} in flight")
    if recording.failed:
        parts.append(f"{recording.failed:,} failed")
    return ", ".join(parts)


def print_results(results: Results, console: Console) -> None:
    for series in results.series:
        console.print(f"\n{tables.heading(series)}", style="bold", soft_wrap=True)
        for line in tables.setup(series):
            console.print(line, soft_wrap=True)
        for table in tables.tables(series):
            console.print()
            console.print(table.title, style="italic")
            console.print(_drawn(table))
        console.print()
        for remark in tables.remarks(series):
            console.print(remark, style="yellow", soft_wrap=True)
        if answer := tables.answer(series):
            console.print(answer, style="bold", soft_wrap=True)
    for line in tables.verdict(results):
        console.print(line, style="bold red", soft_wrap=True)


def _drawn(table: tables.Table) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        drawn.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*row)
    return drawn
