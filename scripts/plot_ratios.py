"""Draws the chart of docs/performance.md from the --json files of `warmserve-loadtest compare`.

python scripts/plot_ratios.py docs/img/ratios.png ViT-B/16=vision.json SmolLM2-135M=text.json
"""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure


def served_ratios(title: str, file: Path) -> Iterator[tuple[str, list[float]]]:
    """Each race's rounds, for the contender that was reached through gRPC."""
    peer = ""
    for figure in json.loads(file.read_bytes())["figures"]:
        name = figure["contender"]
        if not figure["ratios"]:
            peer = name.split(",")[0]
        elif name.startswith("warmserve") and name != "warmserve engine":
            work = ", ".join(filter(None, [title, figure["work"]]))
            yield f"{work}\nover {peer}", figure["ratios"]


def main(out: str, *inputs: str) -> None:
    named = (each.rpartition("=") for each in inputs)
    rows = dict(row for title, _, file in named for row in served_ratios(title, Path(file)))
    figure = Figure(figsize=(9, 1 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, ratios in enumerate(rows.values()):
        median = statistics.median(ratios)
        axes.barh(place, median, height=0.6, color="#93b8f9")
        axes.plot(ratios, [place] * len(ratios), ".", color="#1e3a8a")
        axes.text(0.04, place, f"{median:.2f}×", va="center", weight="bold")
    axes.axvline(1, color="#6b7280", linewidth=1)
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as the peer: the median, and a dot for each round")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
