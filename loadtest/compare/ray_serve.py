"""A tiny model behind Ray Serve's gRPC proxy, with `serve.batch`. It speaks our Open Inference
Protocol messages, so that one client drives both servers."""

import logging
import os
import socket
from typing import Any

from loadtest.compare import tiny
from serve.cluster.environment import local_environment


class RayServe:
    """Build it in a process of its own."""

    def __init__(self) -> None:
        os.environ.update(local_environment())
        os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"
        os.environ.update(RAY_SERVE_ENABLE_HA_PROXY="0", RAY_SERVE_ENABLE_DIRECT_INGRESS="0")
        import ray
        from ray import serve

        ray.init("local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        self._port = _free_port()
        quiet = {"enable_access_log": False, "log_level": "WARNING"}
        servicer = "serve.stubs.open_inference_pb2_grpc.add_GRPCInferenceServiceServicer_to_server"
        serve.start(
            http_options={"host": "127.0.0.1", "port": _free_port()},
            grpc_options={"port": self._port, "grpc_servicer_functions": [servicer]},
            logging_config=quiet,
        )
        serve.run(_deployment(quiet).bind())

    def url(self) -> str:
        return f"oip://127.0.0.1:{self._port}"

    def stop(self) -> None:
        import ray

        ray.shutdown()


def _deployment(logging_config: dict[str, Any]) -> Any:
    import numpy as np
    from ray import serve

    @serve.deployment(
        max_ongoing_requests=256, ray_actor_options={"num_cpus": 0}, logging_config=logging_config
    )
    class Tiny:
        def __init__(self) -> None:
            self._model = tiny.build().requires_grad_(False)

        @serve.batch(max_batch_size=tiny.MAX_BATCH, batch_wait_timeout_s=0)
        async def _forward(self, rows: list[Any]) -> list[Any]:
            import torch

            return list(self._model(torch.from_numpy(np.stack(rows))).numpy())

        async def ModelInfer(self, request: Any) -> Any:
            from serve.stubs.open_inference_pb2 import ModelInferResponse

            row = await self._forward(np.frombuffer(request.raw_input_contents[0], np.float32))
            reply = ModelInferResponse(raw_output_contents=[row.tobytes()])
            reply.outputs.add(name="output_0", datatype="FP32", shape=[1, tiny.WIDTH])
            return reply

    return Tiny


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
