"""Opens the back end that the settings name, or the fastest correct one."""

import logging
import math
import os
import statistics
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from quant import system
from quant.backends.check import check
from quant.backends.native.backend import NativeBackend
from quant.backends.native.build import find_compiler
from quant.backends.onednn import OnednnBackend
from quant.backends.reference import ReferenceBackend
from quant.errors import BackendError
from quant.formats.layer import Layer
from quant.formats.schemes import SCHEMES, quantize_layer
from quant.ops import Backend
from quant.options import BackendName, LoadOptions, Scheme

log = logging.getLogger(__name__)

CPU_BACKENDS: dict[BackendName, type[Backend]] = {"native": NativeBackend, "onednn": OnednnBackend}
LEAST_CAPABILITY = (8, 0)  # Ampere brought bfloat16 and the int8 instructions that Triton uses.
# Timings this close are noise, and replicas of one model should choose alike.
_TIE = 1.15
_WIDTH, _ROW_COUNTS, _ROUNDS = 1024, (1, 128), 7


def open_backend(name: BackendName, cache_dir: Path) -> Backend:
    """The back end of that name, not yet checked."""
    if name == "native":
        return NativeBackend(cache_dir)
    if name == "onednn":
        find_compiler()
        return OnednnBackend()
    if name == "reference":
        return ReferenceBackend()
    if os.environ.get("TRITON_INTERPRET") != "1" and (obstacle := gpu_obstacle()):
        raise BackendError(f"The triton back end cannot run, as {obstacle}. Use --backend auto.")
    from quant.backends.triton.backend import TritonBackend

    return TritonBackend(cache_dir)


def gpu_obstacle() -> str | None:
    """Why the Triton kernels cannot run here, if they cannot."""
    if not torch.cuda.is_available():
        why = "check the driver with nvidia-smi" if torch.version.cuda else "it is not a CUDA build"
        return f"torch {torch.__version__} sees no GPU ({why})"
    name = torch.cuda.get_device_name()
    if torch.version.hip:
        return f"the {name} runs on ROCm, and the kernels need CUDA"
    if (capability := torch.cuda.get_device_capability()) < LEAST_CAPABILITY:
        has, needs = (".".join(map(str, each)) for each in (capability, LEAST_CAPABILITY))
        return f"the {name} has compute capability {has}, and the kernels need {needs}"
    if not find_spec("triton"):
        return "the package triton is not installed"
    return None


def choose(options: LoadOptions, scheme: Scheme) -> tuple[Backend, str]:
    """A back end that has passed its check, and why it was taken."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise BackendError(
            f"The device is cuda, but torch {torch.__version__} sees no GPU. Install a CUDA build "
            "of torch and check the driver with nvidia-smi, or use --device auto."
        )
    if options.backend != "auto":
        return _named(options, scheme), "named in the settings"
    if options.device == "cpu" or not (torch.cuda.is_available() or system.has_nvidia_gpu()):
        return _fastest_on_cpu(options, scheme)
    if not (obstacle := gpu_obstacle()):
        try:
            backend = open_backend("triton", options.cache_dir)
            check(backend, scheme)
            return backend, f"the one for the {torch.cuda.get_device_name()}"
        except Exception as error:  # Drivers and compilers fail in many ways.
            cause = str(error).strip().partition("\n")[0]
            obstacle = f"the triton back end failed its check ({type(error).__name__}: {cause})"
    log.warning("The model runs on the CPU and not on the GPU, as %s", obstacle)
    backend, reason = _fastest_on_cpu(options, scheme)
    return backend, f"{reason}; not on the GPU, as {obstacle}"


def _named(options: LoadOptions, scheme: Scheme) -> Backend:
    if (options.backend, options.device) == ("reference", "cuda"):
        backend: Backend = ReferenceBackend(device=torch.device("cuda"))
    else:
        backend = open_backend(options.backend, options.cache_dir)
    if options.device not in ("auto", backend.device.type):
        raise BackendError(
            f"The {backend.name} back end does not run on the device {options.device}. "
            "Leave --backend or --device at auto."
        )
    check(backend, scheme)
    return backend


def _fastest_on_cpu(options: LoadOptions, scheme: Scheme) -> tuple[Backend, str]:
    find_compiler()  # Every fast back end needs it, and `reference` is no silent substitute.
    correct, notes = [], []
    for name in (name for name, kind in CPU_BACKENDS.items() if SCHEMES[scheme] in kind.formats):
        try:
            backend = open_backend(name, options.cache_dir)
            check(backend, scheme)
            correct.append(backend)
        except BackendError as error:
            notes.append(str(error))
    if not correct:
        raise BackendError(" ".join(notes))
    if len(correct) == 1:
        return correct[0], " ".join(
            [f"the only correct one with {scheme} kernels.", *notes]
        ).rstrip(".")
    seconds = time_backends(correct, scheme)
    best = next(b for b in correct if seconds[b.name] <= _TIE * min(seconds.values()))
    timings = ", ".join(f"{name} {value * 1e6:.0f} µs" for name, value in seconds.items())
    return best, f"the fastest correct one on a test layer ({timings})"


@torch.inference_mode()
def time_backends(backends: list[Backend], scheme: Scheme) -> dict[str, float]:
    """Seconds for a layer: the geometric mean of one row and many, each at its best of several
    interleaved rounds."""
    random = torch.Generator().manual_seed(0)
    layer = quantize_layer(Layer(torch.randn(_WIDTH, _WIDTH, generator=random)), scheme)
    x = torch.randn(max(_ROW_COUNTS), _WIDTH, generator=random)
    linears = {backend.name: backend.linear(layer) for backend in backends}
    best = {name: dict.fromkeys(_ROW_COUNTS, math.inf) for name in linears}
    for _ in range(_ROUNDS):
        for name, linear in linears.items():
            for rows in _ROW_COUNTS:
                start = time.perf_counter()
                linear(x[:rows])
                best[name][rows] = min(best[name][rows], time.perf_counter() - start)
    return {name: statistics.geometric_mean(times.values()) for name, times in best.items()}
