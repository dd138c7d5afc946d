"""OpenAI's models, completions and chat completions, over the inner service."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TypeVar

from aiohttp import web
from pydantic_core import to_json

from serve.engines.cards import Generate
from serve.errors import ServeError
from serve.frontend.call import Call, Origin
from serve.frontend.catalog import ServedModel
from serve.frontend.http.body import read_json
from serve.frontend.http.openai_choices import ChatChoice, Choice, CompletionChoice
from serve.frontend.http.openai_requests import ChatBody, CompletionBody, TextBody
from serve.frontend.http.responses import EventStream, Json, error_body, json_response, with_choices
from serve.frontend.service import Service
from serve.tasks.generate import Delta, generations, model_defaults
from serve.tasks.prompts import tokenize
from serve.tasks.sampling import SamplingParameters

Body = TypeVar("Body", bound=TextBody)


class OpenAI:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    async def models(self, request: web.Request) -> web.Response:
        served = self._service.catalog.served()
        listed = [self._describe(model) for model in served if Generate in model.card]
        return json_response({"object": "list", "data": listed})

    async def model(self, request: web.Request) -> web.Response:
        return json_response(
            self._describe(self._service.find(request.match_info["name"], Generate))
        )

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody, _completion_choices)

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatBody, _chat_choices)

    def _describe(self, model: ServedModel) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "warmserve",
            "max_model_len": model.card.max_context,
        }

    async def _answer(
        self,
        request: web.Request,
        schema: type[Body],
        make_choices: Callable[[Call, Body], Awaitable[Sequence[Choice]]],
    ) -> web.StreamResponse:
        try:
            fields, size = await read_json(request, self._service.intake)
        except ServeError as error:
            self._service.metrics.count("", "openai", error.code)
            raise
        name = fields["model"] if isinstance(fields.get("model"), str) else ""
        origin = Origin("openai", request.headers, size)
        request_id = request.headers.get("X-Request-Id", "")
        events = EventStream(request)
        try:
            with self._service.admit(name, Generate, origin, request_id) as call:
                body = await call.offload(partial(schema.parse, fields), size)
                reply = _Reply(call, body, await make_choices(call, body))
                if not body.stream:
                    return web.Response(
                        body=await reply.whole(),
                        headers={"X-Request-Id": call.id},
                        content_type="application/json",
                    )
                events.response.headers["X-Request-Id"] = call.id
                await reply.stream(events)
        except ServeError as error:
            if not events.response.prepared:
                raise
            await events.send(error_body(error))
        await events.finish()
        return events.response


async def _completion_choices(call: Call, body: CompletionBody) -> list[Choice]:
    tokenizer = await call.tokenizer()
    choices: list[Choice] = []
    for prompt in body.prompt:
        tokens = await tokenize(call, "prompt", prompt)
        parameters = _sampling(call, body, tokens)
        echo = None
        if body.echo:
            decode = partial(tokenizer.decode, tokens)
            echo = prompt if isinstance(prompt, str) else await call.decode(decode)
            call.reserve(size=2 * body.n * len(echo.encode()), what="its echoes")
        for generation in generations(call, tokens, parameters, body.n):
            choices.append(
                CompletionChoice(
                    len(choices),
                    generation,
                    tokenizer,
                    with_logprobs=body.logprobs is not None,
                    echo=echo,
                    only_echo=body.max_tokens == 0,
                )
            )
    return choices


async def _chat_choices(call: Call, body: ChatBody) -> list[Choice]:
    tokenizer = await call.tokenizer()
    tokens = await tokenize(call, "messages", body.chat())
    parameters = _sampling(call, body, tokens)
    texts = generations(call, tokens, parameters, body.n)
    return [ChatChoice(n, each, tokenizer, body.logprobs) for n, each in enumerate(texts)]


def _sampling(call: Call, body: TextBody, prompt: list[int]) -> SamplingParameters:
    """The request's parameters, over those of the model's generation_config.json."""
    defaults = model_defaults(call)
    return body.sampling(defaults.sampling, defaults.room(len(prompt), call.card.max_context))


class _Reply:
    """Runs a request's choices side by side. If one fails, the others are cancelled."""

    def __init__(self, call: Call, body: TextBody, choices: Sequence[Choice]) -> None:
        self._call = call
        self._places = call.take_places(len(choices))
        self._body = body
        self._choices = choices
        if isinstance(body, ChatBody):
            id = f"chatcmpl-{call.id}"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            id, kind = f"cmpl-{call.id}", "text_completion"
        self._head = {
            "id": id,
            "object": kind,
            "created": int(time.time()),
            "model": call.model_name,
        }

    async def whole(self) -> bytes:
        async def write(choice: Choice) -> bytes:
            async with self._places:
                delta = await choice.generation.whole()
            return await self._render(choice.whole, delta)

        async with asyncio.TaskGroup() as group:
            written = [group.create_task(write(choice)) for choice in self._choices]
        head = self._head | {"usage": self._usage()}
        return with_choices(head, (task.result() for task in written))

    async def stream(self, events: EventStream) -> None:
        options = self._body.stream_options

        async def write(choice: Choice) -> None:
            async with self._places, aclosing(choice.generation.deltas()) as deltas:
                async for delta in deltas:
                    chunk = await self._render(choice.chunk, delta)
                    usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
                    await events.send(with_choices(self._head | usage, [chunk]))

        async with asyncio.TaskGroup() as group:
            for choice in self._choices:
                group.create_task(write(choice))
        if options.include_usage:
            await events.send(self._head | {"choices": [], "usage": self._usage()})

    async def _render(self, describe: Callable[[Delta], Json], delta: Delta) -> bytes:
        return await self._call.offload(lambda: to_json(describe(delta)), delta.size)

    def _usage(self) -> Json:
        # The n choices of a prompt count it once.
        firsts = [choice.generation for choice in self._choices[:: self._body.n]]
        prompt_tokens = sum(len(generation.prompt) for generation in firsts)
        completion_tokens = sum(choice.completion_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens for g in firsts)},
        }
