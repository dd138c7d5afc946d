"""Calls to a replica on the same machine, over a Unix socket. One through Ray takes milliseconds.

A connection carries one call at a time, and a caller opens as many as it has calls in flight.
The socket's name is in Linux's abstract namespace, and so goes with its process.

Messages are pickles, and containers can share a user id and that namespace but not Ray's token. So
before either end reads a message, the other shows a secret that has travelled only through Ray.
"""

import asyncio
import logging
import os
import pickle
import secrets
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from serve.cluster.messages import ReplicaLost

log = logging.getLogger(__name__)

MAX_IDLE = 8  # Connections kept after a burst. Each holds a thread of the replica.

_SECRET_BYTES = 32
_GREETING_SECONDS = 10.0
_LENGTH = struct.Struct("=Q")
_CREDENTIALS = struct.Struct("=iII")  # The process, its user and its group.


@dataclass(frozen=True)
class Endpoint:
    address: str
    caller_secret: bytes = field(repr=False)
    # Anyone can see the address, and take it once the replica has died.
    listener_secret: bytes = field(repr=False)


def listen(target: object) -> Endpoint | None:
    """Lets those who have the endpoint use the methods of `target`. None but on Linux."""
    if sys.platform != "linux":
        return None
    address = f"\0warmserve-{secrets.token_hex(16)}"
    endpoint = Endpoint(address, *(secrets.token_bytes(_SECRET_BYTES) for _ in range(2)))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(socket.SOMAXCONN)

    def accept() -> None:
        with listener:  # If this thread fails, callers must be refused rather than left waiting.
            while True:
                connection, _ = listener.accept()
                if _same_user(connection):
                    _spawn(_answer, connection, endpoint, target)
                else:
                    connection.close()

    _spawn(accept)
    return endpoint


def _spawn(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, name="shortcut", daemon=True).start()


def _answer(connection: socket.socket, endpoint: Endpoint, target: object) -> None:
    """Hangs up if a call fails, which the caller takes as the loss of the replica."""
    with connection, connection.makefile("rb") as calls:
        try:
            connection.settimeout(_GREETING_SECONDS)
            if not secrets.compare_digest(calls.read(_SECRET_BYTES), endpoint.caller_secret):
                return
            connection.settimeout(None)
            connection.sendall(endpoint.listener_secret)
            while header := calls.read(_LENGTH.size):
                method, args = pickle.loads(calls.read(*_LENGTH.unpack(header)))
                connection.sendall(_frame(getattr(target, method)(*args)))
        except (OSError, EOFError, pickle.UnpicklingError, ReplicaLost):
            pass  # The caller has gone, or the replica has given it up.
        except Exception:
            log.exception("a frontend's call failed")


def _same_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(peer)[1] == os.geteuid()


def _frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Shortcut:
    """The caller's end, made by `Shortcut.open`. Any failure is an OSError."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._idle: list[_Line] = []
        self._lines: set[_Line] = set()
        self._closed = False

    @classmethod
    async def open(cls, endpoint: Endpoint | None) -> "Shortcut | None":
        """None if `endpoint` is on another machine, in another container or another user's."""
        if endpoint is not None and sys.platform == "linux":
            with suppress(OSError):
                shortcut = cls(endpoint)
                shortcut._idle.append(await shortcut._connect())
                return shortcut
        return None

    def call(self, method: str, *args: object) -> asyncio.Future[Any]:
        message = _frame((method, args))
        if self._idle:
            return self._idle.pop().ask(message)
        return asyncio.ensure_future(self._ask_anew(message))

    def close(self) -> None:
        self._closed = True
        for line in self._lines:
            line.transport.abort()

    def _keep(self, line: "_Line") -> None:
        if len(self._idle) < MAX_IDLE:
            self._idle.append(line)
        else:
            self._lines.remove(line)
            line.transport.close()

    async def _ask_anew(self, message: bytes) -> Any:
        return await (await self._connect()).ask(message)

    async def _connect(self) -> "_Line":
        loop, endpoint = asyncio.get_running_loop(), self._endpoint
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(endpoint.address)  # A Unix socket answers at once.
            if not _same_user(connection):
                raise PermissionError("another user holds the socket")
            connection.sendall(endpoint.caller_secret)  # So few bytes travel in one piece.
            shown = await loop.sock_recv(connection, _SECRET_BYTES)
            if not secrets.compare_digest(shown, endpoint.listener_secret):
                raise PermissionError("the socket is not the replica's")
        except BaseException:
            connection.close()
            raise
        _, line = await loop.create_unix_connection(lambda: _Line(self._keep), sock=connection)
        self._lines.add(line)
        if self._closed:
            line.transport.abort()
        return line


class _Line(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["_Line"], None]) -> None:
        self._on_idle = on_idle
        self._received = bytearray()
        self._answer: asyncio.Future[Any] | None = None

    def ask(self, message: bytes) -> asyncio.Future[Any]:
        answer = self._answer = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.write(message)
        return answer

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        size = len(self._received) - _LENGTH.size
        if size < 0 or size < _LENGTH.unpack_from(self._received)[0]:
            return
        message, self._received = self._received, bytearray()
        self._on_idle(self)
        if self._answer and not self._answer.done():
            self._answer.set_result(pickle.loads(memoryview(message)[_LENGTH.size :]))

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(error or ConnectionError("the replica hung up"))
