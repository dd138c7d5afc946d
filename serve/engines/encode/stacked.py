"""Rows of one shape, stacked into batches: pictures, and the tensors of a user's module."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch

from quant.errors import InputError
from quant.events import Padded
from serve.engines.buckets import Warm, plan_splits, to_warm
from serve.engines.cards import Card, TensorSpec
from serve.engines.encode.engine import OnPass, Results
from serve.engines.lifecycle import Lifecycle
from serve.engines.messages import Array, Row
from serve.errors import ServeError


class BatchModel(Protocol):
    """A model whose inputs have the batch as their first dimension."""

    @property
    def card(self) -> Card: ...

    @property
    def inputs(self) -> Sequence[TensorSpec]: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def needs_padding(self) -> bool:
        """Whether `forward` takes only full buckets."""

    def write(self, row: Row, slots: Sequence[Array]) -> None:
        """Put a row in its slot of each input. Raises InputError."""

    def forward(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Run the rows of one bucket."""

    def check(self, outputs: Row) -> Row | ServeError:
        """One row's answer, or why it has none."""


class StackedNetwork:
    def __init__(
        self, model: BatchModel, lifecycle: Lifecycle, buckets: Sequence[int], warm: Warm
    ) -> None:
        self.weight_bytes = model.weight_bytes
        self._model, self._emit, self._most = model, lifecycle.runtime.emit, model.card.max_batch
        self._splits = plan_splits(buckets, self._most, pad=lifecycle.on_gpu)
        sizes = to_warm(warm, buckets, lambda size: self._splits[max(1, min(size, self._most))])
        self.to_warm = {str(size): size for size in sizes}
        # Every bucket is a view of the same buffers, so no call allocates or faults in its input.
        self._buffers = [np.zeros((buckets[-1], *spec.shape), spec.dtype) for spec in model.inputs]
        self._inputs = {
            rows: [torch.from_numpy(buffer[:rows]) for buffer in self._buffers]
            for rows in (buckets if model.needs_padding else range(buckets[-1] + 1))
        }

    def takes(self, row: Row) -> bool:
        return True  # The model says what is wrong with it.

    def split(self, rows: Sequence[Row]) -> Iterator[tuple[slice, int]]:
        for start in range(0, len(rows), self._most):
            end = min(start + self._most, len(rows))
            for bucket in self._splits[end - start]:
                yield slice(start, min(start + bucket, end)), bucket
                start += bucket

    def forward(self, rows: Sequence[Row], bucket: int, on_pass: OnPass) -> Results:
        count = len(rows)
        for index, row in enumerate(rows):
            self._model.write(row, [buffer[index, ...] for buffer in self._buffers])
        if not self._model.needs_padding:
            bucket = count
        elif count < bucket:
            # Copies of a real row: what an earlier batch left here may be what made it fail.
            for buffer in self._buffers:
                buffer[count:bucket] = buffer[0]
            self._emit(Padded(bucket - count))
        # Copied, because an output may share memory with an input or with the next call's output.
        outputs = [
            as_numpy(out)[:count].copy() for out in self._model.forward(*self._inputs[bucket])
        ]
        on_pass()
        return [self._model.check(tuple(out[row, ...] for out in outputs)) for row in range(count)]

    def run_zeros(self, bucket: int) -> None:
        for buffer in self._buffers:
            buffer[:bucket] = 0
        self._model.forward(*self._inputs[bucket])


def as_numpy(tensor: torch.Tensor) -> Array:
    """A CPU tensor's values. numpy has no bfloat16, so that is widened."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def copy_checked(name: str, value: Array, slot: Array) -> None:
    """Copy without numpy's silent broadcasts and casts."""
    if value.shape != slot.shape or value.dtype != slot.dtype:
        raise InputError(
            f"{name} is {value.dtype} {list(value.shape)}, "
            f"but the model takes {slot.dtype} {list(slot.shape)}"
        )
    slot[...] = value
