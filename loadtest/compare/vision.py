"""A classifier on our engine and our server, beside transformers and ONNX Runtime."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from loadtest import workloads
from loadtest.compare import served
from loadtest.compare.isolation import in_new_process, isolated
from loadtest.compare.scoreboard import Scoreboard, fastest
from loadtest.compare.vision_models import Engine, OnnxRuntime, Transformers, export_int8
from loadtest.errors import LoadTestError
from quant.inputs.images import decode_image
from quant.sources.source import Source
from quant.tools.evaluation import kl_divergence

CLIENTS = 8
FLOAT, ENGINE, SERVER = "transformers float32", "warmserve engine", "warmserve, JPEG over gRPC"


def compare(board: Scoreboard, model: str, pictures: list[bytes]) -> None:
    source = Source.open(model)
    if "Classification" not in str(source.config.get("architectures")):
        raise LoadTestError(f"{model} is no image classifier. Name one, such as a ViT.")
    preprocessing = source.family.read_config(source).preprocessing
    pixels = np.stack([preprocessing.normalize(decode_image(p, preprocessing)) for p in pictures])
    requests = workloads.images(pictures)

    with served.serving(model) as server, ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = in_new_process(export_int8, source.folder, pixels[:1], scratch)
        peers = {n: stack.enter_context(isolated(OnnxRuntime, f, pixels)) for n, f in files.items()}
        original = stack.enter_context(isolated(Transformers, source.folder, pixels))
        engine = stack.enter_context(isolated(Engine, model, pixels))

        quickest = fastest({name: peer.milliseconds for name, peer in peers.items()}, rate=False)
        board.race(
            "One image at a time",
            "ms",
            {
                **quickest,
                FLOAT: original.milliseconds,
                ENGINE: engine.milliseconds,
                SERVER: partial(served.latency_ms, server.address, requests, 1.5),
            },
        )
        batched = {
            f"{name}, batches of {batch}": partial(peer.rate, batch)
            for name, peer in peers.items()
            for batch in (1, CLIENTS)
        }
        board.race(
            f"Throughput, {CLIENTS} clients",
            "images/s",
            {
                **fastest(batched, rate=True),
                FLOAT: partial(original.rate, CLIENTS),
                ENGINE: partial(engine.rate, CLIENTS),
                SERVER: partial(served.throughput, server.address, requests, CLIENTS, 3.0),
            },
        )

        [peer_name] = quickest
        rivals = {peer_name: peers[peer_name], ENGINE: engine}
        truth = torch.from_numpy(original.logits())
        divergences = {
            name: float(kl_divergence(truth, torch.from_numpy(rival.logits())).mean())
            for name, rival in rivals.items()
        }
        board.note(f"KL from float32, {len(pixels)} pictures", "", divergences)
        weights = {
            peer_name: files[peer_name].stat().st_size / 1e6,
            FLOAT: original.weight_megabytes(),
            ENGINE: engine.weight_megabytes(),
        }
        board.note("Weights", "MB", weights)
        memory = {name: each.megabytes() for name, each in (rivals | {FLOAT: original}).items()}
        stack.close()
        memory["warmserve, with its frontend and Ray"] = served.memory_megabytes(server)
        board.note("Resident memory", "MB", memory)
