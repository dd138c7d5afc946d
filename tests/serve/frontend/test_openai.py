"""OpenAI's API, through the stock openai package."""

import json

import openai
import pytest
import tokenizers

from quant.inputs.tokenizer import Tokenizer, TokenizerFiles
from serve.frontend.http.openai_choices import text_offsets
from tests.serve.frontend.helpers import CHAT, http

# The package marks the completions endpoint, which lm-eval and others still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SAMPLED = {"temperature": 1.5, "seed": 7, "max_tokens": 24}
TOOL = {"type": "function", "function": {"name": "f"}}
TEXT_TOOL = {"name": "f", "parameters": {"type": "string"}}
ENDLESS = {"model": "llama", "extra_body": {"ignore_eos": True}}


def test_all_models_are_listed_and_those_that_generate_come_first(api, llama):
    listed = [(model.id, model.tasks) for model in api.models.list()]
    assert listed == [("llama", ["generate"]), ("vit", ["classify", "embed"])]
    assert api.models.retrieve("llama").max_model_len == llama.max_context
    with pytest.raises(openai.NotFoundError, match="llama"):
        api.models.retrieve("org/absent")


def test_a_completion_is_that_of_grpc(api, client):
    penalties = {"presence_penalty": 1.0, "frequency_penalty": 0.5, "top_p": 0.9}
    wanted = client.generate("Hello", ignore_eos=True, **SAMPLED, **penalties)
    reply = api.completions.create(prompt="Hello", **SAMPLED, **penalties, **ENDLESS)
    assert (reply.object, reply.model) == ("text_completion", "llama")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (wanted.text, "length")
    assert reply.usage.total_tokens == wanted.usage.prompt_tokens + 24

    stop = wanted.text[8:11]
    cut = api.completions.create(prompt="Hello", stop=stop, **SAMPLED, **penalties, **ENDLESS)
    assert cut.choices[0].text == wanted.text[: wanted.text.index(stop)]
    assert cut.choices[0].finish_reason == "stop"


def test_several_prompts_and_choices_streamed_and_whole(api):
    request = {"prompt": [[5, 6, 7], [8, 9]], "n": 2, **SAMPLED, **ENDLESS}
    whole = api.completions.create(**request)
    texts = [choice.text for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert texts[0] != texts[1]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 96)
    assert api.completions.create(**request | {"prompt": [8, 9]}).choices[1].text == texts[3]

    *chunks, last = api.completions.create(
        stream=True, stream_options={"include_usage": True}, **request
    )
    streamed = [
        "".join(c.choices[0].text for c in chunks if c.choices[0].index == n) for n in range(4)
    ]
    assert streamed == texts
    assert (last.choices, last.usage) == ([], whole.usage)


def test_echo_scores_the_prompt(api, client):
    wanted = client.generate("Hello you", max_tokens=1, prompt_logprobs=0).prompt_logprobs
    for max_tokens in 0, 1:
        reply = api.completions.create(
            prompt="Hello you", echo=True, logprobs=2, max_tokens=max_tokens, **ENDLESS
        )
        text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
        count = reply.usage.prompt_tokens
        assert text.startswith("Hello you") if max_tokens else text == "Hello you"
        assert len(logprobs.tokens) == reply.usage.total_tokens == count + max_tokens
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1:count] == pytest.approx([w.logprob for w in wanted])
        for n in range(1, count):
            assert text.startswith(logprobs.tokens[n], logprobs.text_offset[n])
            assert logprobs.top_logprobs[n][logprobs.tokens[n]] == logprobs.token_logprobs[n]


def test_an_echoed_special_token_has_its_width(api):
    prompt = "<|start|>é<|end|>a"
    reply = api.completions.create(prompt=prompt, echo=True, logprobs=0, max_tokens=1, **ENDLESS)
    assert reply.choices[0].logprobs.text_offset == [0, 9, 9, 10, 17, 18]


def test_what_sentencepiece_adds_to_a_prompt_has_no_width():
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁bc": 1}))
    made.decoder = tokenizers.decoders.Metaspace()
    made.add_special_tokens(["<s>"])
    tokenizer = Tokenizer(TokenizerFiles(made.to_str(), {}, None))
    assert text_offsets("a bc a", [2, 0, 1, 0], tokenizer) == [0, 0, 1, 4]
    assert text_offsets("<s>a bc", [2, 2, 0, 1], tokenizer) == [0, 0, 3, 4]


def test_a_special_token_can_be_a_stop_string(api):
    request = {"prompt": "Hi", "temperature": 100, "n": 4, "seed": 1, "max_tokens": 200}
    endless = api.completions.create(logprobs=0, **request, **ENDLESS).choices
    stopped = api.completions.create(logprobs=0, stop="<|start|>", **request, **ENDLESS).choices
    assert any("<|start|>" in choice.logprobs.tokens for choice in endless)
    for whole, cut in zip(endless, stopped, strict=True):
        if "<|start|>" in (tokens := whole.logprobs.tokens):
            assert cut.logprobs.tokens == tokens[: tokens.index("<|start|>") + 1]
            assert cut.finish_reason == "stop"
            assert whole.text.startswith(cut.text)


def test_the_ends_of_top_p_and_min_p(api, client):
    def text(**extra):
        request = {"model": "llama", "prompt": "Hello", "extra_body": extra}
        return api.completions.create(**request, **SAMPLED).choices[0].text

    greedy = client.generate("Hello", max_tokens=24).text
    assert text(top_p=0) == text(min_p=1) == greedy != text(min_p=0) == text()


@pytest.mark.parametrize(
    ("prompt", "max_tokens"), [("a" * 600, 1), ("a" * 9000, 1), ("a", 600)], ids=range(3)
)
def test_what_overflows_the_context_has_the_code_that_clients_trim_on(api, prompt, max_tokens):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.completions.create(model="llama", prompt=prompt, max_tokens=max_tokens)
    assert refusal.value.code == "context_length_exceeded"


def test_a_model_answers_to_its_source(api, tiny_llama):
    assert api.models.retrieve(str(tiny_llama)).id == "llama"
    assert api.completions.create(model=str(tiny_llama), prompt="Hi").model == "llama"


def test_chat_streamed_and_whole(api, client):
    wanted = client.generate(CHAT, ignore_eos=True, **SAMPLED)
    request = {"messages": CHAT, "logprobs": True, "top_logprobs": 2, **SAMPLED, **ENDLESS}
    whole = api.chat.completions.create(**request).choices[0]
    assert (whole.message.role, whole.message.content) == ("assistant", wanted.text)
    assert [len(entry.top_logprobs) for entry in whole.logprobs.content] == [2] * 24

    options = {"continuous_usage_stats": True}
    chunks = list(api.chat.completions.create(stream=True, stream_options=options, **request))
    choices = [chunk.choices[0] for chunk in chunks]
    assert (chunks[0].object, choices[0].delta.role) == ("chat.completion.chunk", "assistant")
    assert "".join(choice.delta.content for choice in choices) == wanted.text
    assert [entry for c in choices for entry in c.logprobs.content] == whole.logprobs.content
    assert (choices[-1].finish_reason, chunks[-1].usage.completion_tokens) == ("length", 24)


def test_the_sampling_fields_of_vllm_and_the_cached_tokens(api, client):
    def ask(bias, **extra):
        request = {"model": "llama", "messages": CHAT, "max_tokens": 3, "temperature": 0}
        reply = api.chat.completions.create(**request, logit_bias=bias, extra_body=extra)
        typed = client.generate(CHAT, max_tokens=3, logit_bias=bias, **extra)
        assert typed.text == reply.choices[0].message.content
        assert typed.usage.generated_tokens == reply.usage.completion_tokens
        return typed.text, typed.usage.generated_tokens

    (a,), start, end = client.tokenize("a").tokens, 256, 257
    assert ask({a: 100}) == ("aaa", 3)
    assert ask({a: 50, end: 100}) == ("", 1)
    assert ask({a: 50, end: 100}, min_tokens=2) == ("aa", 3)
    assert ask({a: 100}, stop_token_ids=[a]) == ("", 1)
    assert ask({a: 100}, stop="aa", include_stop_str_in_output=True) == ("aa", 2)
    assert ask({start: 100}) == ("", 3)
    assert ask({start: 100}, skip_special_tokens=False) == ("<|start|>" * 3, 3)
    usage = api.chat.completions.create(model="llama", messages=CHAT, max_tokens=1).usage
    assert 0 < usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


def test_tokenize_and_detokenize(server, client):
    def post(path, **body):
        return json.loads(http(f"{server.http_url}/{path}", body)[1])

    long = post("tokenize", prompt="é" * 600, return_token_strs=True)
    assert (long["count"], long["max_model_len"], long["token_strs"][:2]) == (1200, 512, ["Ã", "©"])
    assert post("detokenize", tokens=long["tokens"]) == {"prompt": "é" * 600}

    begun = [*CHAT, {"role": "assistant", "content": "Well "}]
    for messages, options, ending in [
        (CHAT, {}, "Hello<|end|>\n<|start|>assistant\n"),
        (CHAT, {"add_generation_prompt": False}, "Hello<|end|>\n"),
        (begun, {"continue_final_message": True}, "<|start|>assistant\nWell "),
    ]:
        tokens = post("tokenize", messages=messages, **options)["tokens"]
        assert list(client.tokenize(messages, **options).tokens) == tokens
        assert client.detokenize(tokens).text.endswith(ending)
        reply = post("v1/chat/completions", messages=messages, max_tokens=1, **options)
        assert reply["usage"]["prompt_tokens"] == len(tokens)
    assert "outside 0 to 257" in post("detokenize", tokens=[258])["error"]["message"]
    assert post("tokenize", prompt="a", messages=CHAT)["error"]["param"] == "prompt"


def test_what_real_clients_send_is_accepted(api, client):
    earlier = api.chat.completions.create(messages=CHAT, **SAMPLED, **ENDLESS).choices[0].message
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    reply = api.chat.completions.create(
        messages=[
            {"role": "developer", "content": "Be brief"},
            earlier.model_dump(),
            {"role": "user", "content": parts},
        ],
        max_completion_tokens=5,
        temperature=0,
        stop=None,
        tools=[],
        logit_bias={},
        response_format={"type": "text"},
        user="someone",
        extra_headers={"X-Request-Id": "mine"},
        **ENDLESS,
    )
    plain = [("system", "Be brief"), ("assistant", earlier.content), ("user", "One\nTwo")]
    messages = [{"role": role, "content": content} for role, content in plain]
    wanted = client.generate(messages, max_tokens=5, ignore_eos=True)
    assert (reply.id, reply.choices[0].message.content) == ("chatcmpl-mine", wanted.text)
    assert reply.usage.prompt_tokens == wanted.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"logit_bias": {"258": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"tools": [TOOL]}, "tool_choice"),
        ({"tools": [TOOL, TOOL], "tool_choice": "none"}, "tools"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type"),
        ({"tools": [{"function": TEXT_TOOL}], "tool_choice": "required"}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": [], "function": 1}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"messages": [{"role": "tool"}]}, "messages.0"),
        ({"typical_p": 0.1}, "typical_p"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 10**9}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages.0.content"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, extra, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.chat.completions.create(model="llama", messages=CHAT, stream=stream, extra_body=extra)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", b"{", 400, "not JSON"),
        ("completions", [], 400, "JSON object"),
        ("completions", {}, 400, "prompt: is required"),
        ("completions", {"prompt": []}, 400, "prompt: is empty"),
        ("completions", {"prompt": [-1]}, 400, "token id -1"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("completions", {"prompt": "a", "best_of": 2}, 400, "best_of"),
        ("completions", {"prompt": "a", "model": "vit"}, 400, "vision model"),
        ("completions", {"prompt": "a", "model": "gpt-4"}, 404, "llama"),
        ("completions", None, 405, "GET"),
        ("moderations", {}, 404, "/v1/moderations"),
        ("chat", {}, 404, "GET /v1/models/{name}, POST /v1/completions, POST /v1/chat/completions"),
    ],
)
def test_errors_have_openais_shape(server, path, body, status, message):
    got, reply = http(f"{server.http_url}/v1/{path}", body)
    error = json.loads(reply)["error"]
    assert (got, set(error)) == (status, {"message", "type", "param", "code"})
    assert message in error["message"]
