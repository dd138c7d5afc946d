"""Runs a whole load test: each model in turn, stage by stage."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from loadtest import scrape
from loadtest.loops import Recording, closed_loop, open_loop
from loadtest.plan import Job, plan
from loadtest.results import Load, Results, Series, Stage
from loadtest.scrape import ServerWatch
from loadtest.settings import RunSettings
from loadtest.sources import Sources
from loadtest.summary import falls_behind, summarize, timed
from loadtest.sweep import highest_rate
from loadtest.targets import open_target
from loadtest.workloads import poisson

DEFAULT_SECONDS = 10.0
DEFAULT_CONCURRENCY = (1, 4, 16)

# Shows a stage while it runs, given its title, its recording and its planned seconds, if known.
Progress = Callable[[str, Recording, float | None], AbstractContextManager[object]]


async def run(settings: RunSettings, progress: Progress | None = None) -> Results:
    """Raises `LoadTestError` if the test cannot start. If cancelled, it returns what it has."""
    results = Results()
    sources = Sources(settings)
    try:
        async with contextlib.AsyncExitStack() as stack:
            targets = [
                await stack.enter_async_context(open_target(url, settings.credentials(index)))
                for index, url in enumerate(settings.urls)
            ]
            for job in await plan(targets, settings, sources):
                async with ServerWatch(job.metrics, job.model.name) as watch:
                    runner = _SeriesRunner(job, settings, watch, progress, sources.trace_seconds)
                    results.series.append(runner.series)
                    await runner.run()
    except asyncio.CancelledError:
        results.interrupted = True
    results.series = [series for series in results.series if series.stages]
    for series in results.series:
        results.failures += [f"{series.name}: {failure}" for failure in settings.failures(series)]
    return results


class _SeriesRunner:
    def __init__(
        self,
        job: Job,
        settings: RunSettings,
        watch: ServerWatch,
        progress: Progress | None,
        trace_seconds: float,
    ) -> None:
        self._job = job
        self._settings = settings
        self._watch = watch
        self._progress = progress or (lambda *_: contextlib.nullcontext())
        self._trace_seconds = trace_seconds
        model, workload = job.model, job.workload
        self.series = Series(
            job.name,
            job.targets,
            model.name,
            model.kind,
            workload.description,
            swept=settings.sweep,
            replicas=model.replicas,
            stream_interval=model.stream_interval,
            task=model.task,
        )
        self.series.notes += workload.notes

    async def run(self) -> None:
        settings = self._settings
        if problem := self._watch.problem:
            self.series.notes.append(f"No batch sizes, recompiles or misses: {problem}.")
        if settings.warmup:
            await self._warm_up()
        if settings.sweep:
            await self._sweep()
            return
        loads = [Load(concurrency=clients) for clients in settings.concurrency]
        loads += [Load(rate=rate) for rate in settings.rate]
        if not loads and self._job.workload.arrivals:
            loads = [Load()]
        for load in loads or [Load(concurrency=clients) for clients in DEFAULT_CONCURRENCY]:
            await self._stage(load)

    async def _warm_up(self) -> None:
        job, settings, recording = self._job, self._settings, Recording()
        with self._progress(f"{job.name}, warm-up", recording, settings.warmup):
            await closed_loop(
                job.send,
                job.workload.requests,
                max(settings.concurrency or DEFAULT_CONCURRENCY),
                seconds=settings.warmup,
                patience=settings.timeout,
                recording=recording,
            )
        await self._settle()
        await self._watch.take()

    async def _sweep(self) -> None:
        async def meets(rate: float) -> bool:
            return not (await self._stage(Load(rate=rate))).breaches

        settings = self._settings
        if settings.rate:
            start = settings.rate[0]
        else:
            # A closed loop shows roughly where the capacity is, and cannot overload the server.
            probe = await self._stage(Load(max(settings.concurrency or DEFAULT_CONCURRENCY)))
            start = 0.6 * probe.summary.throughput
        if not start:
            return
        lowest = 1 / (settings.duration or DEFAULT_SECONDS)  # One request in a stage.
        await highest_rate(meets, max(start, lowest), lowest)
        if all(not stage.breaches for stage in self.series.stages if stage.load.rate):
            self.series.notes.append("Every rate met the objective. Start from a higher --rate.")

    async def _stage(self, load: Load) -> Stage:
        recording, whole = Recording(), False
        try:
            await self._apply(load, recording)
            whole = True
            await self._settle()
        finally:  # An interrupted stage is reported too.
            stages = self.series.stages
            stages.append(self._judge(load, recording, whole))
            stages[-1] = replace(stages[-1], activity=await self._watch.take())
        return stages[-1]

    async def _apply(self, load: Load, recording: Recording) -> None:
        job, settings = self._job, self._settings
        seconds = settings.duration or DEFAULT_SECONDS
        if not settings.duration and settings.requests and not settings.sweep:
            seconds = math.inf
        title = f"{job.name}, {load}"

        if load.concurrency:
            requests = itertools.islice(job.workload.requests, settings.requests)
            with self._progress(title, recording, None if settings.requests else seconds):
                await closed_loop(
                    job.send,
                    requests,
                    load.concurrency,
                    seconds=seconds,
                    patience=settings.timeout,
                    recording=recording,
                )
            return

        if load.rate:
            count = max(1, round(min(load.rate * seconds, settings.requests or math.inf)))
            seconds = count / load.rate
            arrivals = poisson(job.workload.requests, load.rate, count, settings.seed)
        else:
            seconds = min(self._trace_seconds, settings.duration or math.inf)
            trace = itertools.islice(job.workload.arrivals or (), settings.requests)
            arrivals = itertools.takewhile(lambda arrival: arrival[0] <= seconds, trace)
        known = load.rate or not settings.requests
        with self._progress(title, recording, seconds if known else None):
            await open_loop(
                job.send,
                arrivals,
                seconds=seconds if known else 0,
                patience=settings.timeout,
                recording=recording,
            )

    async def _settle(self) -> None:
        """Lets the replicas' last events reach the metrics."""
        if not self._watch.problem:
            await asyncio.sleep(scrape.PERIOD)

    def _judge(self, load: Load, recording: Recording, whole: bool) -> Stage:
        settings, summary = self._settings, summarize(recording)
        behind = bool(load.rate) and falls_behind(timed(recording))
        breaches = list(settings.breaches(summary, text=self._job.model.kind == "text"))
        if settings.sweep and not breaches:
            # A short stage can stay within a loose objective at a rate that could not last.
            if behind:
                breaches.append("latency kept growing")
            if summary.failed and not settings.max_errors:
                breaches.append(f"{summary.failed} of {summary.requests} failed")
        return Stage(load, recording, summary, behind, tuple(breaches), whole)
