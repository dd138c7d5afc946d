"""Runs modules as compiled graphs, and reports every compile that traffic had to wait for."""

import itertools
import types
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quant.backends.base import Backend
from quant.compile import torch_private
from quant.compile.torch_private import CompileRecord
from quant.errors import ModelError, UnwarmedShapeError
from quant.events import Emit, GuardsTimed, Recompiled, RecompileReason, Unwarmed
from quant.options import OnUnwarmed
from quant.sealed import SealedFolder, write

GUARD_SAMPLE_PERIOD = 64  # Forward passes.
# Graphs that a function may have beyond its buckets, for changes of dtype or of torch's state.
_SPARE_GRAPHS = 8

_REASONS: dict[str, RecompileReason] = {
    "size mismatch": "new_shape",
    "rank mismatch": "new_shape",
    "dtype mismatch": "dtype",
    "stride mismatch": "stride",
    "GLOBAL_STATE": "global_state",
}


@dataclass
class Compilation:
    """What all the graphs of one model share."""

    backend: Backend
    emit: Emit
    on_unwarmed: OnUnwarmed
    ready: bool = False  # Warm-up is over, so a compile is now a recompile.


def _forward(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    return module(*inputs)


class _Function:
    """`_forward`, compiled for the modules of one signature.

    Its guards look only at `inputs`. That is sound because it has a code object, and so a Dynamo
    cache, of its own, and the modules that share it differ in nothing but their tensors' values.
    """

    _serial = itertools.count()

    def __init__(self, backend: Backend) -> None:
        self.code = _forward.__code__.replace(co_name=f"forward_{next(self._serial)}")
        self.compiled_just_now = False
        arguments = backend.compile_arguments()
        options = arguments.get("options", {}) | {"guard_filter_fn": self._filter_guards}
        if arguments["backend"] == "inductor":
            options = torch_private.INDUCTOR_OPTIONS | options
        self.call = torch.compile(
            types.FunctionType(self.code, dict(_forward.__globals__)),
            fullgraph=True,
            dynamic=False,
            backend=arguments["backend"],
            options=options,
        )

    def _filter_guards(self, entries: Sequence[Any]) -> list[bool]:
        self.compiled_just_now = True
        return torch_private.guards_on("inputs", entries)


class Graphs:
    """A chain of frozen modules, each one whole graph for each shape of the inputs.

    A module takes the previous one's output, and the same further inputs as the first. Modules
    that are built alike share their graphs, so a deep stack compiles only one run of its blocks.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        compilation: Compilation,
        cache: SealedFolder,
        buckets: int,
    ) -> None:
        self._compilation, self._cache, self._buckets = compilation, cache, buckets
        signatures = [_signature(module) for module in modules]
        functions = {key: _Function(compilation.backend) for key in dict.fromkeys(signatures)}
        self._chain = [
            (functions[key], module) for key, module in zip(signatures, modules, strict=True)
        ]
        self._known: set[Hashable] = set()
        self._passes = 0

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Any:
        key = tuple([(tensor.shape, tensor.dtype) for tensor in inputs])
        if key in self._known:
            self._passes += 1
            return self._run(inputs, time_guards=self._passes % GUARD_SAMPLE_PERIOD == 1)
        if self._compilation.ready:
            action, shape = self._compilation.on_unwarmed, describe(inputs)
            self._compilation.emit(Unwarmed(action, shape))
            if action == "refuse":
                raise UnwarmedShapeError(
                    f"The shape {shape} was not warmed, and on_unwarmed is refuse. "
                    "Add its bucket to --warm."
                )
            if action == "eager":
                return self.eager(*inputs)
        with self._compiling(key):
            output = self._run(inputs)
        self._known.add(key)
        return output

    @torch.inference_mode()
    def eager(self, x: Any, *rest: Tensor) -> Any:
        for _, module in self._chain:
            x = module(x, *rest)
        return x

    def _run(self, inputs: tuple[Tensor, ...], time_guards: bool = False) -> Any:
        x, *rest = inputs
        guard_seconds, records = 0.0, []
        for function, module in self._chain:
            arguments = (x, *rest)
            x = function.call(module, arguments)
            if function.compiled_just_now:
                function.compiled_just_now = False
                records.append(torch_private.last_compile(function.code))
            if time_guards:
                frame = {"module": module, "inputs": arguments}
                guard_seconds += torch_private.guard_seconds(function.code, frame)
        if time_guards:
            self._compilation.emit(GuardsTimed(guard_seconds))
        if records and self._compilation.ready:
            self._compilation.emit(_recompiled(records, describe(inputs)))
        return x

    @contextmanager
    def _compiling(self, key: Hashable) -> Iterator[None]:
        """Of replicas that start together, one compiles and the others find its work."""
        torch_private.allow_graphs(max(self._buckets, len(self._known) + 1) + _SPARE_GRAPHS)
        done = self._cache.path / f"{zlib.crc32(repr(key).encode()):08x}.done"
        with self._cache.locked(), torch_private.inductor_cache(self._cache.path):
            try:
                with torch_private.no_precompiled_header() if done.exists() else nullcontext():
                    yield
            except torch_private.GRAPH_BREAKS as error:
                place = torch_private.break_location(error) or "an unknown line"
                cause = str(error).strip().splitlines()[0]
                raise ModelError(
                    f"The model does not compile as one graph: {cause}, at {place}. "
                    "Rewrite that line with tensor operations."
                ) from error
            write(done, b"")
            self._cache.seal(changing=True)


def _signature(module: nn.Module) -> tuple[Any, ...]:
    """All that a graph can depend on but the values in tensors."""
    return tuple(
        (
            name,
            type(part),
            repr({key: value for key, value in vars(part).items() if not key.startswith("_")}),
            tuple(
                (key, tensor.shape, tensor.dtype)
                for key, tensor in itertools.chain(
                    part.named_buffers(recurse=False), part.named_parameters(recurse=False)
                )
            ),
        )
        for name, part in module.named_modules()
    )


def describe(inputs: Sequence[Tensor]) -> str:
    return f"{str(inputs[0].dtype).removeprefix('torch.')}{list(inputs[0].shape)}"


def _recompiled(records: list[CompileRecord], shape: str) -> Recompiled:
    """One event for a forward pass, however many of its graphs were compiled."""
    guard = records[0].failed_guard
    reason: RecompileReason = "first_call"
    if guard:
        reason = next((reason for text, reason in _REASONS.items() if text in guard), "other")
    seconds = sum(record.seconds for record in records)
    return Recompiled(reason, seconds, guard or "no graph existed", shape)
