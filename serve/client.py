"""Python clients for the typed gRPC API. They import neither torch nor Ray.

Replies are the messages of proto/warmserve.proto. A failure raises the `serve.errors` class of
its status code. Nothing is retried: `Unavailable` is the one that is safe to try again.
"""

import asyncio
import json
import os
import re
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import grpc

from serve import errors
from serve.stubs import warmserve_pb2 as pb
from serve.stubs.warmserve_pb2_grpc import AdminStub, InferenceStub

__all__ = ["AsyncClient", "Client", "Tls"]

DEFAULT_ADDRESS = "127.0.0.1:8001"

File = str | os.PathLike[str]
Content = bytes | bytearray | memoryview
# An image file's bytes or its path, or several of them.
Images = Content | File | Iterable[Content | File]
# A text to continue, chat messages such as {"role": "user", "content": "Hi"}, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_ERRORS: dict[str, type[errors.ServeError]] = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.ServeError)
}
# We never read a call after cancelling it, so this comes from a server that is closing.
_ERRORS["CANCELLED"] = errors.Unavailable
_NO_CONNECTION = re.compile("failed to connect|all backends failing|resolving|DNS resolution")


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca` the public roots are trusted. `cert` and `key` are for mutual TLS."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None


class _Base:
    def __init__(
        self, channels: Any, address: str, key: str | None, tls: Tls | None, timeout: float | None
    ) -> None:
        """`channels` is the module that makes them: `grpc` or `grpc.aio`."""
        options = [
            ("grpc.lb_policy_name", "round_robin"),
            ("grpc.max_receive_message_length", -1),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.enable_http_proxy", not address.startswith(("127.", "localhost:", "[::1]"))),
        ]
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise errors.InvalidArgument("A key can hold only printable ASCII characters")
        if tls is None:
            self._channel = channels.insecure_channel(address, options)
        else:
            self._channel = channels.secure_channel(address, _credentials(tls), options)
        self._address = address
        self._inference: Any = InferenceStub(self._channel)
        self._admin: Any = AdminStub(self._channel)
        self._options = {
            "metadata": (("authorization", f"Bearer {key}"),) if key else None,
            "timeout": timeout,
        }

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            kind = _ERRORS.get(error.code().name, errors.ServeError)
            message = error.details() or error.code().name
            if kind is errors.Unavailable and _NO_CONNECTION.search(message):
                message = (
                    f"Cannot reach {self._address}. Is a server running there, with the same TLS "
                    f"settings? ({message})"
                )
            raise kind(message) from None


class Client(_Base):
    """A blocking client, safe to share between threads.

    Calls go in turn to every address that the host name has. `timeout` is each call's deadline in
    seconds. `model` can be left out when only one model fits the call.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        key: str | None = None,
        tls: Tls | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(grpc, address, key, tls, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def classify(
        self, images: Images, *, model: str = "", top_k: int = 5, request_id: str = ""
    ) -> pb.ClassifyResponse:
        request = pb.ClassifyRequest(
            model=model, request_id=request_id, images=_read(images), top_k=top_k
        )
        return self._call(self._inference.Classify, request)

    def embed(
        self, images: Images, *, model: str = "", normalize: bool = False, request_id: str = ""
    ) -> pb.EmbedResponse:
        request = pb.EmbedRequest(
            model=model, request_id=request_id, images=_read(images), normalize=normalize
        )
        return self._call(self._inference.Embed, request)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[pb.GenerateResponse, None, None]:
        """Yields a text as it grows. Closing the generator cancels it.

        `options` are the fields of GenerateRequest and of its sampling parameters. JSON can be
        given as an object, and tools, calls and `tool_choice` in OpenAI's form.
        """
        call = self._inference.Generate(_generate_request(prompt, **options), **self._options)
        try:
            with self._translating():
                yield from call
        finally:
            call.cancel()

    def generate(self, prompt: Prompt, **options: Any) -> pb.GenerateResponse:
        """All that `stream` yields, as one reply."""
        return _merged(list(self.stream(prompt, **options)))

    def tokenize(
        self, prompt: Prompt, *, return_token_strs: bool = False, **options: Any
    ) -> pb.TokenizeResponse:
        """The tokens that `generate` would give the model."""
        asked = _generate_request(prompt, **options)
        request = pb.TokenizeRequest(request=asked, return_token_strs=return_token_strs)
        return self._call(self._inference.Tokenize, request)

    def detokenize(self, tokens: Sequence[int], **options: str) -> pb.DetokenizeResponse:
        """`options` are `model` and `request_id`."""
        return self._call(self._inference.Detokenize, _detokenize_request(tokens, options))

    def status(self) -> pb.StatusResponse:
        return self._call(self._admin.Status, pb.StatusRequest())

    def load(self, name: str, source: File = "", **options: Any) -> None:
        """Returns once the model serves. `options` are its settings, such as `scheme="w4a8"`."""
        self._call(self._admin.Load, _load_request(name, source, options))

    def unload(self, name: str) -> None:
        self._call(self._admin.Unload, pb.UnloadRequest(name=name))

    def scale(self, name: str, replicas: int) -> None:
        self._call(self._admin.Scale, pb.ScaleRequest(name=name, replicas=replicas))

    def _call(self, method: Any, request: object) -> Any:
        with self._translating():
            return method(request, **self._options)


class AsyncClient(_Base):
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        key: str | None = None,
        tls: Tls | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(grpc.aio, address, key, tls, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def classify(
        self, images: Images, *, model: str = "", top_k: int = 5, request_id: str = ""
    ) -> pb.ClassifyResponse:
        request = pb.ClassifyRequest(
            model=model, request_id=request_id, images=await _read_async(images), top_k=top_k
        )
        return await self._call(self._inference.Classify, request)

    async def embed(
        self, images: Images, *, model: str = "", normalize: bool = False, request_id: str = ""
    ) -> pb.EmbedResponse:
        request = pb.EmbedRequest(
            model=model,
            request_id=request_id,
            images=await _read_async(images),
            normalize=normalize,
        )
        return await self._call(self._inference.Embed, request)

    async def stream(
        self, prompt: Prompt, **options: Any
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        call = self._inference.Generate(_generate_request(prompt, **options), **self._options)
        try:
            with self._translating():
                async for reply in call:
                    yield reply
        finally:
            call.cancel()

    async def generate(self, prompt: Prompt, **options: Any) -> pb.GenerateResponse:
        return _merged([reply async for reply in self.stream(prompt, **options)])

    async def tokenize(
        self, prompt: Prompt, *, return_token_strs: bool = False, **options: Any
    ) -> pb.TokenizeResponse:
        asked = _generate_request(prompt, **options)
        request = pb.TokenizeRequest(request=asked, return_token_strs=return_token_strs)
        return await self._call(self._inference.Tokenize, request)

    async def detokenize(self, tokens: Sequence[int], **options: str) -> pb.DetokenizeResponse:
        return await self._call(self._inference.Detokenize, _detokenize_request(tokens, options))

    async def status(self) -> pb.StatusResponse:
        return await self._call(self._admin.Status, pb.StatusRequest())

    async def load(self, name: str, source: File = "", **options: Any) -> None:
        await self._call(self._admin.Load, _load_request(name, source, options))

    async def unload(self, name: str) -> None:
        await self._call(self._admin.Unload, pb.UnloadRequest(name=name))

    async def scale(self, name: str, replicas: int) -> None:
        await self._call(self._admin.Scale, pb.ScaleRequest(name=name, replicas=replicas))

    async def _call(self, method: Any, request: object) -> Any:
        with self._translating():
            return await method(request, **self._options)


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if bool(tls.cert) != bool(tls.key):
        raise errors.InvalidArgument("Mutual TLS needs both a client certificate and its key")
    return grpc.ssl_channel_credentials(
        *(Path(file).read_bytes() if file else None for file in (tls.ca, tls.key, tls.cert))
    )


def _listed(images: Images) -> list[Content | File]:
    return [images] if isinstance(images, Content | str | os.PathLike) else list(images)


def _read(images: Images) -> list[bytes]:
    return [
        bytes(each) if isinstance(each, Content) else Path(each).read_bytes()
        for each in _listed(images)
    ]


async def _read_async(images: Images) -> list[bytes]:
    listed = _listed(images)
    if all(isinstance(each, Content) for each in listed):
        return _read(listed)
    return await asyncio.to_thread(_read, listed)


def _generate_request(prompt: Any, **options: Any) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        field = "prompt"
    else:
        field = "messages" if len(prompt) and isinstance(prompt[0], Mapping) else "prompt_tokens"
    with _building():
        given = {field: prompt, **options}
        if isinstance(choice := given.get("tool_choice"), Mapping):
            given |= _tool_choice(choice)
        for name, convert in _CONVERSIONS.items():
            if given.get(name) is not None:
                given[name] = convert(given[name])
        own = {name: given.pop(name) for name in given.keys() & _REQUEST_FIELDS}
        return pb.GenerateRequest(sampling=pb.SamplingParameters(**given), **own)


def _detokenize_request(tokens: Sequence[int], options: Mapping[str, str]) -> pb.DetokenizeRequest:
    with _building():
        return pb.DetokenizeRequest(tokens=tokens, **options)


@contextmanager
def _building() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise errors.InvalidArgument(f"The request cannot be built: {error}") from None


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _function(value: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI nests what our messages have flat."""
    flat = {**value, **value.get("function", {})}
    for name in flat.keys() & {"parameters", "arguments"}:
        flat[name] = None if flat[name] is None else _json(flat[name])
    return {name: each for name, each in flat.items() if name not in ("type", "function")}


def _tool_choice(choice: Mapping[str, Any]) -> dict[str, Any]:
    if choice.get("type") != "allowed_tools":
        return {"tool_choice": None, "tool_name": _function(choice)["name"]}
    allowed = choice.get("allowed_tools", choice)
    if not (names := [_function(each)["name"] for each in allowed["tools"]]):
        raise ValueError('allowed_tools is empty. Use the tool_choice "none"')
    return {"tool_choice": allowed["mode"], "allowed_tools": names}


def _functions(values: Iterable[Any]) -> list[Any]:
    return [_function(each) if isinstance(each, Mapping) else each for each in values]


def _messages(messages: Iterable[Any]) -> list[Any]:
    return [
        {**each, "tool_calls": _functions(each.get("tool_calls") or ())}
        if isinstance(each, Mapping)
        else each
        for each in messages
    ]


_REQUEST_FIELDS = set(pb.GenerateRequest.DESCRIPTOR.fields_by_name) - {"sampling"}
_CONVERSIONS: dict[str, Callable[[Any], object]] = {
    "messages": _messages,
    "tools": _functions,
    "json_schema": _json,
    "template_arguments": lambda arguments: json.dumps(arguments) if arguments else "",
    "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
    "choice": lambda choice: [choice] if isinstance(choice, str) else choice,
    "logit_bias": lambda biases: {int(token): bias for token, bias in biases.items()},
}


def _load_request(name: str, source: File, options: Mapping[str, Any]) -> pb.LoadRequest:
    return pb.LoadRequest(name=name, source=os.fspath(source), options=json.dumps(options))


def _merged(replies: Sequence[pb.GenerateResponse]) -> pb.GenerateResponse:
    whole = pb.GenerateResponse()
    for reply in replies:
        whole.MergeFrom(reply)
    whole.text = "".join(reply.text for reply in replies)
    whole.reasoning_content = "".join(reply.reasoning_content for reply in replies)
    del whole.tool_calls[:]
    pieces = (piece for reply in replies for piece in reply.tool_calls)
    for _, (first, *rest) in groupby(pieces, lambda piece: piece.index):
        whole.tool_calls.append(first)
        whole.tool_calls[-1].arguments += "".join(piece.arguments for piece in rest)
    return whole
