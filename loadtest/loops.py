"""The two ways to apply load, and the record that they keep."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

from loadtest.errors import RequestFailed
from loadtest.requests import Reply, Request, Send

TIMED_OUT = "DEADLINE_EXCEEDED"
NOT_SENT = "NOT_SENT"

MAX_IN_FLIGHT = 10_000
_PAUSE_AFTER_ERROR = 0.05  # Else a server that refuses at once would have its clients spin.
_LAG_PERIOD = 0.05


@dataclass(frozen=True, slots=True)
class Sample:
    """One request that ended. Times are those of `time.perf_counter`."""

    due: float
    done: float
    reply: Reply | None
    error: str | None = None

    @property
    def latency(self) -> float:
        return self.done - self.due


@dataclass
class Recording:
    """What a loop has seen so far. It can be read while the loop runs, or after it is cancelled."""

    samples: list[Sample] = field(default_factory=list)
    error_examples: dict[str, str] = field(default_factory=dict)  # The first message of each code.
    in_flight: int = 0
    failed: int = 0
    abandoned: list[float] = field(default_factory=list)  # What cancelled requests had waited.
    lags: list[float] = field(default_factory=list)  # How late the generator's own timers were.
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def fail(self, due: float, code: str, message: str) -> None:
        self.samples.append(Sample(due, time.perf_counter(), None, code))
        self.failed += 1
        self.error_examples.setdefault(code, message[:300])


async def closed_loop(
    send: Send,
    requests: Iterable[Request],
    concurrency: int,
    *,
    seconds: float = math.inf,
    patience: float = 60.0,
    recording: Recording | None = None,
) -> Recording:
    """Runs `concurrency` clients that each wait for an answer before they send again.

    Sending ends with `seconds` or with `requests`, and then the last answers are awaited.
    A request is given up after `patience` seconds.
    """
    record = recording or Recording()
    shared = iter(requests)

    async def client() -> None:
        while time.perf_counter() - record.started < seconds:
            if (request := next(shared, None)) is None:
                return
            if not await _call(send, request, time.perf_counter(), patience, record):
                await asyncio.sleep(_PAUSE_AFTER_ERROR)

    async with _running(record) as tasks:
        for _ in range(concurrency):
            tasks.create_task(client())
    return record


async def open_loop(
    send: Send,
    arrivals: Iterable[tuple[float, Request]],
    *,
    seconds: float = 0.0,
    patience: float = 60.0,
    recording: Recording | None = None,
) -> Recording:
    """Sends each request when it is due, in seconds from the start, whatever became of the others.

    Latency and `patience` count from the time that a request was due, so neither a stalled server
    nor a late generator can hide. The loop lasts at least `seconds`: the quiet after the last
    arrival belongs to the load.
    """
    record = recording or Recording()
    async with _running(record) as tasks:
        for offset, request in arrivals:
            due = record.started + offset
            await _sleep_until(due, record)
            if record.in_flight < MAX_IN_FLIGHT:
                tasks.create_task(_call(send, request, due, patience, record))
            else:
                record.fail(due, NOT_SENT, f"{MAX_IN_FLIGHT} requests were in flight already.")
        await asyncio.sleep(record.started + seconds - time.perf_counter())
    return record


async def _call(
    send: Send, request: Request, due: float, patience: float, record: Recording
) -> bool:
    record.in_flight += 1
    try:
        async with asyncio.timeout(due + patience - time.perf_counter()):
            reply = await send(request)
    except RequestFailed as error:
        record.fail(due, error.code, str(error))
    except TimeoutError:
        record.fail(due, TIMED_OUT, f"No whole answer within {patience:g} s.")
    except asyncio.CancelledError:
        record.abandoned.append(time.perf_counter() - due)
        raise
    else:
        record.samples.append(Sample(due, time.perf_counter(), reply))
        return True
    finally:
        record.in_flight -= 1
    return False


async def _sleep_until(moment: float, record: Recording) -> None:
    # This yields even when the moment has passed, so a burst cannot starve the answers.
    await asyncio.sleep(moment - time.perf_counter())
    record.lags.append(time.perf_counter() - moment)


@contextlib.asynccontextmanager
async def _running(record: Recording) -> AsyncIterator[asyncio.TaskGroup]:
    """Times the tasks of one loop, and watches the generator's own health meanwhile."""

    async def watch_lag() -> None:
        while True:
            await _sleep_until(time.perf_counter() + _LAG_PERIOD, record)

    record.started, cpu_before = time.perf_counter(), time.process_time()
    watcher = asyncio.create_task(watch_lag())
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    finally:
        watcher.cancel()
        record.seconds = time.perf_counter() - record.started
        record.cpu_seconds = time.process_time() - cpu_before
