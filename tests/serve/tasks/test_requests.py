"""What clients put into a chat, and what it may cost."""

from functools import reduce
from types import SimpleNamespace

import pytest

from serve.frontend.http.openai_requests import ChatBody
from serve.frontend.http.responses_request import ResponsesBody
from serve.tasks.chat.request import MAX_TOOL_VALUES, Chat, Message, Tool, ToolCall
from serve.tasks.sampling import SamplingParameters
from serve.tasks.validation import InvalidField

HI = {"role": "user", "content": "Hi"}
QUESTION = Message("user", "Hi")


def nested(levels):
    return reduce(lambda schema, _: {"items": schema}, range(levels - 1), {})


def test_what_frameworks_add_to_a_chat_changes_nothing():
    mark = {"cache_control": {"type": "ephemeral"}}
    function = {"type": "function", "name": "now", "return": {"type": "string"}}
    tools = [{"type": "function", "function": function, **mark}]
    body = ChatBody.parse({"messages": [HI | mark], "tools": tools, "verbosity": "medium"})
    assert body.chat({}) == Chat([Message("user", "Hi", tool_calls=[])], tools=[Tool("now")])


def test_what_agents_add_to_a_response_changes_nothing():
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}
    extra = {"client_metadata": {"session": "1"}, "truncation": "auto"}
    assert ResponsesBody.parse({"input": [foreign, HI], **extra}).chat({}).messages == [QUESTION]
    with pytest.raises(InvalidField, match="input: has only reasoning"):
        ResponsesBody.parse({"input": [foreign]}).chat({})


def test_a_schema_is_never_ignored():
    format = {"type": "json_object", "json_schema": {"schema": {}}}
    with pytest.raises(InvalidField, match="response_format: has a schema"):
        ChatBody.parse({"messages": [HI], "response_format": format}).constraint()
    with pytest.raises(InvalidField, match=r"text\.format: has a schema"):
        ResponsesBody.parse(
            {"input": "Hi", "text": {"format": {"type": "text", "schema": {}}}}
        ).constraint()


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        ([Tool(" now")], "begins or ends with a blank"),
        ([Tool("now", parameters=nested(65))], "nested over 64 deep"),
        ([Tool(name, "", {"enum": [0] * (MAX_TOOL_VALUES // 2)}) for name in "ab"], "values"),
    ],
    ids=["name", "depth", "values"],
)
def test_tools_have_limits_even_if_none_is_enforced(tools, problem):
    with pytest.raises(InvalidField, match=f"tools: .*{problem}"):
        Chat([QUESTION], tools=tools).weigh()


def test_arguments_are_weighed_as_what_they_parse_to():
    call = Message("assistant", tool_calls=[ToolCall("a", "now", str([[]] * 1000))])
    assert Chat([QUESTION, call], tools=[Tool("now", parameters=nested(64))]).weigh() > 200_000


def test_the_choices_of_a_request_share_its_biases():
    text = SimpleNamespace(max_context=9, vocab_size=8)
    parameters = SamplingParameters.parse({"logit_bias": {"7": 1, "2": -1}, "seed": 0})
    first, second = (parameters.of_choice(n).resolve(1, text).logit_bias for n in range(2))
    assert first == ((2, -1), (7, 1))
    assert first is second
    for token in -1, 8:
        with pytest.raises(InvalidField, match=f"logit_bias: has the token id {token},"):
            SamplingParameters.parse({"logit_bias": {1: 1, token: 1, 2: 1}}).resolve(1, text)
