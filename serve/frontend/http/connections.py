"""The HTTP port's connections: how many there may be, and how long one may stay idle.

aiohttp bounds neither, so clients that send nothing could take every file descriptor. A connection
is busy while the server works on its request. At any other time it waits for its client: for the
TLS handshake, the headers, the next piece of a body, or to read a reply.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from aiohttp import web

from serve.errors import ResourceExhausted

# Connections that only a probe may keep busy.
_PROBE_RESERVE = 8
# A new connection has this long to send its request, before it can lose its place to a newer one.
_GRACE_SECONDS = 0.1

log = logging.getLogger(__name__)


class Connections:
    """Accepts up to `limit`. One more closes the one that has waited longest for its client."""

    def __init__(self, limit: int, idle_timeout: float) -> None:
        self.limit = limit
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, float] = {}  # Since when, the longest first.
        self._idle_timeout = idle_timeout

    async def serve(
        self,
        listener: socket.socket,
        make_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        """Runs until it is cancelled. Open connections outlive that."""
        listener.setblocking(False)
        expiring = asyncio.create_task(self._expire())
        try:
            while True:
                if len(self.open) > self.limit:
                    await asyncio.sleep(0 if self._close_oldest(_GRACE_SECONDS) else 0.01)
                    continue
                try:
                    accepted = await _accept(listener)
                except OSError as error:
                    log.warning("Cannot accept an HTTP connection: %s", error)
                    await asyncio.sleep(0 if self._close_oldest(_GRACE_SECONDS) else 1)
                else:
                    Connection(self, make_protocol(), accepted, tls)
        finally:
            expiring.cancel()

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(self._idle_timeout / 2, 1))
            while self._close_oldest(self._idle_timeout):
                pass

    def _close_oldest(self, seconds: float) -> bool:
        """False if none has waited that long."""
        for connection, since in self.waiting.items():
            if time.monotonic() - since < seconds:
                break
            connection.close()
            return True
        return False


class Connection(asyncio.Protocol):
    """Stands between a transport and aiohttp's protocol, to learn when the connection ends."""

    def __init__(
        self,
        owner: Connections,
        inner: asyncio.Protocol,
        accepted: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._owner = owner
        self._inner = inner
        self._transport: asyncio.Transport | None = None
        owner.open.add(self)
        self._set_waiting(True)
        self._opening = asyncio.create_task(self._open(accepted, tls))

    @staticmethod
    def of(request: web.Request) -> "Connection":
        if request.transport is None or request.transport.is_closing():
            raise asyncio.CancelledError  # The client has left, and aiohttp is about to notice.
        return cast(Connection, request.transport.get_protocol())

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._set_waiting(False)
        try:
            yield
        finally:
            self._set_waiting(True)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a busy connection, while it needs more from its client."""
        self._set_waiting(True)
        try:
            yield
        finally:
            self._set_waiting(False)

    def check_room(self) -> None:
        """Raises ResourceExhausted if staying busy could shut out a probe."""
        owner = self._owner
        if len(owner.open) - len(owner.waiting) > (limit := owner.limit - _PROBE_RESERVE):
            raise ResourceExhausted(
                f"The server works on {limit} HTTP requests, which is all that its limit of open "
                "files (ulimit -n) allows. Try again later"
            )

    def close(self) -> None:
        if self._transport is None:
            self._opening.cancel()
        else:
            self._transport.abort()
        self._forget()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    async def _open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        with suppress(OSError):  # A failed handshake is the client's business.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self, accepted, ssl=tls
            )
        if self._transport is None:
            self._forget()

    def _set_waiting(self, is_waiting: bool) -> None:
        self._owner.waiting.pop(self, None)
        if is_waiting and self in self._owner.open:
            self._owner.waiting[self] = time.monotonic()

    def _forget(self) -> None:
        self._owner.open.discard(self)
        self._set_waiting(False)


async def _accept(listener: socket.socket) -> socket.socket:
    try:
        return listener.accept()[0]  # A burst must not cost a turn of the loop for each.
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]
