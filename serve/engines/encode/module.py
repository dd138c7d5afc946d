"""A user's own `nn.Module`, built by the factory that the config file names, as a batch model."""

import pkgutil
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from quant.errors import InputError, ModelError
from quant.execute.runtime import Runtime
from quant.runners.module import ModuleRunner, flatten_output
from serve.engines.cards import Card, Infer, TensorInput, TensorSpec
from serve.engines.encode.stacked import as_numpy, copy_checked
from serve.engines.lifecycle import one_line
from serve.engines.messages import Array, Row
from serve.settings import ModelSettings, ModuleInput

_INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
_DTYPES = ("bool", *_INTEGERS, "float16", "float32", "float64")


class ModuleModel:
    """Every input and output has the batch as its first dimension, and rows are independent."""

    needs_padding = True

    def __init__(
        self, settings: ModelSettings, runtime: Runtime, buckets: Sequence[int], max_batch: int
    ) -> None:
        self.inputs = _input_specs(settings.inputs)
        module = _build(settings)
        outputs = _output_specs(module, self.inputs, buckets)
        self.card = Card((TensorInput(self.inputs),), (Infer(outputs),), max_batch)
        self._runner = ModuleRunner(module, runtime, buckets)
        self.weight_bytes = self._runner.weight_bytes

    def write(self, row: Row, slots: Sequence[Array]) -> None:
        if len(row) != len(slots):
            raise InputError(f"{len(row)} inputs were given, but the model takes {len(slots)}")
        for index, (value, slot) in enumerate(zip(row, slots, strict=True)):
            copy_checked(f"input_{index}", value, slot)

    def forward(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._runner(*inputs)

    def check(self, outputs: Row) -> Row:
        return outputs  # Infinities may be what this module means to return.


def _input_specs(inputs: Sequence[ModuleInput]) -> tuple[TensorSpec, ...]:
    if not inputs:
        raise ModelError("a factory needs its inputs; add, say, `inputs: [{shape: [3, 224, 224]}]`")
    for index, given in enumerate(inputs):
        if given.dtype not in _DTYPES:
            raise ModelError(
                f"input_{index} has the dtype {given.dtype!r}; use one of {', '.join(_DTYPES)}"
            )
    return tuple(TensorSpec(given.shape, given.dtype) for given in inputs)


def _build(settings: ModelSettings) -> nn.Module:
    name = str(settings.factory)
    try:
        factory = pkgutil.resolve_name(name)
    except Exception as error:
        raise ModelError(
            f"cannot import the factory {name!r} ({one_line(error)}); write it as "
            "package.module:function, and install it or put it on PYTHONPATH on every node"
        ) from error
    try:
        # A factory that draws random weights then builds the same model in every replica.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = factory(**settings.factory_args)
    except Exception as error:
        raise ModelError(
            f"the factory {name!r} failed ({one_line(error)}); check it and its factory_args"
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(
            f"the factory {name!r} returned a {type(module).__name__}; return a torch.nn.Module"
        )
    return module.cpu().eval()


def _output_specs(
    module: nn.Module, inputs: Sequence[TensorSpec], buckets: Sequence[int]
) -> tuple[TensorSpec, ...]:
    """Learn the outputs from one eager call, so that a model has its card before it compiles."""
    rows = next((bucket for bucket in buckets if bucket > 1), 1)  # Two rows tell more than one.
    zeros = [torch.from_numpy(np.zeros((rows, *spec.shape), spec.dtype)) for spec in inputs]
    try:
        with torch.no_grad():
            outputs = flatten_output(module(*zeros))
    except ModelError:
        raise
    except Exception as error:
        given = ", ".join(f"{spec.dtype} {[rows, *spec.shape]}" for spec in inputs)
        raise ModelError(
            f"the module failed on zeros of {given} ({one_line(error)}); check its `inputs`"
        ) from error
    if not outputs:
        raise ModelError("the module returned no tensor; return one, or a tuple of them")
    for index, output in enumerate(outputs):
        if output.shape[:1] != (rows,):
            raise ModelError(
                f"output_{index} has the shape {list(output.shape)} for a batch of {rows}; "
                "every output needs the batch as its first dimension"
            )
    return tuple(TensorSpec(tuple(out.shape[1:]), as_numpy(out).dtype.name) for out in outputs)
