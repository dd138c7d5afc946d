"""warmserve.v1 through the Python clients, with health and reflection."""

import asyncio
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from quant.inputs.tokenizer import Tokenizer, TokenizerFiles
from serve.client import AsyncClient
from serve.errors import InvalidArgument, NotFound
from tests.serve.frontend.helpers import CHAT, TIMEOUT, http, picture
from tests.tiny import END_TOKEN

SAMPLED = {"temperature": 1.5, "seed": 7, "max_tokens": 48, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer(TokenizerFiles.read(tiny_llama))


def test_classify_ranks_labels_and_reports_how_it_ran(client):
    reply = client.classify([picture(0), picture(1)], top_k=10_000, request_id="mine")
    assert reply.results[0] != reply.results[1]
    for result in reply.results:
        probabilities = [prediction.probability for prediction in result.predictions]
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1)
        assert all(prediction.label for prediction in result.predictions)
    assert (reply.info.request_id, reply.info.model, reply.info.batch_size) == ("mine", "vit", 2)
    assert reply.info.compute_seconds > 0
    assert len(client.classify(picture(), top_k=2).results[0].predictions) == 2


def test_embeddings_can_be_normalized(client):
    plain = np.array(client.embed(picture()).embeddings[0].values)
    unit = client.embed(picture(), normalize=True).embeddings[0].values
    np.testing.assert_allclose(unit, plain / np.linalg.norm(plain), atol=1e-6)


def test_pictures_can_be_any_buffer(client):
    data = picture()
    (wanted,) = client.embed(data).embeddings
    assert client.embed(bytearray(data)).embeddings == [wanted]
    assert client.embed([memoryview(data)]).embeddings == [wanted]


def test_a_bad_picture_fails_alone_in_a_crowd(client):
    files = [picture(n) if n % 4 else picture(n)[:60] for n in range(24)]
    alone = {file: client.classify(file).results for file in files if len(file) > 60}
    with ThreadPoolExecutor(len(files)) as pool:
        for file, pending in [(file, pool.submit(client.classify, file)) for file in files]:
            if file in alone:
                assert pending.result().results == alone[file]
            else:
                assert "truncated" in str(pending.exception())


@pytest.mark.parametrize(
    ("images", "options", "error", "message"),
    [
        ([], {}, InvalidArgument, "images: has 0 items"),
        ([b"x"] * 1025, {}, InvalidArgument, "1025 items.* 1024"),
        ([picture(), b""], {}, InvalidArgument, r"images\[1\]: the file is empty"),
        (picture(), {"model": "llama"}, InvalidArgument, "cannot classify; its tasks: generate"),
        (picture(), {"model": "vot"}, NotFound, "vit"),
        (picture(), {"request_id": "a\nb"}, InvalidArgument, "request id"),
    ],
    ids=["none", "too many", "empty", "wrong task", "unknown", "id"],
)
def test_bad_image_requests(client, images, options, error, message):
    with pytest.raises(error, match=message):
        client.classify(images, **options)


def test_a_stream_is_the_decoded_tokens(client, tokenizer):
    *parts, last = replies = list(client.stream("Hello", request_id="mine", **SAMPLED))
    tokens = [token for reply in replies for token in reply.tokens]
    assert "".join(reply.text for reply in replies) == tokenizer.decode(tokens)
    assert not any(part.finish_reason for part in parts)
    assert (last.finish_reason, last.info.request_id) == ("length", "mine")
    assert last.usage.prompt_tokens == len(tokenizer.encode("Hello"))
    assert last.usage.generated_tokens == len(tokens) == 48


def test_prompts_messages_and_token_ids_agree(client, tokenizer):
    def tokens(prompt, **options):
        return client.generate(prompt, **SAMPLED, **options).tokens

    assert tokens("Hello") == tokens(tokenizer.encode("Hello"))
    assert tokens(CHAT) == tokens(
        tokenizer.encode(tokenizer.render_chat(CHAT), add_special_tokens=False)
    )
    arguments = {"add_generation_prompt": False}
    reply = client.generate(CHAT, template_arguments=arguments, max_tokens=1)
    assert reply.usage.prompt_tokens == len(
        tokenizer.encode(tokenizer.render_chat(CHAT, **arguments), add_special_tokens=False)
    )
    assert reply.usage.prompt_tokens < len(
        tokenizer.encode(tokenizer.render_chat(CHAT), add_special_tokens=False)
    )


def test_without_a_seed_texts_differ(client):
    unseeded = SAMPLED | {"seed": None}
    assert client.generate("Hi", **unseeded).tokens != client.generate("Hi", **unseeded).tokens


def test_an_end_token_is_counted_but_not_shown(client, tokenizer):
    replies = (client.generate("Hi", temperature=100, seed=seed) for seed in range(20))
    reply = next(reply for reply in replies if reply.finish_reason == "stop")
    assert reply.tokens[-1] == END_TOKEN
    assert reply.usage.generated_tokens == len(reply.tokens)
    assert reply.text == tokenizer.decode(reply.tokens[:-1])


def test_a_stop_string_cuts_text_and_tokens(client, tokenizer):
    text = client.generate("Hello", **SAMPLED).text
    stop = text[12:16]
    reply = client.generate("Hello", stop=["never there", stop], logprobs=0, **SAMPLED)
    assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")
    assert reply.usage.generated_tokens == len(reply.tokens) == len(reply.logprobs) < 48
    assert stop in tokenizer.decode(reply.tokens)
    # What only began a stop string is released at the end.
    assert client.generate("Hello", stop=text[-3:] + "more", **SAMPLED).text == text


def test_scoring_a_text_gives_the_log_probabilities_it_was_generated_with(client, tokenizer):
    prompt = tokenizer.encode("Hello")
    first = client.generate(prompt, max_tokens=6, logprobs=3, ignore_eos=True)
    for token, entry in zip(first.tokens, first.logprobs, strict=True):
        assert entry.token == entry.top[0].token == token
        assert entry.piece == tokenizer.token_bytes(token)
        assert len(entry.top) == 3
        assert 0 < sum(math.exp(other.logprob) for other in entry.top) <= 1
    scored = client.generate([*prompt, *first.tokens], max_tokens=1, prompt_logprobs=0)
    assert [entry.token for entry in scored.prompt_logprobs] == [*prompt[1:], *first.tokens]
    assert [entry.logprob for entry in scored.prompt_logprobs[-6:]] == pytest.approx(
        [entry.logprob for entry in first.logprobs], abs=1e-4
    )


def test_the_default_length_ends_with_the_context(client, llama):
    reply = client.generate([5] * (llama.max_context - 3), ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, r"max_tokens: .* 1 \(got 0\)"),
        ({"temperature": -1}, r"temperature: .* 0 \(got -1"),
        ({"temperature": math.nan}, "temperature: .*finite"),
        ({"top_p": 1.5}, r"top_p: .* 1 \(got 1.5\)"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logprobs": 21}, r"logprobs: .* 20 \(got 21\)"),
        ({"stop": ["a", ""]}, "stop.1"),
        ({"template_arguments": {"a": 1}}, "needs messages"),
        ({"temprature": 1}, "temprature"),
    ],
)
def test_a_bad_parameter_is_named_with_its_limit(client, options, message):
    with pytest.raises(InvalidArgument, match=message):
        client.generate("Hello", **options)


def test_a_bad_prompt_gets_the_real_numbers(client, llama):
    context, vocabulary = llama.max_context, llama.vocab_size
    for prompt, options, message in [
        ("", {}, "empty"),
        ([1, vocabulary], {}, f"id {vocabulary}, outside 0 to {vocabulary - 1}"),
        ([1] * context, {}, f"{context} tokens, and the context of {context}"),
        ([1] * 10, {"max_tokens": context}, f"at most {context - 10}"),
        ("long " * 1_000_000, {}, f"5000000 characters.* {context}"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            client.generate(prompt, **options)


def test_async_requests_with_one_id_do_not_collide(server, client, tmp_path):
    (file := tmp_path / "picture.png").write_bytes(picture())
    prompts = [f"Prompt {n}" for n in range(8)]

    async def ask():
        async with AsyncClient(server.address, timeout=TIMEOUT) as client:
            with pytest.raises(NotFound):
                await client.embed(picture(), model="absent")
            texts = (client.generate(prompt, request_id="same", **SAMPLED) for prompt in prompts)
            return await asyncio.gather(client.classify(file), *texts)

    classified, *texts = asyncio.run(ask())
    assert classified.results == client.classify(picture()).results
    assert [text.text for text in texts] == [client.generate(p, **SAMPLED).text for p in prompts]


def test_requests_and_tokens_are_counted(server, client):
    before = server.metrics()
    prompt_tokens = client.generate("Hello", **SAMPLED).usage.prompt_tokens
    with pytest.raises(NotFound):
        client.generate("Hello", model="made-up")
    after = server.metrics()

    def growth(name, model="llama", **labels):
        return after.total(name, model=model, **labels) - before.total(name, model=model, **labels)

    assert growth("requests_total", protocol="grpc", code="OK") == 1
    assert growth("requests_total", model="", code="NOT_FOUND") == 1
    assert growth("request_seconds_count") == growth("time_to_first_token_seconds_count") == 1
    assert growth("prompt_tokens_total") == prompt_tokens
    assert growth("generated_tokens_total") == growth("inter_token_seconds_count") + 1 == 48
    assert after.total("requests_total", model="vit", code="INTERNAL") == 0
    assert "made-up" not in after.text


def test_probes(server):
    assert http(f"{server.http_url}/healthz")[0] == http(f"{server.http_url}/readyz")[0] == 200
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        for name in "", "vit", "warmserve.v1.Inference":
            request = health_pb2.HealthCheckRequest(service=name)
            assert health.Check(request).status == health_pb2.HealthCheckResponse.SERVING
            assert next(health.Watch(request)).status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(health_pb2.HealthCheckRequest(service="absent"))


def test_reflection_describes_every_service(server):
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        methods = {
            f"{name}/{method.name}"
            for name in database.get_services()
            for method in pool.FindServiceByName(name).methods
        }
    assert methods >= {
        "warmserve.v1.Inference/Generate",
        "warmserve.v1.Admin/Load",
        "inference.GRPCInferenceService/ModelInfer",
        "grpc.health.v1.Health/Check",
    }


def test_clients_and_frontends_import_nothing_heavy():
    code = """
import sys
import serve.client
assert not {"torch", "ray", "numpy"} & set(sys.modules)
import serve.app
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
