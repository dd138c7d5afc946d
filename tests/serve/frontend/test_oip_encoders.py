"""Encoders over both forms of the Open Inference Protocol. The HTTP routes are the oracle."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.serve.frontend.helpers import TIMEOUT, data_url, picture, post, rest_tensor, tensor

TEXTS = ["the cat sat on a mat", "a dög", "this is a photo"]


@pytest.fixture(params=["grpc", "rest"])
def infer(request, stack):
    """infer(model, {input: values}, {output: classes}, **parameters)"""
    if request.param == "grpc":
        module, make = tritonclient.grpc, tensor
        client = module.InferenceServerClient(stack.address)
    else:
        module, make = tritonclient.http, rest_tensor
        client = module.InferenceServerClient(stack.http_url[7:], network_timeout=TIMEOUT)

    def infer(model, inputs, outputs=None, **parameters):
        wanted = [module.InferRequestedOutput(o, class_count=n) for o, n in (outputs or {}).items()]
        tensors = [make(*each) for each in inputs.items()]
        return client.infer(model, tensors, outputs=wanted or None, parameters=parameters).as_numpy

    with client:
        yield infer


def embeddings(stack, **body):
    return np.float32([e["embedding"] for e in post(stack, "/v1/embeddings", body)[1]["data"]])


def test_metadata_states_what_each_model_takes(stack):
    def ports(model):
        metadata = client.get_model_metadata(model)
        return [" ".join(port["name"] for port in metadata[side]) for side in ("inputs", "outputs")]

    with tritonclient.http.InferenceServerClient(stack.http_url[7:]) as client:
        assert ports("embedder") == ["text text_pair", "embedding"]
        assert ports("classifier") == ["text text_pair", "logits"]
        assert "score" in ports("reranker")[1]
        assert ports("clip") == ["image pixel_values text labels", "embedding logits"]
        assert ports("smolvlm")[0].endswith(" image")
        assert client.get_model_config("embedder")["max_batch_size"] == 2048


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dimensions": 8, "prompt_name": "query"},
        {"truncate_prompt_tokens": 4, "truncation_direction": "left"},
    ],
)
def test_embeddings(stack, infer, options):
    wanted = embeddings(stack, model="embedder", input=TEXTS, **options)
    np.testing.assert_array_equal(
        infer("embedder", {"text": TEXTS}, **options)("embedding"), wanted
    )


def test_one_query_is_scored_against_each_document(stack, infer):
    results = post(stack, "/v1/rerank", {"query": "a cat", "documents": TEXTS})[1]["results"]
    wanted = [[each["relevance_score"]] for each in sorted(results, key=lambda r: r["index"])]
    for query in ["a cat"], ["a cat"] * 3:
        assert infer("reranker", {"text": query, "text_pair": TEXTS})("score").tolist() == wanted


@pytest.mark.parametrize(
    ("model", "inputs", "body"),
    [
        ("classifier", {"text": TEXTS[:1], "text_pair": TEXTS[1:2]}, {"input": [TEXTS[:2]]}),
        (
            "clip",
            {"image": [picture()], "labels": TEXTS},
            {"input": [{"image": data_url(picture())}], "labels": TEXTS},
        ),
    ],
)
def test_classes(stack, infer, model, inputs, body):
    best = post(stack, "/v1/classify", {"model": model, **body})[1]["data"][0]["predictions"]
    (classes,) = infer(model, inputs, {"logits": 2})("logits")
    assert [each.decode().split(":")[2] for each in classes] == [e["label"] for e in best[:2]]
    (weights,) = np.exp(infer(model, inputs)("logits"))
    scores = sorted(weights / weights.sum(), reverse=True)
    assert scores == pytest.approx([each["score"] for each in best], rel=1e-4)


def test_clip_without_labels_only_embeds(stack, infer):
    wanted = embeddings(stack, model="clip", input=["a cat", {"image": data_url(picture())}])
    for inputs, vector in zip(({"text": ["a cat"]}, {"image": [picture()]}), wanted, strict=True):
        result = infer("clip", inputs)
        np.testing.assert_array_equal(result("embedding"), [vector])
        assert result("logits") is None


def test_bad_requests_are_refused_clearly(infer):
    for model, inputs, outputs, parameters, message in [
        ("embedder", {"text": ["a"] * 2049}, None, {}, "text: has 2049 items"),
        ("embedder", {"text": [b"a", b"\xff"]}, None, {}, r"text\[1\]: is not UTF-8"),
        ("embedder", {"text": ["a " * 200]}, None, {"truncate": False}, "more than 128 tokens"),
        ("embedder", {"text": ["a"]}, None, {"dimensions": 0}, "dimensions: is 0"),
        ("embedder", {"image": [picture()]}, None, {}, "The model has: text"),
        ("reranker", {"text": ["a"]}, {"score": 0}, {}, "text_pair: is required"),
        ("reranker", {"text": TEXTS[:2], "text_pair": TEXTS}, None, {}, "text: has 2 rows"),
        ("clip", {"text": ["a"], "image": [picture()]}, None, {}, "exactly one"),
        ("clip", {"labels": ["a"]}, None, {}, "exactly one"),
        ("clip", {"text": ["a"]}, {"logits": 0}, {}, "labels: is required"),
        ("clip", {"text": ["a"], "labels": ["a"] * 4097}, None, {}, "labels: has 4097 items"),
        ("clip", {"image": [b"a"] * 1025}, None, {}, "image: has 1025 items"),
        ("smolvlm", {"text_input": ["a"], "image": [b"a"] * 65}, None, {}, "from 1 to 64"),
    ]:
        with pytest.raises(InferenceServerException, match=f"(400|INVALID_ARGUMENT).*{message}"):
            infer(model, inputs, outputs, **parameters)
