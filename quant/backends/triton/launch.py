"""Starting a kernel, and noticing when that made Triton compile."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from quant.errors import BackendError
from quant.ops import KernelCompile

# With TRITON_INTERPRET=1, kernels run in numpy on the CPU.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 80 is an A100, and 90 an H100.
    multiprocessors: int


@cache
def gpu() -> Gpu:
    if INTERPRETED:
        return Gpu("interpreter", 0, 4)
    found = torch.cuda.get_device_properties()
    return Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count)


def start_driver() -> None:
    """Triton builds its own binding to the CUDA driver on first use."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Building fails in many ways.
        raise BackendError(
            f"Triton cannot start ({type(error).__name__}). It needs a C compiler and Python's "
            "headers (apt-get install gcc python3-dev)."
        ) from error


class Launch:
    """A kernel with its arguments.

    From Hopper on, a kernel starts while the ones before it still run, and fetches its weights in
    their shadow. So each takes OVERLAP, and calls `await_inputs` before it reads anything but
    constants and before it writes at all.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        overlap = gpu().capability >= 90
        self.kernel, self.grid, self.args = kernel, grid, args
        self.options = options | {"OVERLAP": overlap, "launch_pdl": overlap}

    def __call__(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.args, grid=self.grid, **self.options)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Lets the next kernel start, and waits until the previous one has finished."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@contextmanager
def recording_compiles() -> Iterator[list[KernelCompile]]:
    """Lists the kernels of this package that are compiled, or loaded from disk, in the block."""
    compiles = []

    def listen(*, src: Any, times: Any, **rest: Any) -> None:
        if str(src.fn.__module__).startswith(__package__):  # Inductor's count with their graph.
            compiles.append(KernelCompile(src.name, times.total / 1e6))

    knobs = triton.knobs.compilation
    before, knobs.listener = knobs.listener, listen
    try:
        yield compiles
    finally:
        knobs.listener = before


def block_for(size: int) -> int:
    """The smallest side of a tensor-core tile that holds `size`."""
    return max(16, triton.next_power_of_2(size))
