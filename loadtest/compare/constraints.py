"""What a JSON schema costs a stream and its neighbours, and whether answers fit theirs."""

import asyncio
import json
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema

from loadtest.compare import served
from loadtest.compare.scoreboard import Measure, Scoreboard
from loadtest.errors import LoadTestError
from serve.client import AsyncClient
from serve.errors import InvalidArgument

Schema = dict[str, Any]

STREAMS, PROMPT_TOKENS, NEW_TOKENS = 16, 16, 96
ANSWER_TOKENS = 400  # For an example of a given schema.

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "born": {"type": "string", "format": "date"},
        "role": {"enum": ["author", "editor", "reader"]},
        "height": {"type": "number", "minimum": 0, "maximum": 3},
        "about": {"type": "string"},
    },
    "required": ["name", "born", "role", "height", "about"],
    "additionalProperties": False,
}
# It never ends, so a constrained stream is as long as a free one.
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 1000}


def compare(board: Scoreboard, model: str, schemas: Sequence[Schema]) -> None:
    with served.serving(model) as server:
        address = server.address

        def rate(schema: Callable[[], Schema] | None, temperature: float) -> float:
            return asyncio.run(_rate(address, schema, temperature))

        ways = {
            "unconstrained": None,
            "one schema": lambda: _PEOPLE,
            "a new schema each": lambda: _unseen(_PEOPLE),
        }
        for work, temperature in [("greedy", 0.0), ("sampled", 0.7)]:
            contenders = {name: partial(rate, way, temperature) for name, way in ways.items()}
            board.race(f"{STREAMS} streams, {work}", "tokens/s", contenders)

        refusals: list[float] = []
        neighbours: dict[str, Measure] = {
            "alone": partial(rate, None, 0),
            "beside hostile schemas": lambda: asyncio.run(_rate_under_attack(address, refusals)),
        }
        board.race(f"{STREAMS} unconstrained streams", "tokens/s", neighbours)
        idle = asyncio.run(_refusal_seconds(address))
        board.note("Refusing a hostile schema", "s", {"idle": idle, "busy, at most": max(refusals)})

        if schemas:
            outcomes = asyncio.run(_outcomes(address, schemas))
            board.note(f"Answers to {len(schemas)} schemas", "answers", outcomes)


def read_schemas(folder: Path) -> list[Schema]:
    """Each file is a schema, or has one beside `tests`, as JSONSchemaBench's do."""
    schemas = []
    for path in sorted(folder.glob("*.json")):
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise LoadTestError(f"Cannot read {path}: {error}") from None
        match document:
            case {"schema": dict(schema), "tests": _} | dict(schema):
                schemas.append(schema)
            case _:
                raise LoadTestError(f"{path} holds no JSON schema.")
    if not schemas:
        raise LoadTestError(f"There is no .json file in {folder}.")
    return schemas


def _unseen(schema: Schema) -> Schema:
    """The same, but in no cache."""
    return schema | {"$anchor": f"a{uuid.uuid4().hex}"}


def _hostile() -> Schema:
    """Each of its definitions holds two copies of the next."""
    links = {
        str(n): {"prefixItems": [{"minItems": 0, "$ref": f"#/$defs/{n + 1}"}] * 2}
        for n in range(30)
    }
    return _unseen({"$ref": "#/$defs/0", "$defs": links | {"30": {}}})


async def _rate(address: str, schema: Callable[[], Schema] | None, temperature: float) -> float:
    """From sending every stream's prompt until the last token has come."""

    async def stream(client: AsyncClient) -> int:
        options = {"json_schema": schema()} if schema else {"ignore_eos": True}
        prompt = served.random_prompt(PROMPT_TOKENS)
        replies = client.stream(prompt, max_tokens=NEW_TOKENS, temperature=temperature, **options)
        return sum([len(reply.tokens) async for reply in replies])

    async with AsyncClient(address) as client:
        await client.status()  # Connects.
        start = time.perf_counter()
        tokens = await asyncio.gather(*(stream(client) for _ in range(STREAMS)))
        return sum(tokens) / (time.perf_counter() - start)


async def _rate_under_attack(address: str, refusals: list[float]) -> float:
    """One client sends the next hostile schema as soon as the last is refused."""
    streams = asyncio.create_task(_rate(address, None, 0))
    while not streams.done():
        refusals.append(await _refusal_seconds(address))
    return streams.result()


async def _refusal_seconds(address: str) -> float:
    async with AsyncClient(address) as client:
        start = time.perf_counter()
        try:
            await client.generate(served.random_prompt(1), json_schema=_hostile(), max_tokens=1)
        except InvalidArgument:
            return time.perf_counter() - start
    raise LoadTestError("A hostile schema was accepted.")


async def _outcomes(address: str, schemas: Sequence[Schema]) -> dict[str, int]:
    slots = asyncio.Semaphore(STREAMS)

    async def outcome(client: AsyncClient, schema: Schema) -> str:
        content = f"Write an example, in JSON, of this schema: {json.dumps(schema)}"
        options = {"max_tokens": ANSWER_TOKENS, "temperature": 0.7, "seed": 7}
        try:
            async with slots:
                chat = [{"role": "user", "content": content}]
                reply = await client.generate(chat, json_schema=schema, **options)
        except InvalidArgument:
            return "refused"
        if reply.finish_reason == "length":
            return "unfinished"
        try:
            jsonschema.validate(json.loads(reply.text), schema)
        except (ValueError, jsonschema.ValidationError):
            return "invalid"
        return "valid"

    async with AsyncClient(address) as client:
        counts = Counter(await asyncio.gather(*(outcome(client, each) for each in schemas)))
    return {name: counts[name] for name in ("valid", "invalid", "unfinished", "refused")}
