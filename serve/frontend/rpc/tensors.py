"""The tensors of the Open Inference Protocol: stating, reading and writing them."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from serve.engines.cards import TensorSpec
from serve.engines.messages import Array
from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.stubs import open_inference_pb2 as pb
from serve.tasks.inputs import check_row_count
from serve.tasks.validation import InvalidField, brief

# A new version replaces the old under the same name, so clients always see this one.
VERSION = "1"

# Each datatype's numpy name, and its field of InferTensorContents.
_NUMERIC = {
    "BOOL": ("bool", "bool_contents"),
    "INT8": ("int8", "int_contents"),
    "INT16": ("int16", "int_contents"),
    "INT32": ("int32", "int_contents"),
    "INT64": ("int64", "int64_contents"),
    "UINT8": ("uint8", "uint_contents"),
    "UINT16": ("uint16", "uint_contents"),
    "UINT32": ("uint32", "uint_contents"),
    "UINT64": ("uint64", "uint64_contents"),
    "FP16": ("float16", None),
    "FP32": ("float32", "fp32_contents"),
    "FP64": ("float64", "fp64_contents"),
}
_DATATYPES = {dtype: datatype for datatype, (dtype, _) in _NUMERIC.items()}
_LENGTH = struct.Struct("<I")
# Typed contents are read this many at a time, since each read holds the GIL.
_SLICE = 1 << 16


@dataclass(frozen=True)
class Port:
    """One input or output of a model. A first size of -1 is the number of rows."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool = False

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

    def __init__(self, request: pb.ModelInferRequest, ports: Sequence[Port]) -> None:
        self._request = request
        self._ports = {port.name: port for port in ports}
        self._positions: dict[str, int] = {}
        raw = len(request.raw_input_contents)
        if raw and raw != len(request.inputs):
            raise InvalidField(
                "raw_input_contents", f"has {raw} items for {len(request.inputs)} inputs"
            )
        for position, tensor in enumerate(request.inputs):
            if tensor.name not in self._ports:
                raise InvalidArgument(
                    f"There is no input {brief(tensor.name)}. The model has: {_names(ports)}"
                )
            if tensor.name in self._positions:
                raise InvalidField(tensor.name, "is given twice")
            if raw and tensor.HasField("contents"):
                raise InvalidField(tensor.name, "has both contents and raw_input_contents")
            _check_input(tensor, self._ports[tensor.name])
            self._positions[tensor.name] = position
        for port in ports:
            if not port.optional and port.name not in self:
                raise InvalidField(port.name, "is required")

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    @property
    def rows(self) -> int:
        return max((tensor.shape[0] for tensor in self._request.inputs), default=0)

    def strings(self, name: str) -> list[bytes]:
        tensor, raw = self._data(name)
        count = tensor.shape[0]
        if raw is not None:
            return _split(name, raw, count)
        _check_count(name, len(tensor.contents.bytes_contents), count)
        return list(tensor.contents.bytes_contents)

    def array(self, name: str) -> Array:
        """Every value is finite, and in the range of its datatype."""
        tensor, raw = self._data(name)
        dtype_name, field = _NUMERIC[tensor.datatype]
        dtype = np.dtype(dtype_name)
        shape = (tensor.shape[0], *self._ports[name].shape[1:])
        count = math.prod(shape)
        if raw is not None:
            if len(raw) != count * dtype.itemsize:
                raise InvalidField(
                    name, f"has {len(raw)} bytes, and its shape needs {count * dtype.itemsize}"
                )
            is_bool = dtype_name == "bool"
            values = np.frombuffer(raw, np.uint8) != 0 if is_bool else np.frombuffer(raw, dtype)
        elif field is None:
            raise InvalidField(name, f"{tensor.datatype} travels only in raw_input_contents")
        else:
            contents = getattr(tensor.contents, field)
            _check_count(name, len(contents), count)
            values = np.empty(count, dtype)
            try:
                for at in range(0, count, _SLICE):
                    values[at : at + _SLICE] = contents[at : at + _SLICE]
            except OverflowError as error:
                raise InvalidField(name, str(error)) from None
        values = values.reshape(shape)
        if dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            where = [int(n) for n in np.unravel_index(finite.argmin(), shape)]
            raise InvalidField(name, f"has NaN or infinity at {where}")
        return values

    def _data(self, name: str) -> tuple[pb.ModelInferRequest.InferInputTensor, bytes | None]:
        position, raw = self._positions[name], self._request.raw_input_contents
        return self._request.inputs[position], raw[position] if raw else None


def _check_input(tensor: pb.ModelInferRequest.InferInputTensor, port: Port) -> None:
    if "shared_memory_region" in tensor.parameters:
        raise InvalidField(port.name, "shared memory is not supported")
    if tensor.datatype != port.datatype:
        raise InvalidField(port.name, f"is {brief(tensor.datatype)}, and must be {port.datatype}")
    shape = tuple(tensor.shape[:16])
    if len(port.shape) == 1 and shape[1:] == (1,):
        shape = shape[:1]  # Clients of Triton's batching models send [N, 1] for [N].
    if not shape or shape[1:] != port.shape[1:] or port.shape[0] not in (-1, shape[0]):
        raise InvalidField(port.name, f"has the shape {list(shape)}, and needs {list(port.shape)}")
    check_row_count(port.name, shape[0])


def _check_count(name: str, count: int, wanted: int) -> None:
    if count != wanted:
        raise InvalidField(name, f"has {count} elements, and its shape needs {wanted}")


def _split(name: str, raw: bytes, count: int) -> list[bytes]:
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
        elements.append(raw[start:end])
    if end != len(raw):
        raise InvalidField(name, f"has {len(raw) - end} bytes left after its {count} elements")
    return elements


def wanted_outputs(request: pb.ModelInferRequest, ports: Sequence[Port]) -> dict[str, int]:
    """The outputs to send, each with its number of classes, or 0 for the tensor itself."""
    by_name = {port.name: port for port in ports}
    wanted: dict[str, int] = {}
    for output in request.outputs:
        if (port := by_name.get(output.name)) is None:
            raise InvalidArgument(
                f"There is no output {brief(output.name)}. The model has: {_names(ports)}"
            )
        if "shared_memory_region" in output.parameters:
            raise InvalidField(port.name, "shared memory is not supported")
        classes = 0
        if "classification" in output.parameters:
            parameter = output.parameters["classification"]
            classes = parameter.int64_param or parameter.uint64_param
            if classes < 1 or port.datatype in ("BYTES", "BOOL"):
                raise InvalidField(
                    port.name, "classification needs a positive integer, on a numeric output"
                )
        wanted[port.name] = classes
    return wanted or dict.fromkeys(by_name, 0)


def _names(ports: Iterable[Port]) -> str:
    return ", ".join(port.name for port in ports)


def new_reply(call: Call) -> pb.ModelInferResponse:
    return pb.ModelInferResponse(model_name=call.model_name, model_version=VERSION, id=call.id)


def add_array(reply: pb.ModelInferResponse, name: str, values: Array) -> None:
    reply.outputs.add(name=name, datatype=_DATATYPES[values.dtype.name], shape=values.shape)
    reply.raw_output_contents.append(values.tobytes())


def add_strings(
    reply: pb.ModelInferResponse, name: str, shape: Sequence[int], texts: Iterable[str]
) -> None:
    reply.outputs.add(name=name, datatype="BYTES", shape=shape)
    elements = [text.encode() for text in texts]
    reply.raw_output_contents.append(b"".join([_LENGTH.pack(len(e)) + e for e in elements]))


def add_classes(
    reply: pb.ModelInferResponse, name: str, values: Array, classes: int, labels: Sequence[str]
) -> None:
    """The largest values of each row as `value:index:label`, or `value:index` with no labels."""
    scores = values.reshape(len(values), -1).astype(np.float64)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :classes]
    texts = (
        f"{row[n]:f}:{n}:{labels[n]}" if labels else f"{row[n]:f}:{n}"
        for row, indices in zip(scores, best, strict=True)
        for n in indices
    )
    add_strings(reply, name, best.shape, texts)
