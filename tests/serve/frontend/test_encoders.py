"""/v1/embeddings, /v1/rerank and /v1/classify, against the libraries that define their answers."""

import base64
import io

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.serve.frontend.helpers import CHAT, data_url, picture, post

TEXTS = ["the cat sat on a mat", "a dog", "this is a photo of the cat, is this a dog?"]
LONG = "the cat sat " * 30 + "on a mat " * 30
IMAGE = {"image": data_url(picture())}
CLOSE = {"atol": 1e-4}


@pytest.fixture(scope="module")
def embedder(stack):
    return SentenceTransformer(str(stack.folder / "embedder"), device="cpu")


def embed(api, input, model="embedder", **fields):
    reply = api.embeddings.create(model=model, input=input, extra_body=fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.float32([each.embedding for each in reply.data])


def ask(stack, path, **body):
    status, reply = post(stack, path, body)
    assert status == 200, reply
    return reply


def test_every_model_is_listed_and_counts_tokens(stack, stack_api, embedder):
    listed = {model.id: model for model in stack_api.models.list()}
    assert next(iter(listed)) == "smolvlm"
    assert (listed["embedder"].tasks, listed["embedder"].max_model_len) == (["embed"], 128)
    reply = ask(stack, "/tokenize", model="embedder", prompt=LONG)
    assert reply["tokens"] == embedder.tokenizer(LONG).input_ids
    text = ask(stack, "/detokenize", model="embedder", tokens=reply["tokens"][1:4])["prompt"]
    assert text == "the cat sat"
    status, reply = post(stack, "/tokenize", {"model": "embedder", "messages": CHAT})
    assert (status, reply["error"]["param"]) == (400, "messages")


def test_embeddings_are_sentence_transformers_in_either_encoding(stack, stack_api, embedder):
    vectors = embed(stack_api, [*TEXTS, LONG])  # The client asks for base64.
    np.testing.assert_allclose(vectors, embedder.encode([*TEXTS, LONG]), **CLOSE)
    np.testing.assert_array_equal(embed(stack_api, TEXTS[1]), vectors[1:2])

    floats = stack_api.embeddings.create(model="embedder", input=TEXTS, encoding_format="float")
    np.testing.assert_array_equal(np.float32([e.embedding for e in floats.data]), vectors[:3])
    tokens = sum(map(len, embedder.tokenizer(TEXTS).input_ids))
    assert (floats.usage.prompt_tokens, floats.usage.total_tokens) == (tokens, tokens)

    reply = ask(stack, "/v1/embeddings", model="embedder", input=TEXTS, encoding_format="base64")
    assert base64.b64decode(reply["data"][2]["embedding"]) == vectors[2].tobytes()


def test_token_ids_stand_for_their_text(stack_api, embedder):
    ids, wanted = embedder.tokenizer(TEXTS).input_ids, embed(stack_api, TEXTS)
    np.testing.assert_array_equal(embed(stack_api, ids), wanted)
    np.testing.assert_array_equal(embed(stack_api, ids[0][1:-1]), wanted[:1])
    np.testing.assert_array_equal(embed(stack_api, [{"text": TEXTS[0]}, ids[1]]), wanted[:2])


def test_each_option_is_honoured(stack_api, embedder):
    short = embedder.encode(TEXTS)[:, :8]
    short /= np.linalg.norm(short, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(stack_api, TEXTS, dimensions=8), short, **CLOSE)
    for options, same in [
        ({"prompt_name": "query", "truncate_prompt_tokens": 6}, "query: the cat"),
        ({"truncate_prompt_tokens": 5}, "the cat sat"),
        ({"truncate_prompt_tokens": 5, "truncation_direction": "Left"}, "on a mat"),
    ]:
        np.testing.assert_array_equal(embed(stack_api, LONG, **options), embed(stack_api, same))
    with pytest.raises(openai.BadRequestError) as refusal:
        embed(stack_api, ["a cat", LONG], truncate=False)
    assert (refusal.value.param, refusal.value.code) == ("input[1]", "context_length_exceeded")


def test_a_vision_model_normalizes_if_asked(api):
    (plain,) = embed(api, [IMAGE], "vit")
    (unit,) = embed(api, IMAGE, "vit", normalize=True)
    assert np.linalg.norm(plain) > 2
    np.testing.assert_allclose(unit, plain / np.linalg.norm(plain), rtol=1e-6)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_is_the_cross_encoders(stack, path):
    model = CrossEncoder(str(stack.folder / "reranker"), device="cpu")
    wanted = model.rank("a cat", [*TEXTS, LONG], top_k=3)
    documents = [*TEXTS, {"text": LONG, "id": 7}]
    # What Cohere's clients add.
    cohere = {"max_tokens_per_doc": 4000, "max_chunks_per_doc": None, "rank_fields": None}
    assert ask(stack, path, query="a cat", documents=documents, top_n=3, **cohere)["results"] == [
        {"index": each["corpus_id"], "relevance_score": pytest.approx(each["score"], abs=1e-4)}
        for each in wanted
    ]


def test_documents_are_cut_and_returned_if_asked(stack):
    fields = {"query": "a cat on a mat", "return_documents": True}
    cut = ask(stack, "/v1/rerank", documents=[LONG], max_tokens_per_doc=3, **fields)
    same = ask(stack, "/v1/rerank", documents=["the cat sat"], **fields)
    assert cut["results"] == [same["results"][0] | {"document": {"text": LONG}}]
    assert cut["usage"]["total_tokens"] == 11


def test_texts_and_pairs_are_classified_as_by_the_pipeline(stack):
    pair = {"text": TEXTS[0], "text_pair": TEXTS[1]}
    pipeline = transformers.pipeline("text-classification", str(stack.folder / "classifier"))
    wanted = [pipeline([each], top_k=2)[0] for each in (TEXTS[2], pair, pair)]
    reply = ask(
        stack, "/v1/classify", model="classifier", input=[TEXTS[2], pair, TEXTS[:2]], top_k=2
    )
    assert reply["data"] == [
        {"index": n, "predictions": [pytest.approx(each, abs=1e-4) for each in predictions]}
        for n, predictions in enumerate(wanted)
    ]


def test_a_picture_is_classified_as_over_grpc(server, client):
    best = client.classify(picture()).results[0].predictions
    assert ask(server, "/v1/classify", input=[IMAGE])["data"][0]["predictions"] == [
        {"label": each.label, "score": each.probability} for each in best
    ]


def test_clip_embeds_both_and_classifies_by_labels(stack, stack_api):
    folder, labels = stack.folder / "clip", ["cat", "dog", "mat"]
    inputs = transformers.AutoProcessor.from_pretrained(folder, backend="pil")(
        text=[f"a {label}" for label in labels],
        images=Image.open(io.BytesIO(picture())),
        return_tensors="pt",
        padding=True,
    )
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(folder)(**inputs)
    wanted = torch.cat([theirs.text_embeds[:1], theirs.image_embeds, theirs.text_embeds[1:2]])
    np.testing.assert_allclose(embed(stack_api, ["a cat", IMAGE, "a dog"], "clip"), wanted, **CLOSE)

    fields = {"labels": labels, "hypothesis_template": "a {}"}
    (result,) = ask(stack, "/v1/classify", model="clip", input=[IMAGE], **fields)["data"]
    scores = dict(zip(labels, theirs.logits_per_image[0].softmax(0).tolist(), strict=True))
    assert result["predictions"] == [
        {"label": label, "score": pytest.approx(scores[label], abs=1e-3)}
        for label in sorted(labels, key=scores.get, reverse=True)
    ]


def test_a_request_at_the_limits_is_served(stack, stack_api):
    assert embed(stack_api, ["a"] * 1024 + [IMAGE] * 1024, "clip").shape == (2048, 48)
    labels = [str(n) for n in range(4096)]
    reply = ask(stack, "/v1/classify", model="clip", input="a", labels=labels, top_k=5000)
    assert len(reply["data"][0]["predictions"]) == 4096


GOOD = {
    "embeddings": {"model": "embedder", "input": "a"},
    "rerank": {"query": "a", "documents": ["b"]},
    "classify": {"model": "clip", "input": [IMAGE], "labels": ["a"]},
}


@pytest.mark.parametrize(
    ("route", "changes", "message"),
    [
        ("embeddings", {"input": None}, "input: is required"),
        ("embeddings", {"input": []}, "input: has 0 items"),
        ("embeddings", {"input": ["a"] * 2049}, "has 2049 items, and needs from 1 to 2048"),
        ("embeddings", {"input": ["a", "a" * 2_000_001]}, "input[1]: has 2000001 characters"),
        ("embeddings", {"input": [[1], []]}, "input[1]: is empty"),
        ("embeddings", {"input": [[57668]]}, "check_embedding_ctx_length"),
        ("embeddings", {"input": ["a", 1]}, "input[1]: must be a text, token ids or"),
        ("embeddings", {"input": [True]}, "input[0]: must be"),
        ("embeddings", {"input": [["a", "b"]]}, "input[0]: must be"),
        ("embeddings", {"input": [IMAGE | {"text": "a"}]}, "input[0]: must be"),
        ("embeddings", {"input": ["a", IMAGE]}, "input[1]: is a picture, and model 'embedder'"),
        ("embeddings", {"dimensions": 49}, "dimensions: is 49, and must be from 1 to 48"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format: should be 'float' or"),
        ("embeddings", {"prompt_name": "passage"}, "the model's prompts are: 'query'"),
        ("embeddings", {"add_special_tokens": False}, "add_special_tokens: is not supported"),
        ("embeddings", {"input_type": "query"}, "input_type: is not supported"),
        ("embeddings", {"model": "reranker"}, "cannot embed"),
        ("embeddings", {"model": None}, "several fit"),
        ("rerank", {"documents": []}, "documents: has 0 items"),
        ("rerank", {"documents": ["a"] * 2049}, "has 2049 items, and needs from 1 to 2048"),
        ("rerank", {"documents": ["a", IMAGE]}, "documents.1: must be a text"),
        (
            "rerank",
            {"documents": ["a", LONG], "truncate": False},
            "documents[1]: has more than 128",
        ),
        ("rerank", {"query": "a" * 2_000_001}, "query: has 2000001 characters"),
        ("rerank", {"top_n": -1}, "top_n: is -1"),
        ("rerank", {"rank_fields": ["title"]}, "rank_fields: is not supported"),
        ("classify", {"input": [IMAGE] * 1025}, "has 1025 pictures, and the limit is 1024"),
        ("classify", {"labels": None}, "labels: is required"),
        ("classify", {"labels": ["a"] * 4097}, "labels: has 4097 items, and the limit is 4096"),
        ("classify", {"labels": ["a", "a" * 1025]}, "labels[1]: has 1025 characters"),
        ("classify", {"hypothesis_template": "a"}, "hypothesis_template: needs one {}"),
        ("classify", {"top_k": 0}, "top_k: should be greater"),
        ("classify", {"model": "classifier", "input": "a"}, "labels: is for zero-shot models"),
        ("classify", {"input": [["a", "b", "c"]]}, "input[0]: must be a text, a pair of texts"),
    ],
    ids=range(33),
)
def test_bad_requests_are_refused_clearly(stack, route, changes, message):
    status, reply = post(stack, f"/v1/{route}", GOOD[route] | changes)
    assert status == 400
    assert message in reply["error"]["message"]


def test_what_would_be_read_only_in_part_is_refused(stack, embedder):
    zero_shot = {"model": "clip", "labels": ["cat", "dog"]}
    pair_ids = embedder.tokenizer("the cat", "a dog").input_ids
    for body, message in [
        (zero_shot | {"input": [["cat", "dog"]]}, "input[0]: is a pair"),
        (
            zero_shot | {"input": IMAGE, "hypothesis_template": "x " * 40 + "{}"},
            "labels[0]: has more",
        ),
        ({"model": "reranker", "input": [pair_ids]}, "input[0]: is the ids of a pair"),
    ]:
        status, reply = post(stack, "/v1/classify", body)
        assert (status, reply["error"]["message"][: len(message)]) == (400, message)


def test_texts_that_are_tokenized_in_turns_keep_their_order(stack, stack_api):
    padded = [text + " " * 200_000 for text in TEXTS]
    np.testing.assert_array_equal(embed(stack_api, padded), embed(stack_api, TEXTS))
