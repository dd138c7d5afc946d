"""The one interface that carries batches and streams to a replica."""

import asyncio
import logging
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from serve.cluster.messages import ReplicaLost
from serve.cluster.transport.calls import Answer, Call

log = logging.getLogger(__name__)

PendingAnswer = asyncio.Future[bytes | memoryview]


def encode(message: object) -> bytes:
    """A call or an answer as it travels. It is pickled once, whichever transport carries it."""
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class Transport(ABC):
    """A frontend's connection to one replica, for use on one event loop.

    Calls run side by side, and may overtake each other. When one fails the transport closes, and
    all calls, waiting or to come, raise ReplicaLost. A subclass only moves bytes.
    """

    name: ClassVar[str]  # For the log.

    def __init__(self, replica_id: str) -> None:
        self.replica_id = replica_id
        self.closed = False
        self.on_close: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._pending: set[PendingAnswer] = set()

    async def call(self, call: Call[Answer]) -> Answer:
        return pickle.loads(await self._start(call))

    def tell(self, call: Call[None]) -> None:
        """Sends a call whose outcome does not matter."""
        self._start(call).add_done_callback(asyncio.Future.exception)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        while self._pending:
            if not (answer := self._pending.pop()).done():
                answer.set_exception(ReplicaLost(self.replica_id))
        self.on_close()

    @abstractmethod
    def _send(self, message: bytes, answer: PendingAnswer) -> None:
        """Sends without waiting. Later, and on the loop, calls `_resolve` or else `_fail`."""

    def _start(self, call: Call[Answer]) -> PendingAnswer:
        answer: PendingAnswer = self._loop.create_future()
        if self.closed:
            answer.set_exception(ReplicaLost(self.replica_id))
        else:
            message = encode(call)
            self._pending.add(answer)
            self._send(message, answer)
        return answer

    def _resolve(self, answer: PendingAnswer, message: bytes | memoryview) -> None:
        self._pending.discard(answer)
        if not answer.done():
            answer.set_result(message)

    def _fail(self, error: BaseException) -> None:
        if not self.closed:
            log.debug("a call to %s failed: %s", self.replica_id, error)
            self.close()
