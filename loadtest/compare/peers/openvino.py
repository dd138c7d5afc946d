"""OpenVINO GenAI, in a Python environment of its own that the user points to."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loadtest.compare.peers.base import Job, Knobs, Settings, last_words, making, run
from loadtest.compare.scoreboard import Measure
from loadtest.errors import LoadTestError
from quant import system

_ADVICE = (
    "Name in --openvino a virtual environment that has openvino-genai, nncf and optimum-intel."
)
_EXPORTS = {"int8": [], "int4": ["--group-size=64", "--ratio=1.0"]}
# The size of the groups in which activations are rounded.
_ACTIVATIONS = {"int8 by 256": "256", "int8 by 64": "64", "not rounded": "0"}


class OpenVino:
    name = "OpenVINO GenAI"

    def __init__(self, environment: Path, model: Path, folder: Path) -> None:
        """`model` is the float model's folder. Its exports go into `folder`."""
        self._programs, self._model, self._folder = environment / "bin", model, folder
        # OpenVINO sends no telemetry from what it takes for CI.
        self._variables = {**os.environ, "CI": "true", "HF_HUB_OFFLINE": "1"}
        run([self._programs / "python", "-c", "import openvino_genai"], _ADVICE, self._variables)

    def knobs(self, bits: int, job: Job) -> Knobs:
        features = system.cpu_features()
        precisions = ["f32", "bf16"] if "avx512_bf16" in features else ["f32"]
        chunks = ["paged by 256", "paged by 2048"] if job.prompt > 256 else ["paged by 256"]
        return {
            "weights": [f"int{bits}"],
            "precision": precisions[::-1] if "amx_bf16" in features else precisions,
            "activations": list(_ACTIVATIONS),
            "attention": [*chunks, "stateful"],
            "cache": ["KV u8", "KV 16 bits"],
        }

    def weights(self, kind: str) -> Path:
        export = self._folder / f"openvino-{kind}"
        if not export.exists():
            command = [self._programs / "optimum-cli", "export", "openvino", "-m", self._model]
            options = ["--task=text-generation-with-past", f"--weight-format={kind}"]
            with making(export) as draft:
                run([*command, *options, *_EXPORTS[kind], draft], _ADVICE, self._variables)
        return export / "openvino_model.bin"

    @contextmanager
    def timer(self, settings: Settings, job: Job) -> Iterator[Measure]:
        chunk = settings["attention"].partition("paged by ")[2]
        half = "bf16" if settings["precision"] == "bf16" else "f16"
        order = {
            "model": str(self.weights(settings["weights"]).parent),
            "job": job,
            "step_tokens": int(chunk) if chunk else None,
            "properties": {
                "INFERENCE_PRECISION_HINT": settings["precision"],
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": _ACTIVATIONS[settings["activations"]],
                "KV_CACHE_PRECISION": "u8" if settings["cache"] == "KV u8" else half,
                "INFERENCE_NUM_THREADS": system.usable_cpus(),
                "ENABLE_HYPER_THREADING": True,
            },
        }
        # Without -I, the script would take this file for the package `openvino`.
        script = Path(__file__).with_name("openvino_worker.py")
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(
                [self._programs / "python", "-I", script, json.dumps(order)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._variables,
                bufsize=0,
            ) as worker,
        ):

            def seconds(ask: bytes = b"\n") -> float:
                assert worker.stdin and worker.stdout
                if worker.poll() is None:
                    worker.stdin.write(ask)
                for line in worker.stdout:
                    if line.startswith(b"seconds "):
                        return float(line.split()[1])
                log.seek(0)
                raise LoadTestError(f"{self.name} failed: {last_words(log.read())}")

            seconds(ask=b"")  # Waits for its warm-up.
            yield seconds
