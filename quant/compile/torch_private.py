"""Our uses of the compiler's private APIs. tests/quant/test_torch_private.py guards them."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

import torch._dynamo
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.utils import get_compilation_metrics
from torch.utils._pytree import tree_map_only

GRAPH_BREAKS = (Unsupported, UserError)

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
