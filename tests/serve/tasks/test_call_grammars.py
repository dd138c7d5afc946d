"""An answer's grammar and its parser agree: what the one allows, the other reads."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from serve import grammars
from serve.grammars.compiler import Compiler
from serve.tasks.chat.grammar import answer_grammar
from serve.tasks.chat.request import Tool, ToolCall
from tests.serve.tasks.scripted import (
    CITY,
    FORMATS,
    TOKENIZER,
    TOOLS,
    VOCAB_SIZE,
    answer,
    syntax,
)

NOW = '{"name": "now", "arguments": {}}'
COMPILER = Compiler(TOKENIZER, VOCAB_SIZE)
CALL = ToolCall("", "weather", '{"city": "Oslo"}')
STRICT = [replace(tool, strict=True) for tool in TOOLS]
# It begins as a call does.
NAME = {
    "type": "object",
    "properties": {"name": {"const": "Ann"}, "n": {"const": 1}},
    "additionalProperties": False,
}


def allows(grammar, text):
    matcher = COMPILER.matcher(grammar)
    return matcher.consume_tokens(TOKENIZER.encode(text)) and matcher.is_accepting()


def walk(grammar, seed):
    """Random tokens that fit, with a liking for those of several characters."""
    matcher, rng, tokens = COMPILER.matcher(grammar), random.Random(seed), []
    while True:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
        token = rng.choices(allowed, [1 if each < 256 else 8 for each in allowed])[0]
        if token == VOCAB_SIZE:
            return tokens
        assert matcher.consume_token(token), matcher.get_error()
        tokens.append(token)


def check_calls(calls):
    for name, arguments in calls:
        if name == "weather":
            jsonschema.validate(json.loads(arguments), CITY | {"additionalProperties": False})
        else:
            assert arguments == "{}"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "options",
    [{}, {"parallel": False}, {"thinking": "qwen3"}, {"thinking": "mistral", "is_thinking": True}],
    ids=range(4),
)
def test_a_required_call_is_made_and_fits(format, options):
    wanted, counts = syntax(format, must_call=True, **options), set()
    for seed in range(12):
        got = answer(walk(answer_grammar(wanted, None), seed), wanted)
        assert (got.content, got.finish_reason) == ("", "tool_calls")
        check_calls(got.calls)
        counts.add(min(len(got.calls), 2))
    assert counts == ({1, 2} if wanted.parallel else {1})


@pytest.mark.parametrize("format", FORMATS)
def test_strict_tools_hold_the_calls_and_leave_the_text_free(format):
    wanted = syntax(format, tools=STRICT)
    grammar = answer_grammar(wanted, None)
    for seed in range(20):
        check_calls(answer(walk(grammar, seed), wanted).calls)

    def call(city):
        return wanted.format.write([replace(CALL, arguments=json.dumps({"city": city}))])

    assert allows(grammar, "Just <words> and {more}.")
    assert allows(grammar, call("Oslo"))
    assert not allows(grammar, call("Paris"))
    if wanted.format.openers[0]:
        assert allows(grammar, "Let me see.\n" + call("Oslo"))
        assert not allows(grammar, "Let me see.\n" + call("Paris"))


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"plain"}))
def test_a_constrained_answer_can_be_a_call_instead(format):
    wanted = syntax(format, is_structured=True)
    grammar = answer_grammar(wanted, grammars.from_json_schema(NAME))
    for text in '{"name": "Ann"}', '{"n": 1}', "{ }":
        assert allows(grammar, text)
        assert answer(text, wanted).content == text
    call = ("<|python_tag|>" if format == "llama" else "") + wanted.format.write([CALL])
    assert allows(grammar, call)
    assert answer(call, wanted).calls == (("weather", CALL.arguments),)
    assert not allows(grammar, '{"name": "Bob"}')
    assert not allows(grammar, "Hello")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["[THINK]", "<tool_call>", 'a" | /.*/ \\', "é {"])
def test_a_name_is_only_text(format, name):
    wanted = syntax(format, tools=[Tool(name)], must_call=True, parallel=False)
    assert answer(walk(answer_grammar(wanted, None), 0), wanted).calls == ((name, "{}"),)


def test_calls_are_allowed_as_their_models_space_them():
    grammar = answer_grammar(syntax(must_call=True), None)
    assert allows(grammar, f"<tool_call>\n{NOW}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>")
    assert answer_grammar(syntax(thinking="qwen3"), None) is None


def test_a_constraint_begins_after_the_thinking():
    choice = grammars.from_choices(["yes"])
    optional = answer_grammar(syntax(thinking="qwen3", tools=()), choice)
    assert allows(optional, "<think>no</think>\n\nyes")
    assert allows(optional, "yes")
    assert not allows(optional, "<think>yes</think>no")
    opened = answer_grammar(syntax(thinking="mistral", tools=(), is_thinking=True), choice)
    assert allows(opened, "no[/THINK]yes")
    assert not allows(opened, "yes")


def test_thinking_is_not_taken_for_free_text():
    strict = answer_grammar(syntax(thinking="qwen3", tools=STRICT), None)
    assert allows(strict, f"<think>Use <tool_call> tags.</think><tool_call>{NOW}</tool_call>")
    assert not allows(strict, f"<think><tool_call>{NOW}</tool_call>")
    granite = answer_grammar(syntax("granite", "qwen3", STRICT), None)
    assert not allows(granite, '<think>a</think>[{"name": "now", "arguments": {"a": 1}}]')
    short = answer_grammar(syntax(thinking="qwen3", tools=()), grammars.from_regex("(?s:.{1,9})"))
    assert allows(short, "<think>Longer than the answer may be</think>Hi")
