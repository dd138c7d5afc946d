"""Latency against throughput, and latency over time."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from loadtest.output.tables import heading
from loadtest.results import Series, Stage

_BLUE, _ORANGE, _RED, _PURPLE, _GREY = "#2563eb", "#d97706", "#dc2626", "#9333ea", "#6b7280"
_PERCENTILES = {"p99": "#1e3a8a", "p95": _BLUE, "p50": "#7dabf8"}
_MARKS = {"recompile": ("recompile", _RED, "-"), "miss": ("oneDNN miss", _PURPLE, ":")}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # A model's name may hold dollar signs.
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


def save_plot(all_series: Sequence[Series], path: Path) -> None:
    """A row of two plots for each series, in the format that the file's name asks for."""
    with matplotlib.rc_context(_STYLE):
        _figure(all_series, titled=True).savefig(path, dpi=130)


def inline_svg(series: Series) -> str:
    file = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        _figure([series], titled=False).savefig(file, format="svg", dpi=160, metadata=unsigned)
    svg = file.getvalue()
    return svg[svg.index("<svg") :]


def _figure(all_series: Sequence[Series], *, titled: bool) -> Figure:
    figure = Figure(figsize=(10.5, 3.9 * len(all_series)), layout="constrained")
    rows = figure.subfigures(len(all_series), squeeze=False)[:, 0]
    for series, row in zip(all_series, rows, strict=True):
        if titled:
            row.suptitle(heading(series), fontweight="bold")
        left, right = row.subplots(1, 2, width_ratios=(2, 3))
        _against_throughput(left, series)
        _over_time(right, series)
    return figure


def _against_throughput(axes: Axes, series: Series) -> None:
    axes.set(title="Latency against throughput", xlabel="answers a second")
    stages = [stage for stage in series.stages if stage.summary.latency]
    closed = sorted((s for s in stages if not s.load.rate), key=lambda s: s.load.concurrency or 0)
    opened = sorted((s for s in stages if s.load.rate), key=lambda s: s.load.rate or 0)
    for percentile, color in _PERCENTILES.items():
        for group, marker in ((closed, "s-"), (opened, "o-")):
            if points := [_points(s)[percentile] for s in group if percentile in _points(s)]:
                xs, ys = zip(*points, strict=True)
                axes.plot(xs, ys, marker, color=color, markersize=4, label=percentile)
    # The rates of a sweep crowd together, so only its answer is named.
    for stage in [*closed, series.best] if series.best else stages:
        axes.annotate(
            str(stage.load),
            max(_points(stage).values()),
            xytext=(0, 7),
            textcoords="offset points",
            ha="center",
            color=_GREY,
            fontsize=8,
        )
    if series.best:
        best = series.best.summary.throughput
        axes.axvline(best, color=_GREY, linestyle="--", linewidth=1, label="highest rate")
    axes.set_xlim(0, 1.08 * max((s.summary.throughput for s in stages), default=0) or 1)
    _finish(axes)


def _points(stage: Stage) -> dict[str, tuple[float, float]]:
    known = stage.summary.latency.known() if stage.summary.latency else {}
    return {name: (stage.summary.throughput, seconds) for name, seconds in known.items()}


def _over_time(axes: Axes, series: Series) -> None:
    axes.set(title="Latency over time", xlabel="seconds, at which a request was due")
    origin = series.stages[0].recording.started
    for index, stage in enumerate(series.stages):
        start = stage.recording.started - origin
        end = start + stage.recording.seconds
        axes.axvspan(start, end, color="#f3f4f6", zorder=0)
        axes.text(
            (start + end) / 2,
            0.98 - 0.05 * (index % 2) * (len(series.stages) > 6),
            str(stage.load),
            transform=axes.get_xaxis_transform(),
            ha="center",
            va="top",
            color=_GREY,
            fontsize=8,
        )
        for mark in stage.activity.marks if stage.activity else ():
            label, color, style = _MARKS[mark.kind]
            axes.axvline(mark.time - origin, color=color, linestyle=style, linewidth=1, label=label)

    samples = [sample for stage in series.stages for sample in stage.recording.samples]
    streams = [(s.due, s.reply.arrivals) for s in samples if s.reply and s.reply.arrivals]
    for label, color, marker, points in (
        ("answer", _BLUE, "o", [(s.due, s.latency) for s in samples if s.reply]),
        ("first token", _ORANGE, "o", [(due, arrivals[0] - due) for due, arrivals in streams]),
        ("error", _RED, "x", [(s.due, s.latency) for s in samples if s.error]),
    ):
        if points:
            axes.plot(
                [due - origin for due, _ in points],
                [seconds for _, seconds in points],
                marker,
                color=color,
                markersize=2.5 if len(points) < 2000 else 1.2,
                alpha=0.7,
                label=label,
                rasterized=True,  # The file stays small, however many requests there were.
            )
    _finish(axes)


def _finish(axes: Axes) -> None:
    labelled = {line.get_label(): line for line in axes.lines}
    if not labelled:
        return
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.3, high * max(1.5, (high / low) ** 0.1))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(_tick))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.legend(
        handles=list(labelled.values()),
        loc="upper center",
        bbox_to_anchor=(0.5, -0.15),
        ncols=5,
        columnspacing=1.2,
        handletextpad=0.4,
    )


def _tick(seconds: float, _: int) -> str:
    return f"{seconds:g} s" if seconds >= 1 else f"{seconds * 1e3:g} ms"
