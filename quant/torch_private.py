"""Our uses of the compiler's private APIs. tests/quant/test_torch_private.py guards them."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

import torch._dynamo
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import mark_dynamic as mark_dynamic
from torch._dynamo.exc import BackendCompilerFailed, Unsupported, UserError
from torch._dynamo.utils import get_compilation_metrics
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_map_only

from quant import system

GRAPH_BREAKS = (Unsupported, UserError)
BackendFailed = BackendCompilerFailed

INDUCTOR_OPTIONS = {
    # The guards have checked the inputs, and our operators state their outputs truly.
    "size_asserts": False,
    "alignment_asserts": False,
    # Inductor would otherwise build and run a test program for each instruction set.
    "cpp.vec_isa_ok": True,
    # A pool of compile workers costs a replica more memory and start-up than it saves.
    "compile_threads": 1,
}

# Guards on the state of torch itself. Each is one cheap check.
_STATE_GUARDS = ("GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "TORCH_FUNCTION_STATE")


@dataclass(frozen=True)
class CompileRecord:
    seconds: float
    failed_guard: str | None  # None for a function's first compile.


@cache
def inductor_options() -> dict[str, Any]:
    return INDUCTOR_OPTIONS | vector_options(system.cpu_features(), os.environ.get("CXX") or "g++")


def vector_options(features: frozenset[str], compiler: str) -> dict[str, Any]:
    """On a CPU with SVE2, Inductor builds for Armv9, which g++ 11 does not know. Its loops are then
    left for the compiler to vectorize."""
    probe = [compiler, "-march=armv9-a", "-fsyntax-only", "-xc++", os.devnull]
    if "sve2" in features and subprocess.run(probe, capture_output=True, check=False).returncode:
        return {"cpp.simdlen": 1}
    return {}


def inductor(
    module: GraphModule, examples: Sequence[torch.Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    """What the back end "inductor" makes of a graph."""
    from torch._inductor import compile

    return compile(module, list(examples), options)


def example_of(node: Node) -> Any:
    """Dynamo's stand-in for a node's value: a fake tensor, a size, or a tuple of them."""
    return node.meta.get("example_value")


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For fake tensors, which have no addresses to compare."""
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def linear_form(size: int | torch.SymInt) -> tuple[int, int]:
    """(a, b) of a size that is a + b * s, for one dynamic size s. Raises ValueError otherwise."""
    if isinstance(size, int):
        return size, 0
    constant, term = size.node.expr.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    if term and not (symbol.is_Symbol and factor.is_Integer):
        raise ValueError(f"the size {size}")
    return int(constant), int(factor)


def guards_on(argument: str, entries: Sequence[Any]) -> list[bool]:
    """A `guard_filter_fn` answer that keeps the guards on one argument and on torch's state."""
    rooted = re.compile(rf"(L\[')?{argument}\b")
    return [
        bool(rooted.match(entry.name)) or entry.guard_type in _STATE_GUARDS for entry in entries
    ]


def last_compile(code: CodeType) -> CompileRecord:
    """Dynamo's record of its latest compile of `code`, whose name must be unique."""
    record = next(m for m in reversed(get_compilation_metrics()) if m.co_name == code.co_name)
    return CompileRecord((record.duration_us or 0) / 1e6, record.recompile_reason)


def guard_seconds(code: CodeType, arguments: dict[str, Any]) -> float:
    """The time that Dynamo's guards take to find the graph for a call, evaluated as it does."""
    managers = [entry.guard_manager.root for entry in _debug_get_cache_entry_list(code)]
    start = time.perf_counter()
    for manager in managers:
        if manager.check(arguments):
            break
    return time.perf_counter() - start


def allow_graphs(count: int) -> None:
    """Lets a function have `count` graphs. Past its limit, a fullgraph compile raises."""
    config: Any = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, count)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nest: Any) -> Any:
    """`nest`, be it a tensor or any of torch's containers, with `function` applied throughout."""
    if isinstance(nest, torch.Tensor):
        return function(nest)
    return tree_map_only(torch.Tensor, function, nest)


def break_location(error: Exception) -> str | None:
    """The innermost line outside torch at which tracing gave up."""
    torch_dir = str(Path(torch.__file__).parent)
    frames = [
        f for f in getattr(error, "real_stack", None) or () if not f.filename.startswith(torch_dir)
    ]
    return f"{frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else None


@contextmanager
def inductor_cache(folder: Path) -> Iterator[None]:
    """Inductor and Triton read these variables at each use."""
    _skip_unused_triton_key()
    wanted = {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def no_precompiled_header() -> Iterator[None]:
    """For graphs that are on disk. Before Inductor looks for a kernel there, it spends seconds on a
    header in TMPDIR, which a new container lacks. Its option for that is part of a graph's key."""
    from torch._inductor import codecache

    with mock.patch.object(codecache, "_precompile_header", return_value=None):
        yield


def _skip_unused_triton_key() -> None:
    """Inductor hashes all of Triton for a graph's key, and without a GPU then drops the hash."""
    from torch._inductor import codecache

    if not torch.cuda.is_available() and hasattr(codecache, "triton_key"):
        codecache.triton_key = lambda: None
