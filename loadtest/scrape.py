"""What the servers' own metrics say of a load."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from loadtest.targets import Credentials

_BATCH = "warmserve_batch_size"
_RECOMPILE = "warmserve_recompile_seconds"
_MISS = "warmserve_onednn_cache_miss_seconds"
# Parsing is slow, and these are a few lines of a long page.
_WANTED = (_BATCH, *(f"{name}_{end}" for name in (_RECOMPILE, _MISS) for end in ("count", "sum")))

PERIOD = 1.0

# A sample's name and labels.
_Series = tuple[str, frozenset[tuple[str, str]]]
# By a sample's name and its bucket's bound, summed over all other labels.
_Growth = defaultdict[tuple[str, str], float]


@dataclass(frozen=True)
class Mark:
    """Recompiles or cache misses that one scrape was the first to show."""

    kind: Literal["recompile", "miss"]
    time: float  # Of the scrape, by `time.perf_counter`.
    count: int
    seconds: float


@dataclass(frozen=True)
class Activity:
    """What one model did over some time, summed over the servers."""

    mean_batch_size: float | None
    batch_sizes: dict[str, int]  # Batches by their size, such as "1" or "5-8".
    marks: tuple[Mark, ...]

    def count(self, kind: str) -> int:
        return sum(mark.count for mark in self.marks if mark.kind == kind)


@dataclass
class _Endpoint:
    url: str
    session: aiohttp.ClientSession
    latest: dict[_Series, float] | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ServerWatch:
    """Scrapes in the background while its `async with` lasts.

    `problem` says why there is nothing to report, if a server does not show the model's metrics.
    """

    def __init__(self, urls: Mapping[str, Credentials], model: str) -> None:
        self._urls = urls
        self._model = model
        self._endpoints: list[_Endpoint] = []
        self._batches: _Growth = defaultdict(float)
        self._marks: list[Mark] = []
        self._stack = contextlib.AsyncExitStack()
        self.problem: str | None = None if urls else "the server names no metrics address"

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            for url, credentials in self._urls.items():
                session = aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(ssl=credentials.ssl_context()),
                    timeout=aiohttp.ClientTimeout(total=10),
                    headers=credentials.headers,
                    raise_for_status=True,
                )
                self._endpoints.append(_Endpoint(url, await stack.enter_async_context(session)))
            self.problem = self.problem or await self._scrape_all()
            if not self.problem:
                stack.callback(asyncio.create_task(self._poll()).cancel)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def take(self) -> Activity | None:
        """All since the last call, or None if a server cannot be read now."""
        if self.problem:
            return None
        failed = await self._scrape_all()
        batches, self._batches = self._batches, defaultdict(float)
        marks, self._marks = self._marks, []
        if failed:
            return None
        count = batches[f"{_BATCH}_count", ""]
        mean = batches[f"{_BATCH}_sum", ""] / count if count else None
        cumulative = {float(bound): number for (_, bound), number in batches.items() if bound}
        return Activity(mean, _by_size(cumulative), tuple(marks))

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(PERIOD)
            await self._scrape_all()  # The counters keep what a failed scrape misses.

    async def _scrape_all(self) -> str | None:
        problems = await asyncio.gather(*map(self._scrape, self._endpoints))
        return next(filter(None, problems), None)

    async def _scrape(self, endpoint: _Endpoint) -> str | None:
        async with endpoint.lock:  # An older page after a newer one would look like a restart.
            try:
                async with endpoint.session.get(endpoint.url) as response:
                    values = _parse(await response.text(), self._model)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                return f"{endpoint.url} cannot be read ({str(error) or type(error).__name__})"
            if not values:
                return f"{endpoint.url} has no warmserve metrics for this model"
            if endpoint.latest is not None:
                self._add(endpoint.latest, values)
            endpoint.latest = values
        return None

    def _add(self, before: dict[_Series, float], after: dict[_Series, float]) -> None:
        growth: _Growth = defaultdict(float)
        for series, value in after.items():
            name, labels = series
            previous = before.get(series, 0.0)
            # A counter that fell has restarted from zero.
            step = value - previous if value >= previous else value
            totals = self._batches if name.startswith(_BATCH) else growth
            totals[name, dict(labels).get("le", "")] += step
        kinds: dict[Literal["recompile", "miss"], str] = {"recompile": _RECOMPILE, "miss": _MISS}
        for kind, name in kinds.items():
            if count := round(growth[f"{name}_count", ""]):
                seconds = growth[f"{name}_sum", ""]
                self._marks.append(Mark(kind, time.perf_counter(), count, seconds))


def _parse(page: str, model: str) -> dict[_Series, float]:
    lines = [line for line in page.split("\n") if line.startswith(_WANTED)]
    return {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.labels.get("model") == model and sample.labels.get("phase") != "warmup"
    }


def _by_size(cumulative: Mapping[float, float]) -> dict[str, int]:
    sizes = {}
    low, below = 1, 0.0
    for bound, number in sorted(cumulative.items()):
        if math.isinf(bound):
            label = f"{low}+"
        else:
            label = f"{low}-{bound:.0f}" if bound > low else str(low)
            low = int(bound) + 1
        if number > below:
            sizes[label] = round(number - below)
        below = number
    return sizes
