"""What the routes of a text model share: admission, and a reply that is whole or streamed."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from serve.engines.cards import Generate
from serve.errors import ServeError
from serve.frontend.call import Call, Origin
from serve.frontend.http.body import read_json
from serve.frontend.http.replies import EventStream, Json
from serve.frontend.service import Service
from serve.tasks.validation import Fields

Body = TypeVar("Body", bound=Fields)


class Streamed(Protocol):
    async def stream(self, events: EventStream) -> None: ...

    async def end(self, events: EventStream, error: ServeError | None) -> None:
        """After the request has been accounted for. An error came too late for a status."""


def endpoint(
    service: Service,
    schema: type[Body],
    answer: Callable[[Call, Body], Awaitable[Json | bytes | Streamed]],
) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            fields, size = await read_json(request, service.intake)
        except ServeError as error:
            service.metrics.count("", "openai", error.code)
            raise
        name = fields["model"] if isinstance(fields.get("model"), str) else ""
        origin = Origin("openai", request.headers, size)
        request_id = request.headers.get("X-Request-Id", "")
        events, failure = EventStream(request), None
        try:
            with service.admit(name, Generate, origin, request_id) as call:
                reply = await answer(call, await call.offload(partial(schema.parse, fields), size))
                if isinstance(reply, dict):
                    reply = await call.offload(partial(to_json, reply), call.size, only_copies=True)
                if isinstance(reply, bytes):
                    headers = {"X-Request-Id": call.id}
                    return web.Response(
                        body=reply, headers=headers, content_type="application/json"
                    )
                events.response.headers["X-Request-Id"] = call.id
                await (streamed := reply).stream(events)
        except ServeError as error:
            if not events.response.prepared:
                raise
            failure = error
        await streamed.end(events, failure)
        return events.response

    return handle
