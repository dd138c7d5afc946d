"""One admitted request: what it holds, what it can ask of its model, and where its time went."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from quant.images import Preprocessing, decode_image
from quant.system import usable_cpus
from quant.tokenizer import Tokenizer
from serve.engines.messages import Row, TextCard, VisionCard
from serve.frontend.admission import Admission
from serve.frontend.catalog import ServedModel
from serve.frontend.validation import InvalidField, blaming
from serve.metrics.requests import ModelSeries, Protocol

MAX_ROWS = 1024

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Origin:
    """What the transport knows about a request."""

    protocol: Protocol
    headers: Mapping[str, str]
    size: int  # Bytes on the wire.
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

    def reserve(self, *, requests: int = 0, size: int = 0) -> None:
        """Takes more of the model's queue, or raises ResourceExhausted."""
        # A request for more texts than the queue holds takes all of it, and so can run alone.
        # The limit falls when a replica is lost, perhaps below what this call holds already.
        requests = min(requests, max(self._admission.max_requests - self._requests, 0))
        self._admission.take(requests, size)
        self._requests += requests
        self._bytes += size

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

    async def decode(self, work: Callable[[], T]) -> T:
        """Does work that is too slow for the event loop, as part of the decode stage."""
        (result,) = await self._decode_all([work])
        return result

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
        self.reserve(size=len(files) * preprocessing.height * preprocessing.width * 3)

        rows: list[Row] = []
        # A few at a time, so that other requests get their turn and a cancelled one stops.
        while len(rows) < len(files):
            turn = range(len(files))[len(rows) :][: self._workshop.threads]
            rows += await self._decode_all(
                partial(_image_row, f"{field}[{n}]", files[n], preprocessing) for n in turn
            )
        return await self.run(rows)

    async def _decode_all(self, jobs: Iterable[Callable[[], T]]) -> list[T]:
        loop, pool = asyncio.get_running_loop(), self._workshop.pool
        started = time.monotonic()
        try:
            return await asyncio.gather(*(loop.run_in_executor(pool, job) for job in jobs))
        finally:
            self.timing.decode += time.monotonic() - started


def check_row_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_ROWS:
        raise InvalidField(field, f"has {count} items, and needs from 1 to {MAX_ROWS}")


def _image_row(field: str, data: bytes, preprocessing: Preprocessing) -> Row:
    with blaming(field):
        return (decode_image(data, preprocessing),)
