"""Batches the rows of many requests. A batch forms when a replica can take one, with no timer."""

import asyncio
import itertools
import logging
import time
import uuid
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from serve.cluster.messages import ReplicaLost
from serve.cluster.routing.link import Link
from serve.cluster.routing.pool import Pool
from serve.cluster.transport.calls import DropRows, Ping, RunBatch
from serve.engines.buckets import fill
from serve.engines.cards import Card
from serve.engines.messages import Row
from serve.errors import FailedPrecondition, ServeError, Unavailable
from serve.metrics.models import ModelMetrics

log = logging.getLogger(__name__)

# Batches that a frontend has on one replica: one runs while the next travels.
DEPTH = 2


@dataclass(frozen=True, slots=True)
class BatchReply:
    rows: list[Row]
    queue_seconds: float
    transport_seconds: float
    compute_seconds: float
    batch_size: int
    replica: str


@dataclass(eq=False, slots=True)
class _Piece:
    """Rows of one request that fit in one batch."""

    request_id: str
    rows: Sequence[Row]
    weight: int  # Of a batch's capacity.
    reply: asyncio.Future[BatchReply]
    queued_at: float
    suspect: bool = False  # It was on a replica that was lost.
    sent: tuple[Link, str, range] | None = None  # Its link, its batch's key, and its rows there.


class Batcher:
    """A request whose replica is lost runs once more, alone. If that one is lost too, it fails."""

    def __init__(self, pool: Pool, card: Card, metrics: ModelMetrics) -> None:
        self._pool = pool
        self._card, self._capacity = card, card.batch_capacity
        self._metrics = metrics
        self._queue: deque[_Piece] = deque()
        self._queued_weight = 0
        self._depths: Counter[Link] = Counter()
        self._sending: set[asyncio.Task[None]] = set()
        self._keys = (f"{prefix}.{n}" for prefix in [uuid.uuid4().hex] for n in itertools.count())
        self._loop = asyncio.get_running_loop()
        self._awake = False
        pool.on_change = self._wake

    async def run(self, rows: Sequence[Row], request_id: str) -> BatchReply:
        now = time.monotonic()
        pieces = [
            _Piece(request_id, rows[span], weight, self._loop.create_future(), now)
            for span, weight in fill(self._card.weigh(rows), self._capacity)
        ]
        self._queue += pieces
        self._count(pieces, 1)
        self._wake()
        try:
            replies = [await piece.reply for piece in pieces]
        except BaseException:
            self._withdraw(pieces)
            raise
        return replies[0] if len(replies) == 1 else _join(replies)

    def _withdraw(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            piece.reply.cancel()
            if piece.sent is not None:
                link, key, rows = piece.sent
                link.tell(DropRows(key, rows))
            elif piece in self._queue:
                self._queue.remove(piece)
                self._count([piece], -1)

    def _count(self, pieces: list[_Piece], sign: int) -> None:
        self._queued_weight += sign * sum(piece.weight for piece in pieces)
        self._metrics.queue_depth.inc(sign * sum(len(piece.rows) for piece in pieces))

    def _wake(self) -> None:
        # Not at once: the requests that arrive in one turn of the loop share a batch.
        if not self._awake:
            self._awake = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._awake = False
        while self._queue:
            if self._pool.error:
                _fail(self._take(self._queued_weight), Unavailable(self._pool.error))
                continue
            alone = self._queue[0].suspect
            links = self._pool.usable()
            idle = [link for link in links if not self._depths[link]]
            free = idle if alone else [link for link in links if self._depths[link] < DEPTH]
            if not free:
                return
            # Idle replicas split what waits, rather than one taking it all.
            share = -(-self._queued_weight // max(1, len(idle)))
            pieces = self._take(min(share, self._capacity))
            link = free[0]
            self._depths[link] += DEPTH if alone else 1
            link.active += sum(len(piece.rows) for piece in pieces)
            task = self._loop.create_task(self._send(link, pieces, alone))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)

    def _take(self, limit: int) -> list[_Piece]:
        """The first piece, and those after it that fit within the weight `limit`."""
        queue = self._queue
        pieces = [queue.popleft()]
        weight = pieces[0].weight
        while queue and weight + queue[0].weight <= limit:
            if pieces[0].suspect or queue[0].suspect:
                break
            weight += queue[0].weight
            pieces.append(queue.popleft())
        self._count(pieces, -1)
        return pieces

    async def _send(self, link: Link, pieces: list[_Piece], alone: bool) -> None:
        count = sum(len(piece.rows) for piece in pieces)
        reached = False
        try:
            if alone:  # A replica that was dead already must not count against it.
                await link.call(Ping())
            reached = link.connected
            await self._exchange(link, [piece for piece in pieces if not piece.reply.done()])
        except ReplicaLost:
            self._retry(pieces, link, blame=reached)
        except Exception as error:
            _fail(pieces, error)
        finally:
            link.active -= count
            self._depths -= Counter({link: DEPTH if alone else 1})
            self._dispatch()  # Before the replies are written, so that the replica never waits.

    async def _exchange(self, link: Link, pieces: list[_Piece]) -> None:
        if not pieces:
            return
        key, rows, spans = next(self._keys), list[Row](), list[range]()
        for piece in pieces:
            spans.append(range(len(rows), len(rows) + len(piece.rows)))
            piece.sent = (link, key, spans[-1])
            rows += piece.rows
        sent_at = time.monotonic()
        try:
            result = await link.fetch(RunBatch(key, rows))
        finally:
            for piece in pieces:
                piece.sent = None
        on_replica = result.queue_seconds + result.compute_seconds
        transport = max(0.0, time.monotonic() - sent_at - on_replica)
        for piece, span in zip(pieces, spans, strict=True):
            outputs = result.rows[span.start : span.stop]
            good = [output for output in outputs if not isinstance(output, ServeError)]
            if len(good) < len(outputs):
                _fail([piece], next(row for row in outputs if isinstance(row, ServeError)))
            elif not piece.reply.done():
                queued = sent_at - piece.queued_at + result.queue_seconds
                piece.reply.set_result(
                    BatchReply(good, queued, transport, result.compute_seconds, len(rows), link.id)
                )

    def _retry(self, pieces: list[_Piece], link: Link, blame: bool) -> None:
        for piece in reversed(pieces):
            if piece.reply.done():
                continue
            if blame and piece.suspect:
                message = (
                    f"two replicas were lost while they ran this request, the second ({link.id}) "
                    "with nothing else to do. It may be the cause, so it is not tried again"
                )
                log.error(message, extra={"request_id": piece.request_id})
                _fail([piece], FailedPrecondition(message))
                continue
            piece.suspect |= blame
            self._queue.appendleft(piece)
            self._count([piece], 1)
            self._metrics.retries.inc()


def _fail(pieces: list[_Piece], error: Exception) -> None:
    for piece in pieces:
        if not piece.reply.done():
            piece.reply.set_exception(error)
            piece.reply.exception()  # Only the first error of a request is awaited.


def _join(replies: list[BatchReply]) -> BatchReply:
    return BatchReply(
        rows=[row for reply in replies for row in reply.rows],
        queue_seconds=min(reply.queue_seconds for reply in replies),
        transport_seconds=sum(reply.transport_seconds for reply in replies),
        compute_seconds=sum(reply.compute_seconds for reply in replies),
        batch_size=max(reply.batch_size for reply in replies),
        replica=replies[-1].replica,
    )
