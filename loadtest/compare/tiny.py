"""A model that takes no time, so that only the way to it counts."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loadtest.compare import served
from loadtest.processes import ServerProcess
from loadtest.requests import Model, TensorSpec

WIDTH, MAX_BATCH, CLIENTS = 64, 8, 32
MODEL = Model(
    "tiny",
    "tensor",
    inputs=(TensorSpec("input_0", "float32", (-1, WIDTH)),),
    outputs=(TensorSpec("output_0", "float32", (-1, WIDTH)),),
)


def build() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).eval()


@contextmanager
def serving(*arguments: object) -> Iterator[ServerProcess]:
    factory = "loadtest.compare.tiny:build"
    model = {
        "name": MODEL.name,
        "factory": factory,
        "inputs": [{"shape": [WIDTH]}],
        "max_batch": MAX_BATCH,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "tiny.yaml")
        config.write_text(json.dumps({"models": [model]}))
        with served.serving(f"--config={config}", *arguments) as server:
            yield server
