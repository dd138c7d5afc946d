"""Tools, structured output and thinking, through stock clients and a real server.

The models are random, so grammars and logit biases decide what they say.
"""

import asyncio
import json
import re
from typing import Literal

import openai
import pydantic
import pytest
import tritonclient.grpc as triton
from openai.types.responses import Response, ResponseStreamEvent
from pydantic_ai import Agent, Tool
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from serve.errors import InvalidArgument
from tests import tiny
from tests.serve.frontend.helpers import CHAT, TIMEOUT, text_inputs
from tests.serve.tasks import scripted


class Weather(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    city: Literal["Oslo", "Rome"]
    metric: bool


SCHEMA = Weather.model_json_schema()
WEATHER = openai.pydantic_function_tool(Weather)
NOW = {"type": "function", "function": {"name": "now"}}
CALL, THOUGHT_END = map(scripted.TOKENIZER.token_id, ["<tool_call>", "</think>"])
A = scripted.TOKENIZER.token_id("a")
# Each "a" makes the next less likely, until the end of the thinking wins.
THINKS = {"logit_bias": {A: 100, THOUGHT_END: 90}, "frequency_penalty": 2, "temperature": 0}


@pytest.fixture(scope="module")
def agent(client, tmp_path_factory):
    """A third model for a while. Unlike llama's, its template knows tools and thinking."""
    sizes = {"vocab_size": scripted.VOCAB_SIZE, "max_position_embeddings": 2048}
    folder = tiny.decoder(tmp_path_factory.mktemp("agent"), eos_token_id=scripted.END, **sizes)
    (folder / "tokenizer.json").write_text(scripted.DEFINITION)
    tiny.edit(folder, "tokenizer_config.json", bos_token=..., chat_template=scripted.TEMPLATE)
    client.load("agent", folder, warm="none", on_unwarmed="eager")
    yield "agent"
    client.unload("agent")


def plain(calls):
    return [(call.function.name, call.function.arguments) for call in calls]


def test_the_parse_helpers_and_their_streams(api):
    request = {"model": "llama", "messages": CHAT, "response_format": Weather, "seed": 1}
    whole = api.chat.completions.parse(**request).choices[0].message
    assert isinstance(whole.parsed, Weather)
    with api.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.content, streamed.parsed) == (whole.content, whole.parsed)

    request = {"model": "llama", "input": CHAT, "text_format": Weather, "extra_body": {"seed": 1}}
    response = api.responses.parse(**request)
    assert (response.output_text, response.output_parsed) == (whole.content, whole.parsed)
    with api.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == whole.parsed


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", SCHEMA, r'\{\s*"city"\s*:\s*"(Oslo|Rome)".*\}'),
        ("regex", r"\d{3}-[a-c]", r"\d{3}-[a-c]"),
        ("choice", ["yes", 'n"ö'], 'yes|n"ö'),
        ("grammar", 'root ::= "(" [xy] ")"', r"\([xy]\)"),
    ],
)
def test_each_constraint_on_each_protocol(api, client, server, kind, value, pattern):
    sampled = {"seed": 3, "temperature": 1, "max_tokens": 200}
    typed = {"json_schema" if kind == "json" else kind: value}
    wanted = client.generate("Hi", model="llama", **typed, **sampled)
    assert re.fullmatch(pattern, wanted.text, re.DOTALL)
    assert wanted.finish_reason == "stop"
    for extra in {f"guided_{kind}": value}, {"structured_outputs": {kind: value}}:
        reply = api.completions.create(model="llama", prompt="Hi", extra_body=extra, **sampled)
        assert reply.choices[0].text == wanted.text
    inputs = text_inputs(
        "Hi", exclude=True, structured_outputs=json.dumps({kind: value}), **sampled
    )
    with triton.InferenceServerClient(server.address) as oip:
        assert oip.infer("llama", inputs).as_numpy("text_output")[0].decode() == wanted.text


def test_a_template_without_tools_takes_a_required_or_a_named_call(api, client):
    named = {"type": "function", "function": {"name": "now"}}
    request = {"model": "llama", "messages": CHAT, "tools": [NOW]}
    choice = api.chat.completions.create(**request, tool_choice=named).choices[0]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert plain(choice.message.tool_calls) == [("now", "{}")]

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "noon"}
    request["messages"] = [*CHAT, choice.message, result]
    reply = api.chat.completions.create(**request, tool_choice="none", max_tokens=4)
    assert reply.choices[0].message.tool_calls is None
    with pytest.raises(InvalidArgument, match=r"tool_choice: cannot be .auto"):
        client.generate(CHAT, model="llama", tools=[NOW])


def test_parallel_calls_whole_streamed_and_typed(api, client, server, agent):
    sampled = {"seed": 5, "temperature": 1, "logit_bias": {scripted.END: 100}}
    request = {"model": agent, "tools": [WEATHER], "tool_choice": "required", **sampled}
    request |= {"reasoning_effort": "none", "max_tokens": 1200}
    several = {"messages": CHAT, "n": 2, "extra_body": {"min_tokens": 200}}
    before = server.metrics().total("tool_calls_total", model=agent)
    choices = api.chat.completions.parse(**several, **request).choices
    calls = [choice.message.tool_calls for choice in choices]
    assert min(map(len, calls)) > 1
    assert all(isinstance(c.function.parsed_arguments, Weather) for each in calls for c in each)
    assert server.metrics().total("tool_calls_total", model=agent) == before + sum(map(len, calls))

    with api.chat.completions.stream(**several, **request) as stream:
        streamed = stream.get_final_completion().choices
    assert [plain(each.message.tool_calls) for each in streamed] == list(map(plain, calls))
    assert {(each.finish_reason, each.message.content) for each in streamed} == {
        ("tool_calls", None)
    }

    request["min_tokens"] = 200
    typed = client.generate(CHAT, **request)
    assert [(call.name, call.arguments) for call in typed.tool_calls] == plain(calls[0])
    single = client.generate(CHAT, **request, parallel_tool_calls=False)
    assert (len(single.tool_calls), single.finish_reason) == (1, "tool_calls")

    history = [*CHAT, {"role": "assistant", "tool_calls": single.tool_calls}]
    history.append({"role": "tool", "tool_call_id": single.tool_calls[0].id, "content": "Rain"})
    prompt = client.detokenize(client.tokenize(history, model=agent).tokens, model=agent).text
    assert re.search(r'<tool_call>\{"name": "Weather", "arguments": \{"city".*tool: Rain', prompt)


def test_allowed_tools_over_http_and_grpc(api, client, agent):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NOW]}}
    request = {"model": agent, "tools": [WEATHER, NOW], "tool_choice": choice, "max_tokens": 99}
    request |= {"parallel_tool_calls": False, "reasoning_effort": "none"}
    request["logit_bias"] = {scripted.TOKENIZER.token_id("W"): 100}
    message = api.chat.completions.create(messages=CHAT, **request).choices[0].message
    assert plain(message.tool_calls) == [("now", "{}")]
    assert [call.name for call in client.generate(CHAT, **request).tool_calls] == ["now"]


def test_more_json_than_a_template_can_take_is_refused(api, client):
    half = {"enum": [[]] * 130_000}
    call = {"id": "a", "function": {"name": "now", "arguments": json.dumps(half)}}
    history = [*CHAT, {"role": "assistant", "tool_calls": [call, call]}]
    with pytest.raises(openai.BadRequestError, match=r"tool_calls: has \d+ strings, arrays"):
        api.chat.completions.create(model="llama", messages=history)
    with pytest.raises(InvalidArgument, match=r"tool_calls: has \d+ strings, arrays"):
        client.tokenize(history, model="llama")
    tools = [{"name": name, "parameters": half} for name in "ab"]
    with pytest.raises(InvalidArgument, match=r"tools: has \d+ strings, arrays"):
        client.generate(CHAT, model="llama", tools=tools)


def test_a_tool_that_cannot_be_enforced_is_named(api, agent):
    odd = {"name": "odd", "parameters": {"properties": {"a": {"pattern": "(?=a)"}}}}
    tools = [NOW, {"type": "function", "function": odd}]
    request = {"model": agent, "messages": CHAT, "tools": tools, "max_tokens": 1}
    with pytest.raises(openai.BadRequestError, match=r"tools: the parameters of .+odd"):
        api.chat.completions.create(**request, tool_choice="required")
    assert api.chat.completions.create(**request).choices[0].finish_reason == "length"


def test_thinking_is_apart_and_the_constraint_follows_it(api, client, agent):
    request = {"model": agent, "reasoning_effort": "high", **THINKS}
    reply = api.chat.completions.parse(messages=CHAT, response_format=Weather, **request)
    message, usage = reply.choices[0].message, reply.usage
    assert re.fullmatch("a+", message.reasoning_content)
    assert isinstance(message.parsed, Weather)
    assert usage.completion_tokens_details.reasoning_tokens == len(message.reasoning_content) + 1
    typed = client.generate(CHAT, json_schema=SCHEMA, **request)
    assert (typed.reasoning_content, typed.text) == (message.reasoning, message.content)

    hidden = {"include_reasoning": False, "guided_choice": ["yes"]}
    message = (
        api.chat.completions.create(messages=CHAT, extra_body=hidden, **request).choices[0].message
    )
    assert message.model_dump(exclude_none=True) == {"role": "assistant", "content": "yes"}


def test_a_response_thinks_calls_and_goes_on_from_its_own_output(api, agent):
    request = {"model": agent, "tools": [WEATHER], "extra_body": THINKS, "instructions": "Help"}
    request |= {"tool_choice": {"type": "function", "name": "Weather"}}
    request |= {"reasoning": {"effort": "high"}}
    first = api.responses.parse(input="Rain?", **request)
    thought, call = first.output
    assert (first.status, thought.type, call.name) == ("completed", "reasoning", "Weather")
    assert isinstance(call.parsed_arguments, Weather)
    assert first.usage.output_tokens_details.reasoning_tokens == len(thought.content[0].text) + 1
    with api.responses.stream(input="Rain?", **request) as stream:
        assert stream.get_final_response().output[1].arguments == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Yes"}
    request |= {"input": [*CHAT, *first.output, result], "tool_choice": "none"}
    request |= {"max_output_tokens": 12, "tools": []}
    with api.responses.with_streaming_response.create(stream=True, **request) as raw:
        lines = [line.partition(": ")[2] for line in raw.iter_lines() if line]
    events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines[1::2]))
    assert [(each.sequence_number, each.type) for each in events] == list(enumerate(lines[::2]))
    last = Response.model_validate(events[-1].response.model_dump())
    assert (events[-1].type, last.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert last.output[0].content[0].text.startswith("a")


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"not": {"const": 1}}}}},
            "text.format",
        ),
    ],
)
def test_what_a_response_cannot_honour_is_refused_by_name(api, extra, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.responses.create(model="llama", input="Hi", extra_body=extra)
    assert refusal.value.param == param


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
def test_a_tool_loop_in_pydantic_ai(server, agent, kind):
    asked = []

    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """Looks out of the window."""
        asked.append(city)
        return "Rain"

    def settings(context):
        """It chooses the tool, and once it has the result says "a"."""
        bias = {A: 50, scripted.END: 100} if asked else {CALL: 100}
        extra = {"logit_bias": bias, "min_tokens": 1}
        return {"extra_body": extra, "parallel_tool_calls": False}

    async def run():
        url = f"{server.http_url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", timeout=TIMEOUT) as api:
            model = kind(agent, provider=OpenAIProvider(openai_client=api))
            loop = Agent(model, tools=[Tool(weather, strict=True)], model_settings=settings)
            return await loop.run("Is it wet?")

    result = asyncio.run(run())
    parts = [part.part_kind for message in result.all_messages() for part in message.parts]
    assert parts == ["user-prompt", "tool-call", "tool-return", "text"]
    assert (len(asked), result.output) == (1, "a")
