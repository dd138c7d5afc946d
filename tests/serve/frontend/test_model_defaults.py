"""What a model's own files say about its answers: sampling defaults, and class scores."""

import json
import shutil

import numpy as np
import pytest
import yaml

from serve.client import Client
from serve.tasks.classify import class_scores
from tests import tiny
from tests.serve.frontend.helpers import CHAT, TIMEOUT, http, picture
from tests.servers import start_server

DEFAULTS = {"temperature": 3.0, "top_k": 9, "top_p": 0.9, "min_p": 0.7, "repetition_penalty": 1.4}


@pytest.fixture(scope="module")
def configured(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("configured")
    for name, config in [
        ("tuned", DEFAULTS | {"do_sample": True, "max_new_tokens": 20}),
        ("beams", {"num_beams": 4}),
    ]:
        shutil.copytree(tiny_llama, folder / name)
        (folder / name / "generation_config.json").write_text(json.dumps(config))
    tiny.vision(folder / "tags", problem_type="multi_label_classification")
    models = {name: {"source": str(folder / name)} for name in ("tuned", "beams", "tags")}
    models["plain"] = models["tuned"] | {"generation_config": False}
    config = {"backend": "native", "warm": "none", "on_unwarmed": "eager", "models": models}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with (
        start_server("--config", folder / "config.yaml") as server,
        Client(server.address, timeout=TIMEOUT) as client,
    ):
        yield server, client


def post(server, path="completions", **body):
    status, reply = http(f"{server.http_url}/v1/{path}", body | {"seed": 1, "ignore_eos": True})
    return status, json.loads(reply)


def test_http_takes_the_models_defaults_where_a_request_is_silent(configured):
    server, client = configured

    def over_http(model="tuned", **given):
        return post(server, model=model, prompt="Hi", **given)[1]["choices"][0]["text"]

    def over_grpc(**given):
        return client.generate("Hi", model="tuned", seed=1, ignore_eos=True, **given).text

    assert over_http() == over_http(top_k=None) == over_grpc(max_tokens=20, **DEFAULTS)
    given = {"min_p": 0, "top_k": 0, "max_tokens": 9}
    assert over_http(**given) == over_grpc(**DEFAULTS | given)
    assert over_http("plain") == over_grpc(max_tokens=16, temperature=1)
    assert over_grpc(max_tokens=20) == over_http("plain", max_tokens=20, temperature=0)


def test_a_default_length_ends_with_the_context(configured):
    def length(path, **body):
        return post(configured[0], path, model="tuned", **body)[1]["usage"]["completion_tokens"]

    assert length("chat/completions", messages=CHAT) == 20
    assert length("chat/completions", messages=CHAT, max_completion_tokens=30) == 30
    assert length("completions", prompt=[5] * 509) == 3


def test_defaults_that_cannot_be_followed_are_refused_by_name_over_http(configured):
    server, client = configured
    status, reply = post(server, model="beams", prompt="Hi")
    assert status == 400
    assert "num_beams=4" in reply["error"]["message"]
    assert "--no-generation-config" in reply["error"]["message"]
    assert client.generate("Hi", model="beams", max_tokens=1).tokens


def test_a_source_that_two_models_share_names_neither(configured):
    server, client = configured
    source = next(model.source for model in client.status().models if model.name == "tuned")
    assert post(server, model=source, prompt="Hi")[0] == 404


def test_independent_labels_get_a_sigmoid(configured):
    for each in configured[1].classify(picture(), top_k=10).results[0].predictions:
        assert each.probability == pytest.approx(1 / (1 + np.exp(-each.logit)), rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_extreme_logits_have_scores():
    logits = np.float32([-1000, 0, 1000])
    assert class_scores(logits, "sigmoid").tolist() == [0, 0.5, 1]
    assert class_scores(logits, "softmax").tolist() == [0, 0, 1]
    assert class_scores(logits, "none").tolist() == [-1000, 0, 1000]
