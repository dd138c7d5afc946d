"""One admitted request: what it holds, what it can ask of its model, and where its time went."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from quant.inputs.images import NeedsMemory, Preprocessing, decode_image
from quant.inputs.tokenizer import Tokenizer
from quant.system import usable_cpus
from serve.engines.messages import Row, TextCard, VisionCard
from serve.errors import TooLarge
from serve.frontend.admission import Admission
from serve.frontend.catalog import ServedModel
from serve.frontend.validation import InvalidField, blaming, weighed_json
from serve.metrics.requests import ModelSeries, Protocol

MAX_ROWS = 1024
PREDICTION_BYTES = 128  # What one class of one row takes while its reply is written.
# Work on this few bytes is done sooner than it is handed to a thread.
_INLINE_BYTES = 64 << 10
_INLINE_COPY_BYTES = 4 << 20
# Each decoding thread may use this much without asking, which spares most pictures the wait.
_FREE_SCRATCH_BYTES = 16 << 20

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Origin:
    """What the transport knows about a request."""

    protocol: Protocol
    headers: Mapping[str, str]
    size: int  # Bytes that it takes in memory, once parsed.
    is_admin: bool = False
    deadline: float | None = None  # By time.monotonic().


class Workshop:
    """The threads that decode for one version of a model, and its tokenizer.

    No two models share threads, so a flood of pictures for one delays no other.
    """

    def __init__(self, model: ServedModel) -> None:
        # At least two, so that one huge photo does not hold up the small ones.
        self.threads = min(max(usable_cpus() // 2, 2), 8)
        self.pool = ThreadPoolExecutor(self.threads, thread_name_prefix="decode")
        if isinstance(model.card, TextCard):
            # Built now, or the first request would wait for it.
            self.tokenizer = self.pool.submit(Tokenizer, model.card.tokenizer)


@dataclass(slots=True)
class Timing:
    """Seconds in each stage, and where the request ran."""

    decode: float = 0.0
    queue: float = 0.0
    transport: float = 0.0
    compute: float = 0.0
    # The longest that a text waited for a token. None for other requests.
    longest_wait: float | None = None
    batch_size: int = 0
    replica: str = ""


class Call:
    """Made by `Service.admit`, and good until that block ends."""

    def __init__(
        self,
        id: str,
        model: ServedModel,
        workshop: Workshop,
        admission: Admission,
        series: ModelSeries,
    ) -> None:
        self.id = id
        self.model = model
        self.series = series
        self.started = time.monotonic()
        self.timing = Timing()
        self._workshop = workshop
        self._admission = admission
        self._requests = 0
        self._bytes = 0

    def reserve(self, *, requests: int = 0, size: int = 0, what: str = "its message") -> None:
        """Takes more of the model's queue, or raises ResourceExhausted. `size` is for `what`."""
        self._check_fits(size, what)
        self._admission.take(requests, size)
        self._requests += requests
        self._bytes += size

    def take_places(self, texts: int) -> asyncio.Semaphore:
        """Places in the queue, in which a request's texts take turns if there are too few.

        It takes only what is free, and at most half of all, so that others are still admitted.
        """
        admission = self._admission
        free = admission.max_requests - admission.requests
        self.reserve(
            requests=max(min(texts - self._requests, free, admission.max_requests // 2), 0)
        )
        return asyncio.Semaphore(self._requests)

    @property
    def size(self) -> int:
        """The bytes that it has reserved."""
        return self._bytes

    def release(self) -> None:
        self._admission.release(self._requests, self._bytes)

    async def tokenizer(self) -> Tokenizer:
        building = self._workshop.tokenizer
        if not building.done():
            await asyncio.shield(asyncio.wrap_future(building))
        return building.result()

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Times its block as part of the decode stage."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.timing.decode += time.monotonic() - started

    async def decode(self, work: Callable[[], T]) -> T:
        """Does work that is too slow for the event loop, as part of the decode stage."""
        with self.decoding():
            return await self._in_thread(work)

    async def offload(self, work: Callable[[], T], size: int, only_copies: bool = False) -> T:
        """Does work on `size` bytes, in a thread unless they are few."""
        few = _INLINE_COPY_BYTES if only_copies else _INLINE_BYTES
        return work() if size <= few else await self._in_thread(work)

    async def read_json(self, field: str, text: str | bytes) -> dict[str, Any]:
        value, size = await self.offload(partial(weighed_json, field, text or "{}"), len(text))
        self.reserve(size=size, what=field)
        return value

    async def run(self, rows: Sequence[Row]) -> list[Row]:
        """The model's outputs for rows that have been validated."""
        timing = self.timing
        reply = await self.model.run(rows, self.id, timing.decode)
        timing.queue = reply.queue_seconds
        timing.transport = reply.transport_seconds
        timing.compute = reply.compute_seconds
        timing.batch_size = reply.batch_size
        timing.replica = reply.replica
        return list(reply.rows)

    async def run_images(self, field: str, files: Sequence[bytes]) -> list[Row]:
        """(logits, embedding) for each image file. Errors call the files `field`."""
        card = self.model.card
        assert isinstance(card, VisionCard)
        preprocessing = card.preprocessing
        check_row_count(field, len(files))
        # A file of a hundred bytes decodes to as many pixels as any other.
        pixels = len(files) * preprocessing.height * preprocessing.width
        self.reserve(size=3 * pixels, what="its resized pictures")

        rows: list[Row] = []
        with self.decoding():
            # A few at a time, so that other requests get their turn and a cancelled one stops.
            while turn := range(len(files))[len(rows) :][: self._workshop.threads]:
                jobs = [partial(_image_row, field, files, n, preprocessing) for n in turn]
                tries = (self._in_thread(partial(job, _FREE_SCRATCH_BYTES)) for job in jobs)
                for n, job, row in zip(turn, jobs, await asyncio.gather(*tries), strict=True):
                    while isinstance(row, int):
                        what = f"decoding {field}[{n}]"
                        row = await self._with_scratch(partial(job, row), row, what)
                    rows.append(row)
        return await self.run(rows)

    def _check_fits(self, size: int, what: str) -> None:
        if (total := self._bytes + size) > (limit := self._admission.max_bytes):
            raise TooLarge(
                f"The request needs at least {total} bytes with {what}, and the limit is {limit} "
                "(max_queue_bytes). Ask for less"
            )

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._workshop.pool, work)

    async def _with_scratch(self, work: Callable[[], T], size: int, what: str) -> T:
        """Does work that needs `size` bytes only while it runs."""
        self._check_fits(size, what)
        await self._admission.take_scratch(size)
        running = self._in_thread(work)
        # A thread cannot be cancelled, so its memory counts until it has really ended.
        running.add_done_callback(lambda _: self._admission.release_scratch(size))
        return await asyncio.shield(running)


def check_row_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_ROWS:
        raise InvalidField(field, f"has {count} items, and needs from 1 to {MAX_ROWS}")


def _image_row(
    field: str, files: Sequence[bytes], n: int, preprocessing: Preprocessing, max_bytes: int
) -> Row | int:
    """The picture, or the bytes that it needs if `max_bytes` are too few."""
    with blaming(f"{field}[{n}]"):
        try:
            return (decode_image(files[n], preprocessing, max_bytes),)
        except NeedsMemory as need:
            return need.size
