"""OpenAI's /v1/responses: an answer as a list of output items, and the events that build it."""

import secrets
import time
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

from serve.errors import ServeError
from serve.frontend.call import Call
from serve.frontend.http.endpoint import Streamed
from serve.frontend.http.openai import sampling
from serve.frontend.http.openai_chat import read_chat
from serve.frontend.http.replies import EventStream, Json, error_body
from serve.frontend.http.responses_request import ResponsesBody
from serve.tasks.chat.parser import Part, joined
from serve.tasks.generate import Generation
from serve.tasks.prompts import Input, prepare
from serve.tasks.reader import Delta

# For each kind of part: how the ids of its items begin, and what events call its text.
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_TYPES = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


async def respond(call: Call, body: ResponsesBody) -> Json | Streamed:
    chat = await read_chat(call, body)
    prompt = await prepare(call, Input("input", chat, body.add_special_tokens), body.constraint())
    parameters = sampling(call, body, prompt)
    response = _Response(call, body, Generation(call, prompt, parameters))
    response.head |= {"temperature": parameters.temperature, "top_p": parameters.top_p}
    return response if body.stream else await response.whole()


@dataclass
class _Item:
    """The thinking, a message or a call."""

    first: Part
    index: int
    id: str
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)

    def describe(self) -> Json:
        head = {"id": self.id, "status": self.status}
        if (first := self.first).kind == "call":
            call = {"call_id": first.id, "name": first.name, "arguments": "".join(self.texts)}
            return {"type": "function_call", **head, **call}
        content = [] if self.status == "in_progress" else [self._content()]
        if first.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}

    def open(self) -> Iterator[Json]:
        yield self._item_event("added")
        if self.first.kind != "call":
            yield self._event("content_part.added", part=self._content())

    def add(self, text: str) -> Iterator[Json]:
        if text:
            self.texts.append(text)
            yield self._text_event("delta", delta=text)

    def close(self, status: str) -> Iterator[Json]:
        self.status, text = status, "".join(self.texts)
        if self.first.kind == "call":
            yield self._text_event("done", name=self.first.name, arguments=text)
        else:
            yield self._text_event("done", text=text)
            yield self._event("content_part.done", part=self._content())
        yield self._item_event("done")

    def _content(self) -> Json:
        content: Json = {"type": _TEXT_TYPES[self.first.kind], "text": "".join(self.texts)}
        return content | ({"annotations": []} if self.first.kind == "content" else {})

    def _item_event(self, stage: str) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self.index, "item": self.describe()}

    def _text_event(self, stage: str, **fields: object) -> Json:
        event = self._event(f"{_TEXT_TYPES[self.first.kind]}.{stage}", **fields)
        return event | ({"logprobs": []} if self.first.kind == "content" else {})

    def _event(self, kind: str, **fields: object) -> Json:
        event = {"type": f"response.{kind}", "item_id": self.id, "output_index": self.index}
        return event | fields | ({} if self.first.kind == "call" else {"content_index": 0})


class Output:
    """A response's items. A whole response is built by the same steps as a streamed one."""

    def __init__(self) -> None:
        self.status = "in_progress"
        self._items: list[_Item] = []

    def describe(self) -> list[Json]:
        return [item.describe() for item in self._items]

    def add(self, delta: Delta) -> list[Json]:
        """Returns the events that tell of it."""
        events = [event for part in joined(delta.parts) for event in self._add(part)]
        if delta.finish_reason:
            if not self._items:
                events += self._add(Part("content", ""))
            self.status = "incomplete" if delta.finish_reason == "length" else "completed"
            events += self._items[-1].close(self.status)
        return events

    def _add(self, part: Part) -> Iterator[Json]:
        items = self._items
        if not items or items[-1].first.kind != part.kind or part.name:
            if items:
                yield from items[-1].close("completed")
            id = f"{_ID_PREFIXES[part.kind]}_{secrets.token_hex(12)}"
            items.append(_Item(part, len(items), id))
            yield from items[-1].open()
        yield from items[-1].add(part.text)


class _Response:
    def __init__(self, call: Call, body: ResponsesBody, generation: Generation) -> None:
        self._generation = generation
        self._output = Output()
        self._sent = 0
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"reasoning", "text", "tool_choice", "tools", "truncation"}
        self.head: Json = {
            "id": f"resp_{call.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": call.model_name,
            "store": False,
            **body.model_dump(include=echoed, by_alias=True, exclude_none=True),
        }

    async def whole(self) -> Json:
        self._output.add(await self._generation.whole())
        return self._describe()

    async def stream(self, events: EventStream) -> None:
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                if not self._sent:
                    await self._announce(events, "created", self._describe())
                    await self._announce(events, "in_progress", self._describe())
                for event in self._output.add(delta):
                    await self._send(events, event)

    async def end(self, events: EventStream, error: ServeError | None) -> None:
        if error is None:
            return await self._announce(events, self._output.status, self._describe())
        # The SDKs raise on the first of these, and other clients wait for the second.
        details = error_body(error)
        await self._send(events, {**details["error"], **details, "type": "error"})
        cause = {"code": "server_error", "message": details["error"]["message"]}
        failed = self._describe() | {"status": "failed", "error": cause}
        await self._announce(events, "failed", failed)

    async def _announce(self, events: EventStream, stage: str, response: Json) -> None:
        await self._send(events, {"type": f"response.{stage}", "response": response})

    async def _send(self, events: EventStream, event: Json) -> None:
        await events.send(event | {"sequence_number": self._sent}, name=event["type"])
        self._sent += 1

    def _describe(self) -> Json:
        status = self._output.status
        return self.head | {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._output.describe(),
            "usage": None if status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        text = self._generation
        return {
            "input_tokens": len(text.prompt),
            "input_tokens_details": {"cached_tokens": text.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": text.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": text.reasoning_tokens},
            "total_tokens": len(text.prompt) + text.generated_tokens,
        }
