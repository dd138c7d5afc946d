"""JSON replies, errors and server-sent events, as each protocol's clients expect them."""

import asyncio
from collections.abc import Iterable
from typing import Any

import orjson
from aiohttp import web
from pydantic_core import to_json

from serve.engines.messages import Array
from serve.errors import ServeError, TooLarge
from serve.metrics.requests import Protocol
from serve.tasks.validation import ContextLengthExceeded, InvalidField

Json = dict[str, Any]

# What writing an array as JSON takes for each of its bytes: the text, and its copy in the reply.
JSON_GROWTH = 8
# Values are written this many at a time, since each write holds the GIL.
_SLICE = 1 << 15

_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_OPENAI_CODES = {
    "UNAUTHENTICATED": "invalid_api_key",
    "NOT_FOUND": "model_not_found",
    "RESOURCE_EXHAUSTED": "rate_limit_exceeded",
}
_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def protocol_of(request: web.Request) -> Protocol:
    is_oip = f"{request.path}/".startswith("/v2/") and request.path != "/v2/rerank"  # Cohere's.
    return "oip" if is_oip else "openai"


def json_array(values: Array) -> orjson.Fragment:
    """A flat array. A float32 gets its own shortest digits, and never becomes a Python object."""
    slices = (values[at : at + _SLICE] for at in range(0, len(values), _SLICE))
    texts = [orjson.dumps(each, type(each).tolist, orjson.OPT_SERIALIZE_NUMPY) for each in slices]
    if len(texts) == 1:
        return orjson.Fragment(texts[0])
    return orjson.Fragment(b"[%b]" % b",".join(text[1:-1] for text in texts))


def json_response(body: object, status: int = 200, headers: Json | None = None) -> web.Response:
    return web.Response(
        body=to_json(body), status=status, headers=headers, content_type="application/json"
    )


def with_choices(head: Json, choices: Iterable[bytes]) -> bytes:
    """A reply whose choices are JSON already, since a long one is written off the event loop."""
    return b'%b,"choices":[%b]}' % (to_json(head)[:-1], b",".join(choices))


def error_response(request: web.Request, error: ServeError) -> web.Response:
    return _error_response(request, _STATUS.get(_code(error), 500), error_body(error))


def error_body(error: ServeError) -> Json:
    code = _OPENAI_CODES.get(_code(error), _code(error).lower())
    return _error(
        _STATUS.get(_code(error), 500),
        str(error),
        param=error.field if isinstance(error, InvalidField) else None,
        code="context_length_exceeded" if isinstance(error, ContextLengthExceeded) else code,
    )


def _code(error: ServeError) -> str:
    """Clients retry a 429, so what can never fit must not get one."""
    return "INVALID_ARGUMENT" if isinstance(error, TooLarge) else error.code


def refusal(request: web.Request, status: int, message: str) -> web.Response:
    """An error of HTTP itself, such as an unknown path."""
    return _error_response(request, status, _error(status, message))


def _error_response(request: web.Request, status: int, body: Json) -> web.Response:
    if protocol_of(request) == "oip":
        body = {"error": body["error"]["message"]}
    return json_response(body, status, _ADVICE.get(status))


def _error(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status)
    return {
        "error": {
            "message": message.encode(errors="replace").decode(),
            "type": kind or ("server_error" if status >= 500 else "invalid_request_error"),
            "param": param,
            "code": code,
        }
    }


class EventStream:
    """Sends no status before its first event, so that an early failure is an ordinary error."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._writing = asyncio.Lock()
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",  # Or nginx holds tokens back.
            }
        )

    async def send(self, event: Json | bytes, name: str = "") -> None:
        head = f"event: {name}\n".encode() if name else b""
        data = event if isinstance(event, bytes) else to_json(event)
        await self._write(b"%bdata: %b\n\n" % (head, data))

    async def _write(self, data: bytes) -> None:
        try:
            async with self._writing:
                if not self.response.prepared:
                    await self.response.prepare(self._request)
                await self.response.write(data)
        except ConnectionError:
            # The client has left, and this write noticed before aiohttp cancelled the handler.
            raise asyncio.CancelledError from None
