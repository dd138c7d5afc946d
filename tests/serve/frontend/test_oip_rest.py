"""The Open Inference Protocol's REST form, through the stock tritonclient. gRPC is the oracle."""

import json

import numpy as np
import pytest
from tritonclient.http import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from tests.serve.frontend.helpers import ADMIN_KEY, KEY, http, picture, post, rest_tensor, tensor

SAMPLED = {"temperature": 1.5, "seed": 7, "max_tokens": 32, "ignore_eos": True}
PIXELS = np.random.default_rng(0).normal(size=(2, 3, 32, 32)).astype(np.float32)


def test_metadata(rest, oip, tiny_vit):
    assert rest.is_server_live()
    assert rest.is_server_ready()
    assert rest.is_model_ready("vit", "1")
    assert not rest.is_model_ready("absent")
    assert not rest.is_model_ready("vit", "2")
    assert "binary_tensor_data" in rest.get_server_metadata()["extensions"]
    index = {(model["name"], model["state"]) for model in rest.get_model_repository_index()}
    assert index >= {("vit", "READY"), ("llama", "READY")}

    for name in "vit", "llama":
        ours, theirs = rest.get_model_metadata(name, "1"), oip.get_model_metadata(name)
        assert type(theirs)(**ours) == theirs
        ours, theirs = rest.get_model_config(name), oip.get_model_config(name).config
        assert type(theirs)(**ours) == theirs
    # A source has slashes, as a hub id does.
    assert rest.get_model_config(str(tiny_vit), "1")["name"] == "vit"

    for call, message in [
        (lambda: rest.get_model_metadata("absent"), "no model 'absent'"),
        (lambda: rest.get_model_config("vit", "2"), "no version '2'"),
        (lambda: rest.get_inference_statistics("vit"), "/metrics"),
        (rest.get_system_shared_memory_status, "The routes are"),
    ]:
        with pytest.raises(InferenceServerException, match=rf"\[404\].*{message}"):
            call()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_tensors_are_the_same_in_any_form(rest, oip, binary, compression):
    wanted = oip.infer("vit", [tensor("pixel_values", PIXELS)])
    outputs = [InferRequestedOutput("embedding", binary), InferRequestedOutput("logits", True)]
    result = rest.infer(
        "vit",
        [rest_tensor("pixel_values", PIXELS, binary)],
        "1",
        outputs,
        request_id="mine",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "mine"
    assert ("data" in result.get_output("embedding")) != binary
    for name in "logits", "embedding":
        np.testing.assert_array_equal(result.as_numpy(name), wanted.as_numpy(name))


def test_pictures_and_classification(rest, client):
    files = [picture(n) for n in range(3)]
    wanted = [
        [f"{each.logit:f}:{each.index}:{each.label}" for each in result.predictions]
        for result in client.classify(files, top_k=2).results
    ]
    for binary in True, False:
        outputs = [InferRequestedOutput("logits", binary, class_count=2)]
        result = rest.infer("vit", [rest_tensor("image", files)], outputs=outputs)
        assert result.as_numpy("logits").astype(str).tolist() == wanted
    everything = rest.async_infer("vit", [rest_tensor("image", files)]).get_result()
    assert everything.as_numpy("embedding").shape == (3, 48)
    assert "warning" not in everything.get_response()["parameters"]


def test_plain_json_may_be_nested_and_gets_plain_json(server, oip):
    given = {"name": "pixel_values", "datatype": "FP32", "shape": PIXELS.shape}
    status, reply = post(
        server, "/v2/models/vit/infer", {"inputs": [given | {"data": PIXELS.tolist()}]}
    )
    assert (status, reply["model_name"], reply["model_version"]) == (200, "vit", "1")
    logits = reply["outputs"][0]
    wanted = oip.infer("vit", [tensor("pixel_values", PIXELS)]).as_numpy("logits")
    np.testing.assert_array_equal(np.float32(logits["data"]).reshape(logits["shape"]), wanted)


def test_binary_tensors_may_exceed_the_limit_of_json(rest):
    with pytest.raises(InferenceServerException, match=r"\[400\] image\[0\].*not one of JPEG"):
        rest.infer("vit", [rest_tensor("image", [bytes(33 << 20)])])


@pytest.mark.parametrize(
    ("changes", "tail", "message"),
    [
        ({"data": [0.5] * 3071}, b"", "has 3071 elements, and its shape needs 3072"),
        ({"data": ["0.5"] * 3072}, b"", "is FP32, and has the element '0.5'"),
        ({"data": [None] * 3072}, b"", "has the element None"),
        ({"data": [1e300] * 3072}, b"", "NaN or infinity at [0, 0, 0, 0]"),
        ({"data": [10**400] * 3072}, b"", "too large"),
        ({"data": [[0.5] * 3072]}, b"", "is not nested as its shape is"),
        ({}, b"", "needs an array in data"),
        ({"shape": [-1, 3, 32, 32], "data": []}, b"", "has -1 items"),
        ({"shape": [1025, 3, 32, 32], "data": []}, b"", "needs from 1 to 1024"),
        ({"shape": None}, b"", "inputs.0.shape: is required"),
        ({"parameters": {"binary_data_size": 8}}, bytes(8), "has 8 bytes, and its shape needs"),
        ({"parameters": {"binary_data_size": 8}}, bytes(7), "and 7 bytes are left"),
        ({"parameters": {"binary_data_size": -1}}, bytes(7), "binary_data_size -1"),
        ({"parameters": {"binary_data_size": 8}}, bytes(9), "1 bytes that belong to no input"),
        ({"parameters": {"binary_data_size": 8}, "data": []}, bytes(8), "both data and"),
        ({"parameters": {"shared_memory_region": "a"}}, b"", "shared memory is not supported"),
    ],
    ids=range(16),
)
def test_bad_tensors_are_named(server, changes, tail, message):
    given = {"name": "pixel_values", "datatype": "FP32", "shape": [1, 3, 32, 32]} | changes
    text = json.dumps({"inputs": [given]}).encode()
    headers = {"Inference-Header-Content-Length": len(text)}
    status, reply = post(server, "/v2/models/vit/infer", text + tail, headers)
    assert status == 400
    assert message in reply["error"]


@pytest.mark.parametrize("length", ["3", "-1", "two", "9" * 5000], ids=range(4))
def test_a_bad_header_length_is_named_and_counted(server, length):
    def refusals():
        labels = {"model": "", "protocol": "oip", "code": "INVALID_ARGUMENT"}
        return server.metrics().total("requests_total", **labels)

    before = refusals()
    status, reply = post(
        server, "/v2/models/vit/infer", b"{}", {"Inference-Header-Content-Length": length}
    )
    assert (status, refusals()) == (400, before + 1)
    assert "the body has 2 bytes" in reply["error"]


def test_text(rest, server, client):
    wanted = client.generate("Héllo", **SAMPLED).text
    inputs = [rest_tensor("text_input", ["Héllo"], False), rest_tensor("stream", [True], False)]
    result = rest.infer("llama", inputs, parameters=SAMPLED)
    assert result.as_numpy("text_output").tolist() == [f"Héllo{wanted}".encode()]

    body = {"id": "mine", "text_input": "Héllo", "parameters": SAMPLED | {"stream": False}}
    _, reply = post(server, "/v2/models/llama/generate", body)
    assert reply["text_output"] == f"Héllo{wanted}"
    assert (reply["id"], reply["finish_reason"], reply["generated_tokens"]) == (
        "mine",
        "length",
        32,
    )

    stop = wanted[8:11]
    body = {"text_input": "Héllo", "exclude_input_in_output": True, "stop": [stop], "n": 2}
    _, reply = post(
        server, "/v2/models/llama/versions/1/generate", body | {"sampling_parameters": SAMPLED}
    )
    assert len(reply["text_output"]) == 2
    assert reply["text_output"][0] == wanted[: wanted.index(stop)]


def test_a_stream_of_text(server, client):
    body = {"text_input": "Héllo", **SAMPLED}
    status, reply = http(f"{server.http_url}/v2/models/llama/generate_stream", body)
    events = [json.loads(each.removeprefix(b"data: ")) for each in reply.split(b"\n\n")[:-1]]
    assert (status, events[-1]["finish_reason"]) == (200, "length")
    assert len(events) > 1
    assert "".join(e["text_output"] for e in events) == client.generate("Héllo", **SAMPLED).text

    status, reply = post(server, "/v2/models/llama/generate_stream", body | {"top_p": 7})
    assert status == 400
    assert reply["error"].startswith("top_p: ")


def test_a_users_module_behind_keys_and_limits(guarded):
    headers = {"Authorization": f"Bearer {KEY}"}
    values = np.float32([[0, 0, 0, 0], [1, 2, 3, 4]])
    inputs = [rest_tensor("input_1", np.int16([1, 2])), rest_tensor("input_0", values)]
    with guarded.rest() as rest:
        result = rest.infer("pair", inputs, headers=headers)
        assert result.as_numpy("output_1").tolist() == [2, 4]
        with pytest.raises(InferenceServerException, match=r"\[401\] This call needs a key"):
            rest.infer("pair", inputs)
        for rows, message in (20_000, r"\[400\].*max_queue_bytes"), (70_000, r"\[413\].*1048576"):
            large = [rest_tensor("input_0", np.zeros((rows, 4), np.float32))]
            with pytest.raises(InferenceServerException, match=message):
                rest.infer("pair", large, headers=headers, request_compression_algorithm="gzip")
        with pytest.raises(InferenceServerException, match="'factory' cannot be set"):
            rest.load_model(
                "evil", {"Authorization": f"Bearer {ADMIN_KEY}"}, None, '{"factory": 1}'
            )

    def generate(counts):
        body = {"input_0": values.tolist(), "input_1": counts}
        return json.loads(guarded.http("/v2/models/pair/generate", body)[1])

    flat = np.float32(generate([1, 2])["output_0"])
    np.testing.assert_array_equal(flat, result.as_numpy("output_0").ravel())
    assert "is INT16, and has the element 1.5" in generate([1, 1.5])["error"]
    assert "70000" in generate([1, 70_000])["error"]


def test_a_model_is_loaded_and_unloaded(guarded, tiny_vit):
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    config = json.dumps({"source": str(tiny_vit), "replicas": 0})
    with guarded.rest() as rest:
        rest.load_model("team/twin", admin, config=config)
        assert "team/twin" in [model["name"] for model in rest.get_model_repository_index(admin)]
        rest.unload_model("team/twin", admin)
        assert "team/twin" not in [each["name"] for each in rest.get_model_repository_index(admin)]
