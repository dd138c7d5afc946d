"""Shows how far replicas are with warming: as bars on a terminal, and as log lines elsewhere."""

import logging
import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)


class WarmupProgress:
    def __init__(self, log_format: str) -> None:
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[text]}", markup=False),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            disable=log_format != "text" or not sys.stderr.isatty(),
        )
        self._tasks: dict[str, TaskID] = {}
        self._texts: dict[str, str] = {}
        self._open = False

    def show(self, name: str, state: str, done: int, total: int) -> None:
        text = f"warmed {done} of {total} buckets" if total else state
        if not self._open or self._texts.get(name) == text:
            return
        self._texts[name] = text
        if self._bars.disable:
            log.info("%s", text, extra={"replica": name})
            return
        if name not in self._tasks:
            self._tasks[name] = self._bars.add_task(name, total=None, text=text)
        self._bars.update(self._tasks[name], completed=done, total=total or None, text=text)

    def __enter__(self) -> Self:
        self._open = True
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        if not self._bars.disable:
            self._bars.stop()
