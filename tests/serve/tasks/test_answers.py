"""What a model writes, read as thinking, content and tool calls."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from serve.client import _merged
from serve.frontend.http.openai_choices import ChatChoice
from serve.frontend.http.responses import Output
from serve.frontend.rpc.inference import _reply
from tests.serve.tasks.scripted import (
    END,
    FORMATS,
    TOKENIZER,
    Answer,
    answer,
    deltas,
    spelt,
    syntax,
)

OSLO = '{"city": "Øslo \\"}\\\\", "at": [{"x": "</tool_call>"}]}'
WEATHER = f'{{"name": "weather", "arguments": {OSLO}}}'
NOW = '{"name": "now", "arguments": {}}'
BOTH = ("weather", OSLO), ("now", "{}")


def called(*calls, content="", reasoning=""):
    return Answer(content, calls, reasoning, "tool_calls")


TWO_CALLS = [
    ("hermes", f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>"),
    ("hermes", f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}<tool_call>{{"name":"now"}}'),
    ("hermes", f"<tool_call>{WEATHER}}}\n</tool_call><tool_call>{NOW[:-1]}, }}</tool_call>"),
    ("llama", f"{WEATHER}; {NOW}".replace("arguments", "parameters")),
    (
        "llama",
        f'<|python_tag|>{WEATHER}\n{{"type": "function", "name": "now", "parameters": null}}',
    ),
    ("mistral", f'[TOOL_CALLS] [{WEATHER[:-1]}, "id": "abcdefghi"}}, {NOW}]'),
    ("mistral_args", f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]"),
    ("mistral_args", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{OSLO}[TOOL_CALLS]now{{}}"),
    ("phi", f"<|tool_call|>[{WEATHER},{NOW}]<|/tool_call|>"),
    ("phi", f'functools[{{"name": "weather", "arguments": {json.dumps(OSLO)}}}, {NOW}]'),
    ("granite", f"<|tool_call|>[\n    {WEATHER},\n    {NOW}\n]"),
    ("granite", f" [{WEATHER}, {NOW}]\n"),
]
CASES = [
    *((syntax(format), text, called(*BOTH)) for format, text in TWO_CALLS),
    *((syntax(format, parallel=False), text, called(BOTH[0])) for format, text in TWO_CALLS),
    (
        syntax(thinking="qwen3"),
        f"<think>\nNo <tool_call>{NOW} yet.\n</think>\n\nWait.\n<tool_call>{NOW}</tool_call>\nSo.",
        called(BOTH[1], content="Wait.\nSo.", reasoning=f"No <tool_call>{NOW} yet."),
    ),
    (
        syntax("mistral_args", "mistral"),
        "[THINK]Hm[/THINK][TOOL_CALLS]now_utc[ARGS]{}",
        called(("now_utc", "{}"), reasoning="Hm"),
    ),
    (syntax(thinking="qwen3", is_thinking=True), "A\n\nB</think> C ", Answer("C ", (), "A\n\nB")),
    (syntax(thinking="qwen3", tools=()), "<think>Open </thin", Answer("", (), "Open </thin")),
    (
        syntax(),
        '<tool_call>{"name": "now", "arguments": {"a": 1',
        Answer("", (("now", '{"a": 1'),)),
    ),
    (
        syntax(),
        '<tool_call>{"name": "now", "arguments": {"a": 1</tool_call>',
        called(("now", '{"a": 1')),
    ),
    # None of these has a call or any thinking, and no character of them is lost.
    *(
        (each, text, Answer(text))
        for each, text in [
            (syntax(thinking="qwen3"), " \n<thinker> a <think>b</think> <tool_ \n"),
            (syntax(), 'Use <tool_call> and <tool_call>{"name": "other"}</tool_call>.'),
            (syntax(), "<tool_call>{'name': 'now'}</tool_call>"),
            (syntax(), '<tool_call>{"name": "now'),
            (syntax(), "<tool_call>\n</tool_call>"),
            (syntax(tools=()), f"<tool_call>{NOW}</tool_call>"),
            (syntax(is_structured=True), json.dumps([f"<tool_call>{NOW}"])),
            (syntax("llama"), '{"name": "weather", "age": 3}'),
            (syntax("llama"), '{"name": ["now"]} {}'),
            (syntax("llama"), f"Like {NOW}"),
            (syntax("phi"), "[1] import functools"),
            (syntax("granite"), "[]"),
        ]
    ),
]


@pytest.mark.parametrize(("syntax", "text", "wanted"), CASES, ids=range(len(CASES)))
def test_an_answer_is_the_same_at_every_split(syntax, text, wanted):
    count = len(TOKENIZER.encode(text)) + 1
    for cuts in [range(count), *([cut] for cut in range(count))]:
        assert answer(text, syntax, cuts) == wanted


def test_a_marker_is_a_special_token_or_any_spelling_of_an_ordinary_one():
    assert answer(spelt(f"<tool_call>{NOW}</tool_call>"), syntax()) == called(BOTH[1])
    text = f"[TOOL_CALLS][{NOW}]"
    assert answer(spelt(text), syntax("mistral")) == Answer(text)
    assert answer("a[TOOL_CALLS]b[ARGS]", syntax("mistral")) == Answer("ab")
    shown = answer("a[TOOL_CALLS]b[ARGS]", syntax("mistral"), skip_special_tokens=False)
    assert shown == Answer("a[TOOL_CALLS]b[ARGS]")
    assert answer(f"a{text}", syntax("mistral"), stop=["[TOOL_CALLS]"]) == Answer("a")


def test_a_call_that_is_cut_off_says_so():
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Os'
    cut = answer(text, syntax(must_call=True), ends=False)
    assert cut == Answer("", (("weather", '{"city": "Os'),), "", "length")
    assert answer(text[:22], syntax(must_call=True), ends=False) == Answer(finish_reason="length")
    assert answer(text, syntax(), stop=["Os"]).finish_reason == "stop"


def test_arguments_and_json_that_is_no_call_are_sent_as_they_come():
    tokens = spelt('{"name": "weather", "arguments": {"city": "Oslo')
    read, _ = deltas(tokens, syntax("llama"), range(len(tokens)))
    assert [delta.calls[0].text for delta in read[-4:]] == list("Oslo")
    tokens = spelt('{"city": "Oslo')
    read, _ = deltas(tokens, syntax("llama"), range(len(tokens)))
    assert [delta.text for delta in read[-4:]] == list("Oslo")


def test_tokens_after_the_end_are_dropped_and_thinking_is_counted():
    kept = TOKENIZER.encode(f"<think>ab</think><tool_call>{NOW}")
    (delta,), reader = deltas([*kept, *spelt("more")], syntax(thinking="qwen3", parallel=False))
    assert (delta.tokens, len(delta.logprobs), reader.reasoning_tokens) == (kept, len(kept), 4)
    (delta,), _ = deltas([*spelt("abcd"), END], stop=["bc"])
    assert (delta.text, delta.tokens, len(delta.logprobs)) == ("a", spelt("abc"), 3)


FRAGMENTS = [
    *(WEATHER, NOW, '{"name": "now"}', '{"name": "weather", "arguments": {"a": ', "now", "{}"),
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"),
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool", *'[]{},;"\\ \n', "é😀", "Hi."),
]
texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.sampled_from([text for _, text in TWO_CALLS]), max_size=6
).map("".join)
syntaxes = st.builds(
    syntax,
    st.sampled_from(list(FORMATS)),
    st.sampled_from([None, "qwen3", "mistral"]),
    parallel=st.booleans(),
)
samplings = st.fixed_dictionaries(
    {
        "stop": st.lists(st.sampled_from(["i.", "😀", "}}", "[ARGS]", "<|end|>"]), max_size=1),
        "include_stop_str_in_output": st.booleans(),
        "skip_special_tokens": st.booleans(),
        "min_tokens": st.sampled_from([0, 3]),
    }
)


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if isinstance(value, dict):
        ids = "id", "call_id", "index", "parsed", "parsed_arguments"
        return {k: without_ids(v) for k, v in value.items() if k not in ids and v is not None}
    return value


def chat_choice(syntax):
    return ChatChoice(0, SimpleNamespace(syntax=syntax), TOKENIZER, True, True)


@settings(max_examples=150)
@given(
    texts, syntaxes, samplings, st.booleans(), st.sets(st.integers(1, 150)) | st.just(range(999))
)
def test_streams_equal_whole_answers_on_every_protocol(text, syntax, sampling, ends, cuts):
    tokens = [*TOKENIZER.encode(text), END if ends else TOKENIZER.token_id("a")]
    (whole,), whole_reader = deltas(tokens, syntax, **sampling)
    stream, reader = deltas(tokens, syntax, cuts, **sampling)
    assert [token for delta in stream for token in delta.tokens] == whole.tokens
    assert reader.reasoning_tokens == whole_reader.reasoning_tokens
    assert [call.index for call in whole.calls] == list(range(len(whole.calls)))
    assert len({call.id for call in whole.calls}) == len(whole.calls)
    assert all(call.text for call in whole.calls)
    assert whole.calls or whole.finish_reason != "tool_calls"
    assert syntax.parallel or len(whole.calls) <= 1

    state, choice = ChatCompletionStreamState(), chat_choice(syntax)
    head = {"id": "", "created": 0, "model": "", "object": "chat.completion.chunk"}
    for delta in stream:
        state.handle_chunk(ChatCompletionChunk(**head, choices=[choice.chunk(delta)]))
    accumulated = state.current_completion_snapshot.choices[0].model_dump()
    assert without_ids(accumulated) == without_ids(chat_choice(syntax).whole(whole))

    streamed, at_once = Output(), Output()
    events = [event for delta in stream for event in streamed.add(delta)]
    at_once.add(whole)
    assert without_ids(streamed.describe()) == without_ids(at_once.describe())
    for n, item in enumerate(streamed.describe()):
        sent = "".join(e.get("delta", "") for e in events if e["output_index"] == n)
        assert sent == (item["arguments"] if "arguments" in item else item["content"][0]["text"])

    merged, single = (
        _merged([_reply(d, [], TOKENIZER) for d in stream]),
        _reply(whole, [], TOKENIZER),
    )
    for call in *merged.tool_calls, *single.tool_calls:
        call.id = ""
    assert merged == single
