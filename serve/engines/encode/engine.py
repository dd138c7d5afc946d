"""Splits a batch into buckets, runs each once, and keeps a bad row from failing the others."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch

from quant.errors import InputError, ModelError, QuantError
from quant.events import Padded
from serve.engines.buckets import Warm, plan_splits, to_warm
from serve.engines.cards import Card, TensorSpec
from serve.engines.lifecycle import Lifecycle, client_error, one_line
from serve.engines.messages import Array, Row
from serve.errors import InvalidArgument, ServeError


class BatchModel(Protocol):
    """What the encode engine needs of a model."""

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


class EncodeEngine:
    """Runs batches of any size on a fixed set of buckets. All calls come from one thread."""

    def __init__(
        self, model: BatchModel, lifecycle: Lifecycle, buckets: Sequence[int], warm: Warm
    ) -> None:
        self.card = model.card
        self.info = lifecycle.info(model.weight_bytes)
        self._model = model
        self._lifecycle = lifecycle
        self._splits = plan_splits(buckets, self.card.max_batch, pad=lifecycle.on_gpu)
        self._to_warm = to_warm(
            warm, buckets, lambda size: self._splits[max(1, min(size, self.card.max_batch))]
        )
        # Every bucket is a view of the same buffers, so no call allocates or faults in its input.
        self._buffers = [np.zeros((buckets[-1], *spec.shape), spec.dtype) for spec in model.inputs]
        self._inputs = {
            rows: [torch.from_numpy(buffer[:rows]) for buffer in self._buffers]
            for rows in (buckets if model.needs_padding else range(buckets[-1] + 1))
        }

    def warm(self) -> None:
        """Compile and run the buckets that the settings name. Raises QuantError."""
        self._lifecycle.warm({str(size): partial(self._warm, size) for size in self._to_warm})

    def check(self) -> None:
        """Raises RuntimeLostError if the weights are damaged. Any thread may call this one."""
        self._lifecycle.runtime.check()

    def run(self, rows: Sequence[Row]) -> list[Row | ServeError]:
        """One result for each row, for up to `card.max_batch` rows. A bad row fails alone.

        Raises RuntimeLostError rather than answer from a lost device or damaged weights.
        """
        if len(rows) > self.card.max_batch:
            raise ValueError(f"a batch of {len(rows)} is over the limit of {self.card.max_batch}")
        results: list[Row | ServeError] = []
        for bucket in self._splits[len(rows)]:
            results += self._run_bucket(rows[len(results) : len(results) + bucket], bucket)
        self._lifecycle.runtime.check(failed=any(isinstance(row, ServeError) for row in results))
        self._lifecycle.report()
        return results

    def _warm(self, bucket: int) -> None:
        try:
            self._run_zeros(bucket)
        except QuantError:
            raise
        except Exception as error:
            raise ModelError(
                f"the model failed on a batch of {bucket} ({one_line(error)}); "
                "check that it takes batches of that size, or change its buckets"
            ) from error

    def _run_bucket(self, rows: Sequence[Row], bucket: int) -> list[Row | ServeError]:
        try:
            return self._forward(rows, bucket)
        except InputError as error:
            return self._isolate(rows, bucket, error)
        except QuantError as error:
            return [client_error(error)] * len(rows)
        except Exception as error:
            try:
                self._run_zeros(bucket)
            except Exception:  # It fails whatever it is given, so no row is to blame.
                return [client_error(error)] * len(rows)
            return self._isolate(rows, bucket, error)

    def _isolate(
        self, rows: Sequence[Row], bucket: int, error: Exception
    ) -> list[Row | ServeError]:
        """Find the rows at fault by halving. The bucket stays: a smaller one may be cold."""
        if len(rows) > 1:
            half = len(rows) // 2
            return self._run_bucket(rows[:half], bucket) + self._run_bucket(rows[half:], bucket)
        if isinstance(error, InputError | MemoryError | torch.OutOfMemoryError):
            return [client_error(error)]
        return [InvalidArgument(f"the model failed on this input ({one_line(error)})")]

    def _forward(self, rows: Sequence[Row], bucket: int) -> list[Row | ServeError]:
        count = len(rows)
        for index, row in enumerate(rows):
            self._model.write(row, [buffer[index, ...] for buffer in self._buffers])
        if not self._model.needs_padding:
            bucket = count
        elif count < bucket:
            # Copies of a real row: what an earlier batch left here may be what made it fail.
            for buffer in self._buffers:
                buffer[count:bucket] = buffer[0]
            self._lifecycle.runtime.emit(Padded(bucket - count))
        # Copied, because an output may share memory with an input or with the next call's output.
        outputs = [
            as_numpy(out)[:count].copy() for out in self._model.forward(*self._inputs[bucket])
        ]
        return [self._model.check(tuple(out[row, ...] for out in outputs)) for row in range(count)]

    def _run_zeros(self, bucket: int) -> None:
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
