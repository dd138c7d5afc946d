"""A request's body: counted as it arrives, then inflated and parsed off the event loop."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from serve.errors import InvalidArgument, ServeError
from serve.frontend.http.connections import Connection
from serve.frontend.http.replies import Json, protocol_of
from serve.frontend.intake import Intake
from serve.frontend.service import Service
from serve.tasks.validation import weighed_json

# A body this small is parsed sooner than it is handed to a thread.
_INLINE_BYTES = 64 << 10
_ENCODINGS = ("identity", "gzip", "deflate")

T = TypeVar("T")
Parse = Callable[[bytes | bytearray], T]


async def read_json(request: web.Request, service: Service) -> tuple[Json, int]:
    """The body, and the bytes that it takes in memory."""
    limit = request.client_max_size
    return await read_body(request, service, lambda body: weighed_json("body", bytes(body)), limit)


async def read_body(request: web.Request, service: Service, parse: Parse[T], limit: int) -> T:
    try:
        return await _read(request, service.intake, parse, limit)
    except ServeError as error:
        service.metrics.count("", protocol_of(request), error.code)
        raise


async def _read(request: web.Request, intake: Intake, parse: Parse[T], limit: int) -> T:
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
    if encoding not in _ENCODINGS:
        raise InvalidArgument(f"Content-Encoding must be one of {', '.join(_ENCODINGS)}")
    connection, body = Connection.of(request), bytearray()
    with intake.upload() as count:
        while not request.content.at_eof():
            with connection.waiting():
                piece = await request.content.readany()
            if len(body) + len(piece) > limit:
                raise _too_large(limit)
            count(len(piece))
            body += piece
        connection.check_room()
        if encoding != "identity":
            return await intake.parse(lambda: parse(_inflate(body, encoding, limit)))
        if len(body) <= _INLINE_BYTES:
            return parse(body)
        return await intake.parse(partial(parse, body))


def _inflate(body: bytearray, encoding: str, limit: int) -> bytes:
    window = zlib.MAX_WBITS
    if encoding == "gzip":
        window += 16
    elif body and body[0] & 0xF != zlib.DEFLATED:  # Some clients leave zlib's header out.
        window = -window
    stream = zlib.decompressobj(window)
    try:
        text = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidArgument(f"The body is not valid {encoding}: {error}") from None
    if len(text) > limit:
        raise _too_large(limit)
    if not stream.eof or stream.unused_data:
        raise InvalidArgument(f"The body is not one whole {encoding} stream")
    return text


def _too_large(limit: int) -> web.HTTPRequestEntityTooLarge:
    text = f"The body is over the limit of {limit} bytes"
    return web.HTTPRequestEntityTooLarge(limit, actual_size=limit + 1, text=text)
