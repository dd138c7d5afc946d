"""Against a server that has only the protocol's own calls, and none of warmserve's additions."""

import asyncio
import json

import grpc
import pytest

from loadtest import runner
from loadtest.errors import LoadTestError
from loadtest.settings import RunSettings
from serve.stubs import open_inference_pb2 as pb
from serve.stubs import open_inference_pb2_grpc as rpc

INPUTS = {
    "resnet": [("pixels", "FP32", [-1, 3, 8, 8])],
    "llm": [
        ("text_input", "BYTES", [-1, 1]),
        ("stream", "BOOL", [-1, 1]),
        ("sampling_parameters", "BYTES", [-1, 1]),
    ],
}


class Peer(rpc.GRPCInferenceServiceServicer):
    def __init__(self):
        self.requests = []

    async def RepositoryIndex(self, request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "No repository.")

    async def ModelMetadata(self, request, context):
        inputs = [{"name": n, "datatype": d, "shape": s} for n, d, s in INPUTS[request.name]]
        return pb.ModelMetadataResponse(inputs=inputs)

    async def ModelInfer(self, request, context):
        self.requests.append(request)
        return pb.ModelInferResponse()

    async def ModelStreamInfer(self, requests, context):
        async for request in requests:
            self.requests.append(request)
            if len(self.requests) == 2:
                yield pb.ModelStreamInferResponse(error_message="Out of memory: 0 bytes free")
                return
            for text in (b"a", b"b", b"c", b""):
                raw = len(text).to_bytes(4, "little") + text
                response = {"outputs": [{"name": "text_output"}], "raw_output_contents": [raw]}
                yield pb.ModelStreamInferResponse(infer_response=response)


def run(**settings):
    async def main():
        server = grpc.aio.server()
        rpc.add_GRPCInferenceServiceServicer_to_server(peer, server)
        target = f"oip://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            load = RunSettings(target=target, concurrency=1, requests=3, **settings)
            return await runner.run(load)
        finally:
            await server.stop(None)

    peer = Peer()
    return asyncio.run(main()).series[0].stages[0], peer.requests


def test_a_tensor_model_gets_its_declared_shape():
    stage, requests = run(model="resnet")
    (tensor,), (raw,) = requests[0].inputs, requests[0].raw_input_contents
    assert (tensor.name, tensor.datatype, tensor.shape) == ("pixels", "FP32", [1, 3, 8, 8])
    assert len(raw) == 4 * 3 * 8 * 8
    assert (stage.summary.requests, stage.summary.failed, stage.activity) == (3, 0, None)


def test_a_text_model_gets_its_own_inputs_and_each_piece_counts_as_a_token():
    stage, requests = run(model="llm", output_tokens=3)
    assert [(t.name, t.shape) for t in requests[0].inputs] == [
        (name, [1, 1]) for name, _, _ in INPUTS["llm"]
    ]
    _, stream, sampling = requests[0].raw_input_contents
    assert (stream, json.loads(sampling[4:])["max_tokens"]) == (b"\1", 3)
    assert [s.reply.output_tokens for s in stage.recording.samples if s.reply] == [3, 3]
    assert stage.summary.error_examples == {"UNKNOWN": "Out of memory: 0 bytes free"}


def test_what_the_protocol_lacks_is_said_before_any_load():
    with pytest.raises(LoadTestError, match="Name the model with --model"):
        run()
    with pytest.raises(LoadTestError, match="no chat in its protocol"):
        run(model="llm", chat=True)
