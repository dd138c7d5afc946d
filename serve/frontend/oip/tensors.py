"""The tensors of the Open Inference Protocol: stating, reading and writing them."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from serve.engines.cards import TensorSpec
from serve.engines.messages import Array
from serve.errors import InvalidArgument
from serve.frontend.oip.messages import InferReply, RequestedOutput, Tensor
from serve.tasks.inputs import MAX_ROWS, check_row_count
from serve.tasks.validation import MAX_TEXT_BYTES, InvalidField, brief, check_count

# Each datatype's numpy name.
_DTYPES = {
    "BOOL": "bool",
    "BYTES": "object",
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_LENGTH = struct.Struct("<I")
# Elements are read this many at a time, since each read holds the GIL.
_SLICE = 1 << 16


@dataclass(frozen=True)
class Port:
    """One input or output of a model. A first size of -1 is the number of rows."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool = False
    max_rows: int = MAX_ROWS

    @classmethod
    def batched(cls, name: str, spec: TensorSpec) -> Self:
        return cls(name, _DATATYPES[spec.dtype], (-1, *spec.shape))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Triton's tools need a dimension beside the batch's, so [N] is stated as [N, 1]."""
        return (-1, 1) if self.shape == (-1,) else self.shape


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    decoupled: bool = False  # A request is one text, with any number of replies.


class Inputs:
    """A request's inputs. Making this checks names, datatypes and shapes, and reads no data."""

    def __init__(self, tensors: Iterable[Tensor], ports: Sequence[Port]) -> None:
        self._ports = {port.name: port for port in ports}
        self._tensors: dict[str, Tensor] = {}
        for tensor in tensors:
            if tensor.name not in self._ports:
                raise InvalidArgument(
                    f"There is no input {brief(tensor.name)}. The model has: {_names(ports)}"
                )
            if tensor.name in self:
                raise InvalidField(tensor.name, "is given twice")
            _check_input(tensor, self._ports[tensor.name])
            self._tensors[tensor.name] = tensor
        for port in ports:
            if not port.optional and port.name not in self:
                raise InvalidField(port.name, "is required")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def rows(self, name: str) -> int:
        return self._tensors[name].shape[0]

    def strings(self, name: str) -> list[bytes]:
        tensor = self._tensors[name]
        if isinstance(data := tensor.read(), bytes | memoryview):
            return _split(name, data, tensor.shape[0])
        _check_count(name, len(data), tensor.shape[0])
        return list[Any](data)

    def texts(self, name: str) -> list[str]:
        elements, texts = self.strings(name), list[str]()
        check_count(name, sum(map(len, elements)), "bytes", MAX_TEXT_BYTES)
        try:
            for each in elements:
                texts.append(each.decode())
        except UnicodeDecodeError as error:
            field = f"{name}[{len(texts)}]" if len(elements) > 1 else name
            raise InvalidField(field, f"is not UTF-8 at byte {error.start}") from None
        return texts

    def array(self, name: str) -> Array:
        """Every value is finite, and in the range of its datatype."""
        tensor = self._tensors[name]
        dtype = np.dtype(_DTYPES[tensor.datatype])
        shape = (tensor.shape[0], *self._ports[name].shape[1:])
        count = math.prod(shape)
        if isinstance(data := tensor.read(), bytes | memoryview):
            if len(data) != count * dtype.itemsize:
                raise InvalidField(
                    name, f"has {len(data)} bytes, and its shape needs {count * dtype.itemsize}"
                )
            is_bool = dtype.kind == "b"
            values = np.frombuffer(data, np.uint8) != 0 if is_bool else np.frombuffer(data, dtype)
        else:
            _check_count(name, len(data), count)
            values = np.empty(count, dtype)
            try:
                with np.errstate(over="ignore"):  # It gives infinity, which is refused below.
                    for at in range(0, count, _SLICE):
                        values[at : at + _SLICE] = data[at : at + _SLICE]
            except OverflowError as error:
                raise InvalidField(name, str(error)[:200]) from None
        values = values.reshape(shape)
        if dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            where = [int(n) for n in np.unravel_index(finite.argmin(), shape)]
            raise InvalidField(name, f"has NaN or infinity at {where}")
        return values


def _check_input(tensor: Tensor, port: Port) -> None:
    if "shared_memory_region" in tensor.parameters:
        raise InvalidField(port.name, "shared memory is not supported")
    if tensor.datatype != port.datatype:
        raise InvalidField(port.name, f"is {brief(tensor.datatype)}, and must be {port.datatype}")
    shape = tuple(tensor.shape[:16])
    if len(port.shape) == 1 and shape[1:] == (1,):
        shape = shape[:1]  # Clients of Triton's batching models send [N, 1] for [N].
    if not shape or shape[1:] != port.shape[1:] or port.shape[0] not in (-1, shape[0]):
        raise InvalidField(port.name, f"has the shape {list(shape)}, and needs {list(port.shape)}")
    check_row_count(port.name, shape[0], port.max_rows)


def _check_count(name: str, count: int, wanted: int) -> None:
    if count != wanted:
        raise InvalidField(name, f"has {count} elements, and its shape needs {wanted}")


def _split(name: str, raw: bytes | memoryview, count: int) -> list[bytes]:
    elements, end = [], 0
    for n in range(count):
        start = end + _LENGTH.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise InvalidField(
                name,
                f"element {n} of {count} ends at byte {end} of {len(raw)}. Each is a "
                "little-endian uint32 length, then its bytes",
            )
        elements.append(bytes(raw[start:end]))
    if end != len(raw):
        raise InvalidField(name, f"has {len(raw) - end} bytes left after its {count} elements")
    return elements


def wanted_outputs(outputs: Sequence[RequestedOutput], ports: Sequence[Port]) -> dict[str, int]:
    """The outputs to send, each with its number of classes, or 0 for the tensor itself."""
    by_name = {port.name: port for port in ports}
    wanted: dict[str, int] = {}
    for output in outputs:
        if (port := by_name.get(output.name)) is None:
            raise InvalidArgument(
                f"There is no output {brief(output.name)}. The model has: {_names(ports)}"
            )
        if "shared_memory_region" in output.parameters:
            raise InvalidField(port.name, "shared memory is not supported")
        classes = 0
        if "classification" in output.parameters:
            classes = output.parameters["classification"]
            if type(classes) is not int or classes < 1 or port.datatype in ("BYTES", "BOOL"):
                raise InvalidField(
                    port.name, "classification needs a positive integer, on a numeric output"
                )
        wanted[port.name] = classes
    return wanted or dict.fromkeys(by_name, 0)


def _names(ports: Iterable[Port]) -> str:
    return ", ".join(port.name for port in ports)


def datatype_of(values: Array) -> str:
    return _DATATYPES[values.dtype.name]


def raw_bytes(values: Array) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    return b"".join([_LENGTH.pack(len(each)) + each for each in map(str.encode, values.flat)])


def add_classes(
    reply: InferReply, name: str, values: Array, classes: int, labels: Sequence[str]
) -> None:
    """The largest values of each row as `value:index:label`, or `value:index` with no labels."""
    scores = values.reshape(len(values), -1).astype(np.float64)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :classes]
    texts = (
        f"{row[n]:f}:{n}:{labels[n]}" if labels else f"{row[n]:f}:{n}"
        for row, indices in zip(scores, best, strict=True)
        for n in indices
    )
    reply.add_strings(name, best.shape, texts)
