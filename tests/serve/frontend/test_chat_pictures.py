"""Pictures in a chat, over HTTP and the Open Inference Protocol."""

import base64

import openai
import pytest
import transformers
import tritonclient.grpc as triton

from tests.serve.frontend.helpers import data_url, post, tensor
from tests.tiny_vlm import picture, their_inputs

CAT, DOG = picture(0), picture(1, 30, 30)
TURNS = [("user", [CAT, "What?"]), ("assistant", ["A cat."]), ("user", ["And", DOG, "this?"])]
GREEDY = {"model": "smolvlm", "temperature": 0, "extra_body": {"ignore_eos": True}}


def messages(turns, responses=False):
    def part(each):
        if isinstance(each, str):
            return {"type": "input_text" if responses else "text", "text": each}
        if responses:
            return {"type": "input_image", "image_url": data_url(each), "detail": "auto"}
        return {"type": "image_url", "image_url": {"url": data_url(each), "detail": "high"}}

    return [{"role": role, "content": list(map(part, parts))} for role, parts in turns]


def chat(api, turns, **fields):
    return api.chat.completions.create(messages=messages(turns), max_tokens=8, **GREEDY, **fields)


def test_a_chat_has_transformers_tokens_and_sees_its_pictures(stack, stack_api):
    processor = transformers.AutoProcessor.from_pretrained(stack.folder / "smolvlm", backend="pil")
    wanted = their_inputs(processor, TURNS).input_ids[0].tolist()
    assert post(stack, "/tokenize", {"messages": messages(TURNS)})[1]["tokens"] == wanted

    reply = chat(stack_api, TURNS, logprobs=True)
    assert reply.usage.prompt_tokens == len(wanted)
    other = chat(stack_api, [("user", [picture(2), "What?"]), *TURNS[1:]], logprobs=True)
    assert other.usage.prompt_tokens == len(wanted)
    assert other.choices[0].logprobs != reply.choices[0].logprobs

    text = reply.choices[0].message.content
    chunks = chat(stack_api, TURNS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    input = messages(TURNS, responses=True)
    response = stack_api.responses.create(input=input, max_output_tokens=8, **GREEDY)
    assert (response.output_text, response.usage.input_tokens) == (text, len(wanted))


def test_the_open_inference_protocol_takes_pictures_with_a_question_or_a_prompt(stack, stack_api):
    reply = chat(stack_api, [("user", [CAT, DOG, "What?"])])
    wanted = reply.choices[0].message.content, reply.usage.prompt_tokens
    options = {"max_tokens": 8, "ignore_eos": True}
    inputs = {"text_input": ["What?"], "image": [CAT, DOG], "exclude_input_in_output": [True]}
    with triton.InferenceServerClient(stack.address) as oip:
        result = oip.infer("smolvlm", [tensor(*e) for e in inputs.items()], parameters=options)
    tokens = result.get_response().parameters["prompt_tokens"].int64_param
    assert (result.as_numpy("text_output")[0].decode(), tokens) == wanted

    body = inputs | options | {"image": [data_url(CAT), base64.b64encode(DOG).decode()]}
    for text in "What?", "user:<image><image>What?<|end|>assistant:":
        _, reply = post(stack, "/v2/models/smolvlm/generate", body | {"text_input": text})
        assert (reply["text_output"], reply["prompt_tokens"]) == wanted


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([DOG] * 65, "has 65 pictures, and the limit is 64"),
        ([CAT] * 64, "take 2560 tokens, and the context is 512"),
        (["a", DOG, b"Hello"], r"pictures\[1\]"),
    ],
    ids=range(3),
)
def test_bad_pictures_are_refused_clearly(stack_api, parts, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(stack_api, [("user", parts)])
    with pytest.raises(openai.BadRequestError, match=message):
        stack_api.responses.create(input=messages([("user", parts)], responses=True), **GREEDY)


def test_no_url_is_fetched_by_default(stack, stack_api):
    part = {"type": "input_image", "image_url": f"{stack.http_url}/health"}
    with pytest.raises(openai.BadRequestError, match="--image-hosts") as refusal:
        stack_api.responses.create(input=[{"role": "user", "content": [part]}], **GREEDY)
    assert refusal.value.param == "input[0].content[0]"
    assert stack.metrics().total("image_fetches_total", model="smolvlm", outcome="refused") == 1
