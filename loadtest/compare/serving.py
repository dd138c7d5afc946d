"""What the server itself adds and withstands, apart from its kernels."""

import asyncio
import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from loadtest import workloads
from loadtest.compare import served
from loadtest.compare.isolation import isolated
from loadtest.compare.ray_serve import MAX_BATCH, WIDTH, RayServe
from loadtest.compare.scoreboard import Scoreboard
from loadtest.loops import open_loop
from loadtest.processes import ServerProcess
from loadtest.requests import Model, TensorSpec
from loadtest.targets import open_target

TINY = Model(
    "tiny",
    "tensor",
    inputs=(TensorSpec("input_0", "float32", (-1, WIDTH)),),
    outputs=(TensorSpec("output_0", "float32", (-1, WIDTH)),),
)
CLIENTS = 32


def overhead(board: Scoreboard) -> None:
    """A model that takes no time, so that only the way to it counts."""
    requests = workloads.random_tensors(TINY.inputs, {})
    with _tiny_server() as server, isolated(RayServe) as peer:
        try:
            urls = {"Ray Serve's gRPC proxy": peer.url(), "warmserve": f"oip://{server.address}"}
            latencies = {
                name: partial(served.latency_ms, url, requests, 2.0, TINY)
                for name, url in urls.items()
            }
            board.race("A tiny model, one client", "ms", latencies)
            rates = {
                name: partial(served.throughput, url, requests, CLIENTS, 3.0, TINY)
                for name, url in urls.items()
            }
            board.race(f"A tiny model, {CLIENTS} clients", "requests/s", rates)
        finally:
            peer.stop()


def endurance(board: Scoreboard, count: int = 100_000) -> None:
    requests, steps = workloads.random_tensors(TINY.inputs, {}), 4
    with _tiny_server() as server:
        for step in range(1, steps + 1):
            served.load(
                f"oip://{server.address}", itertools.islice(requests, count // steps), CLIENTS, 600
            )
            after = f"after {step * count // steps:,} requests"
            board.note("Memory of the whole server", "MB", {after: served.memory_megabytes(server)})


def overload(board: Scoreboard, model: str, pictures: list[bytes]) -> None:
    requests, seconds = workloads.images(pictures), 12.0
    with served.serving(model) as server:
        peak = partial(served.throughput, server.address, requests, 16, 4.0)
        rate, memory = 10 * peak(), {"at its peak": served.memory_megabytes(server)}

        async def flood() -> float:
            async with open_target(server.address) as target:
                send = target.sender(await served.only_model(target))
                arrivals = ((i / rate, next(requests)) for i in range(int(rate * seconds)))
                record = await open_loop(send, arrivals)
            # Only while the flood lasts: the queue drains in peace afterwards.
            return (
                sum(1 for s in record.samples if s.reply and s.done < record.started + seconds)
                / seconds
            )

        board.race(
            "Answers",
            "images/s",
            {"at its peak": peak, "at 10× that load": lambda: asyncio.run(flood())},
        )
        board.note("Memory", "MB", memory | {"after the floods": served.memory_megabytes(server)})


def replicas(board: Scoreboard, model: str, pictures: list[bytes]) -> None:
    requests = workloads.images(pictures)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(served.serving(model, "--threads=1", f"--replicas={count}"))
            for name, count in [("one", 1), ("two", 2)]
        }
        rates = {
            name: partial(served.throughput, s.address, requests, 8, 5.0)
            for name, s in servers.items()
        }
        board.race("One-thread replicas", "images/s", rates)


def protocols(board: Scoreboard, model: str) -> None:
    requests = workloads.synthetic_text(
        workloads.Lengths(32, 32), workloads.Lengths(64, 64), workloads.TextStyle()
    )
    with served.serving(model) as server:

        def rate(url: str) -> float:
            return served.load(url, requests, 16, 3.0).output_tokens_per_second

        urls = {"gRPC": server.address, "OpenAI over HTTP": server.http_url}
        board.race(
            "16 streams", "tokens/s", {name: partial(rate, url) for name, url in urls.items()}
        )


@contextmanager
def _tiny_server() -> Iterator[ServerProcess]:
    factory = "loadtest.compare.ray_serve:tiny_model"
    model = {
        "name": TINY.name,
        "factory": factory,
        "inputs": [{"shape": [WIDTH]}],
        "max_batch": MAX_BATCH,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "tiny.yaml")
        config.write_text(json.dumps({"models": [model]}))
        with served.serving(f"--config={config}") as server:
            yield server
