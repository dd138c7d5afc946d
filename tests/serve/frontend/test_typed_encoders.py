"""Encoders and pictures in chat, over warmserve.v1. HTTP's answers are held to transformers'."""

import asyncio

import grpc
import numpy as np
import pytest

from serve.client import AsyncClient
from serve.errors import InvalidArgument
from serve.stubs import warmserve_pb2 as pb
from serve.stubs.warmserve_pb2_grpc import InferenceStub
from tests.serve.frontend.helpers import TIMEOUT, data_url, picture, post

TEXTS = ["the cat sat on a mat", "a dog", "is this a photo of the cat?"]
LONG = "the cat " * 100 + "dog"
SHORT = {"model": "smolvlm", "max_tokens": 4, "logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def stub(stack):
    with grpc.insecure_channel(stack.address) as channel:
        yield InferenceStub(channel)


def vectors(reply):
    return np.array([each.values for each in reply.embeddings], np.float32)


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dimensions": 1},
        {"dimensions": 33},  # Its length takes a second byte on the wire.
        {"prompt_name": "query"},
        {"truncate_prompt_tokens": 5},
        {"truncation_direction": "left"},
    ],
)
def test_embeddings_are_those_of_http(stack, stack_client, options):
    texts = [*TEXTS, LONG]
    reply = stack_client.embed(texts=texts, model="embedder", **options)
    _, wanted = post(stack, "/v1/embeddings", {"model": "embedder", "input": texts, **options})
    expected = np.array([each["embedding"] for each in wanted["data"]], np.float32)
    np.testing.assert_array_equal(vectors(reply), expected)
    assert reply.usage.prompt_tokens == wanted["usage"]["prompt_tokens"] > 0
    assert reply.info.model == "embedder"


def test_token_ids_stand_for_their_text(stack_client):
    ids = list(stack_client.tokenize(TEXTS[0], model="embedder").tokens)
    assert TEXTS[0] in stack_client.detokenize(ids, model="embedder").text
    (wanted,) = stack_client.embed(texts=TEXTS[0], model="embedder").embeddings
    for texts in ids, [ids], np.array([ids]):
        assert stack_client.embed(texts=texts, model="embedder").embeddings == [wanted]


def test_pictures_come_before_texts(stack_client, stub):
    both = stack_client.embed([picture(0), picture(1)], texts=TEXTS, model="clip").embeddings
    assert both[:2] == stack_client.embed([picture(0), picture(1)], model="clip").embeddings
    assert both[2:] == stack_client.embed(texts=TEXTS, model="clip").embeddings
    inputs = [{"text": TEXTS[0]}, {"image_url": data_url(picture(1))}]
    reply = stub.Embed(pb.EmbedRequest(model="clip", inputs=inputs), timeout=TIMEOUT)
    assert reply.embeddings == [both[2], both[1]]


def test_a_string_among_images_is_still_a_path(stack_client):
    with pytest.raises(FileNotFoundError, match="Texts go in `texts=`"):
        stack_client.embed("the cat", model="embedder")


@pytest.mark.parametrize(
    ("model", "given", "options"),
    [
        ("classifier", {"texts": [TEXTS[0], (TEXTS[1], TEXTS[2])]}, {}),
        ("clip", {"images": [picture()]}, {"labels": ["cat", "dog", "mat"]}),
        ("clip", {"images": [picture()]}, {"labels": ["a", "b"], "hypothesis_template": "{}"}),
    ],
)
def test_classes_are_those_of_http(stack, stack_client, model, given, options):
    reply = stack_client.classify(**given, model=model, top_k=2, **options)
    input = given.get("texts") or [{"image": data_url(each)} for each in given["images"]]
    _, wanted = post(stack, "/v1/classify", {"model": model, "input": input, "top_k": 2, **options})
    assert [[(p.label, p.probability) for p in each.predictions] for each in reply.results] == [
        [(p["label"], pytest.approx(p["score"])) for p in each["predictions"]]
        for each in wanted["data"]
    ]
    assert reply.usage.prompt_tokens == wanted["usage"]["prompt_tokens"]


@pytest.mark.parametrize("options", [{}, {"top_n": 2}, {"max_tokens_per_doc": 1}])
def test_a_ranking_is_that_of_http(stack, stack_client, options):
    reply = stack_client.rerank("the cat", TEXTS, return_documents=True, **options)
    _, wanted = post(stack, "/v1/rerank", {"query": "the cat", "documents": TEXTS, **options})
    assert [(each.index, each.relevance_score, each.document) for each in reply.results] == [
        (each["index"], pytest.approx(each["relevance_score"]), TEXTS[each["index"]])
        for each in wanted["results"]
    ]
    assert reply.usage.prompt_tokens == wanted["usage"]["total_tokens"]
    assert not stack_client.rerank("the cat", TEXTS, **options).results[0].document


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "texts: has 0 items"),
        ({"texts": ["a"] * 2049}, "texts: has 2049 items"),
        ({"texts": [[5]] * 2049}, "inputs: has 2049 items"),
        ({"texts": ["a", LONG], "truncate": False}, r"texts\[1\]: has more than 128 tokens"),
        ({"texts": ["a", [10**6]]}, r"inputs\[1\]: has the token id 1000000"),
        ({"texts": "a", "dimensions": 0}, "dimensions: is 0"),
        ({"texts": "a", "truncation_direction": "up"}, "must be one of left, right"),
        ({"texts": "a", "prompt_name": "other"}, "prompts are: 'query'"),
        ({"texts": "a", "dimension": 3}, "cannot be built.*dimension"),
        ({"texts": [b"a"]}, "a string, a pair or token ids"),
        ({"images": picture()}, r"images\[0\]: is a picture"),
    ],
)
def test_bad_embed_requests(stack_client, options, message):
    with pytest.raises(InvalidArgument, match=message):
        stack_client.embed(model="embedder", **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"texts": ["a"], "images": [b"x"]}, "only one of images and texts"),
        ({"inputs": [{"text": "a"}, {}]}, "inputs[1]: needs one of text, pair"),
        ({"inputs": [{"image_url": "cat.png"}]}, "inputs[0]: is 'cat.png', and must be"),
        ({"inputs": [{"image_url": "data:,"}] * 1025}, "1025 pictures"),
    ],
)
def test_bad_inputs(stub, fields, message):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Embed(pb.EmbedRequest(model="clip", **fields), timeout=TIMEOUT)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()


def test_each_form_of_a_part_gives_the_same_answer(stack_client, tmp_path):
    (file := tmp_path / "a.png").write_bytes(picture())
    wanted = stack_client.generate(chat(picture(), "What?"), **SHORT)
    for part in (
        file,
        {"type": "image", "image": str(file)},
        {"type": "image_url", "image_url": {"url": data_url(picture())}},
    ):
        reply = stack_client.generate(chat(part, {"type": "text", "text": "What?"}), **SHORT)
        assert reply.logprobs == wanted.logprobs
    assert stack_client.generate(chat(picture(1), "What?"), **SHORT).logprobs != wanted.logprobs
    before, after = (
        stack_client.tokenize(chat(*parts), model="smolvlm").tokens
        for parts in [(picture(), "What?"), ("What?", picture())]
    )
    assert len(before) == wanted.usage.prompt_tokens
    assert before != after


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"content": [3]}, "must be a text or a picture, not 3"),
        ({"content": [b"no picture"]}, r"pictures\[0\]"),
        ({"content": [picture()] * 65}, "65 pictures"),
        ({"content": "a", "parts": [{"text": "b"}]}, "both content and parts"),
        ({"parts": [{"text": "b"}, {}]}, r"messages\[0\].parts\[1\]: needs one of"),
    ],
)
def test_bad_parts(stack_client, message, error):
    with pytest.raises(InvalidArgument, match=error):
        stack_client.generate([{"role": "user", **message}], **SHORT)


def test_the_async_client_agrees(stack, stack_client, tmp_path):
    (file := tmp_path / "a.png").write_bytes(picture())
    calls = {
        "embeddings": lambda c: c.embed(file, texts=TEXTS, model="clip", dimensions=8),
        "results": lambda c: c.classify(file, labels=["cat", "dog"], model="clip"),
        "usage": lambda c: c.rerank("cat", TEXTS),
        "logprobs": lambda c: c.generate(chat(file, "What?"), **SHORT),
    }

    async def ask():
        async with AsyncClient(stack.address, timeout=TIMEOUT) as client:
            return [getattr(await call(client), field) for field, call in calls.items()]

    assert asyncio.run(ask()) == [getattr(call(stack_client), f) for f, call in calls.items()]


def test_status_tells_what_a_model_takes(stack_client):
    told = {
        m.name: (m.kind, sorted(m.inputs), m.dimensions, m.zero_shot, m.prompt_names)
        for m in stack_client.status().models
    }
    assert told["embedder"] == ("encoder", ["text"], 48, False, ["query"])
    assert told["reranker"] == ("encoder", ["text"], 0, False, [])
    assert told["clip"][1:] == (["image", "text"], 48, True, [])
    assert told["smolvlm"] == ("text", ["image", "text"], 0, False, [])
