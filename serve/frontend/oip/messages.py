"""An inference request and its reply, as gRPC and REST both hand them over."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from serve.engines.messages import Array

# A new version replaces the old under the same name, so clients always see this one.
VERSION = "1"

# Raw and little-endian, or else the elements in row-major order.
Data = bytes | memoryview | Sequence[Any]


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    datatype: str
    shape: Sequence[int]
    parameters: Mapping[str, Any]
    read: Callable[[], Data]  # Called off the event loop, if the request is large.


@dataclass(frozen=True, slots=True)
class RequestedOutput:
    name: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class InferRequest:
    inputs: Iterable[Tensor]  # Gone through once, so that a bad one spares making the rest.
    outputs: Sequence[RequestedOutput]  # Empty asks for all.
    parameters: Mapping[str, Any]


@dataclass(slots=True)
class InferReply:
    outputs: dict[str, Array] = field(default_factory=dict)  # BYTES is an array of str objects.
    parameters: dict[str, Any] = field(default_factory=dict)
    size: int = 0  # About the bytes of its outputs.
    is_numeric: bool = True

    def add_array(self, name: str, values: Array) -> None:
        self.outputs[name] = values
        self.size += values.nbytes

    def add_strings(self, name: str, shape: Sequence[int], texts: Iterable[str]) -> None:
        values = np.fromiter(texts, object)
        self.add_array(name, values.reshape(shape))
        self.size += sum(map(len, values))
        self.is_numeric = False
