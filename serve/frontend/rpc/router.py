"""What all gRPC methods share: keys, parsing, and errors as status codes.

A servicer's methods take and give messages, and raise ServeError:

    unary          async def Method(request, origin) -> reply
    reply stream   async def Method(request, origin, send)
    both streams   async def Method(requests, send), where `requests` gives (request, origin)
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, ClassVar, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from serve.errors import InvalidArgument, ServeError
from serve.frontend.access import Keys, Level
from serve.frontend.call import Origin
from serve.frontend.service import Service, for_client
from serve.metrics.requests import Protocol

Send = Callable[[Message], Awaitable[None]]
Context = grpc.aio.ServicerContext[bytes, bytes]

# A status travels percent-encoded in headers, and clients drop those above 8 KiB.
_MAX_DETAILS_BYTES = 2000


class Servicer:
    descriptor: ServiceDescriptor
    protocol: ClassVar[Protocol] = "grpc"
    # The methods that need more or less than an inference key.
    levels: ClassVar[Mapping[str, Level]] = {}

    @property
    def name(self) -> str:
        return self.descriptor.full_name


class Router(grpc.GenericRpcHandler):
    """Looks at a call's key before its message is read, so a refusal costs no memory."""

    def __init__(self, service: Service, keys: Keys) -> None:
        self.servicers: list[Servicer] = []
        self._metrics = service.metrics
        self._keys = keys
        self._methods: dict[str, tuple[Servicer, MethodDescriptor]] = {}

    def add(self, servicer: Servicer) -> None:
        self.servicers.append(servicer)
        for method in servicer.descriptor.methods:
            self._methods[f"/{servicer.name}/{method.name}"] = servicer, method

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if handler_call_details.method not in self._methods:
            return None
        servicer, method = self._methods[handler_call_details.method]
        headers = {
            name: value
            for name, value in handler_call_details.invocation_metadata or ()
            if isinstance(value, str)
        }
        level = servicer.levels.get(method.name, Level.INFERENCE)
        try:
            is_admin = self._keys.check(level, headers.get("authorization", ""))
        except ServeError as error:
            self._metrics.count("", servicer.protocol, error.code)
            return _refusal(error)
        return _Rpc(servicer, method, headers, is_admin).handler()


class _Rpc:
    """One call. It parses for itself, since gRPC would answer a malformed message as INTERNAL."""

    def __init__(
        self, servicer: Servicer, method: MethodDescriptor, headers: dict[str, str], is_admin: bool
    ) -> None:
        self._protocol = servicer.protocol
        self._behaviour = getattr(servicer, method.name)
        self._method = method
        self._headers = headers
        self._is_admin = is_admin

    def handler(self) -> Any:
        if self._method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(self._both_streams)
        if self._method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._reply_stream)
        return grpc.unary_unary_rpc_method_handler(self._unary)

    async def _unary(self, data: bytes, context: Context) -> bytes:
        try:
            reply = await self._behaviour(*self._parse(data, context))
        except Exception as error:
            await _abort(context, error)
        return reply.SerializeToString()

    async def _reply_stream(self, data: bytes, context: Context) -> None:
        try:
            await self._behaviour(*self._parse(data, context), _sender(context))
        except Exception as error:
            await _abort(context, error)

    async def _both_streams(self, stream: AsyncIterator[bytes], context: Context) -> None:
        try:
            requests = (self._parse(data, context) async for data in stream)
            await self._behaviour(requests, _sender(context))
        except Exception as error:
            await _abort(context, error)

    def _parse(self, data: bytes, context: Context) -> tuple[Message, Origin]:
        expected = self._method.input_type
        try:
            request = GetMessageClass(expected).FromString(data)
        except DecodeError:
            raise InvalidArgument(f"The message is not a valid {expected.full_name}") from None
        left = context.time_remaining()
        deadline = None if left is None else time.monotonic() + left
        return request, Origin(self._protocol, self._headers, len(data), self._is_admin, deadline)


def _sender(context: Context) -> Send:
    async def send(reply: Message) -> None:
        try:
            await context.write(reply.SerializeToString())
        except grpc.aio.InternalError:
            # The client has left, and this write noticed before gRPC could cancel the handler.
            raise asyncio.CancelledError from None

    return send


def _refusal(error: ServeError) -> Any:
    async def refuse(unread: object, context: Context) -> None:
        await _abort(context, error)

    return grpc.stream_stream_rpc_method_handler(refuse)


async def _abort(context: Context, error: Exception) -> NoReturn:
    failure = for_client(error)
    details = str(failure).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[failure.code], details)
