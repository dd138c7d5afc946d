"""Inference requests and replies over REST: tensors as JSON, as binary data, or as flat fields."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import orjson
from aiohttp import web
from pydantic import Field, StrictInt
from pydantic_core import to_json

from serve.engines.messages import Array
from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.frontend.http.replies import JSON_GROWTH, Json, json_array
from serve.frontend.oip.messages import (
    VERSION,
    Data,
    InferReply,
    InferRequest,
    RequestedOutput,
    Tensor,
)
from serve.frontend.oip.tensors import Port, datatype_of, raw_bytes
from serve.tasks.validation import Fields, InvalidField, brief, weighed_json

# The bytes of JSON at the start of a body. Binary tensors follow, in the order of that JSON.
HEADER_LENGTH = "Inference-Header-Content-Length"


def split_body(header_length: str | None, body: bytes | bytearray) -> tuple[Json, memoryview, int]:
    """The JSON, the binary data, and the bytes that they take in memory."""
    end = len(body)
    if header_length is not None:
        is_number = header_length.isascii() and header_length.isdigit() and len(header_length) < 20
        if not is_number or (end := int(header_length)) > len(body):
            raise InvalidField(
                HEADER_LENGTH, f"is {brief(header_length)}, and the body has {len(body)} bytes"
            )
    view = memoryview(body)
    fields, size = weighed_json("body", bytes(view[:end]))
    binary = view[end:] if end < len(body) else memoryview(b"")  # A view keeps all of the body.
    return fields, binary, size + (len(body) + len(binary) if binary else 0)


class _Input(Fields):
    name: str
    datatype: str
    shape: list[StrictInt] = Field(fail_fast=True)
    parameters: Json = Field(default_factory=dict)
    data: Any = None


class _Output(Fields):
    name: str
    parameters: Json = Field(default_factory=dict)


class InferBody(Fields):
    id: str = ""
    inputs: list[_Input] = Field(fail_fast=True)
    outputs: list[_Output] = Field([], fail_fast=True)
    parameters: Json = Field(default_factory=dict)
    # KServe's client repeats what the path says.
    model_name: Any = None
    model_version: Any = None

    def request(self, binary: memoryview) -> InferRequest:
        outputs = [RequestedOutput(each.name, each.parameters) for each in self.outputs]
        parameters = {k: v for k, v in self.parameters.items() if k != "binary_data_output"}
        return InferRequest(self._tensors(binary), outputs, parameters)

    def wants_binary(self, output: str) -> bool:
        given = next((each.parameters for each in self.outputs if each.name == output), {})
        return bool(given.get("binary_data", self.parameters.get("binary_data_output")))

    def _tensors(self, binary: memoryview) -> Iterator[Tensor]:
        for each in self.inputs:
            if (size := each.parameters.get("binary_data_size")) is None:
                read = partial(_elements, each.name, each.datatype, each.shape, each.data)
                yield Tensor(each.name, each.datatype, each.shape, each.parameters, read)
                continue
            if each.data is not None:
                raise InvalidArgument(f"{brief(each.name)} has both data and binary_data_size")
            if type(size) is not int or not 0 <= size <= len(binary):
                raise InvalidArgument(
                    f"{brief(each.name)} has the binary_data_size {brief(size)}, and {len(binary)} "
                    f"bytes are left after the JSON, whose length is {HEADER_LENGTH}"
                )
            raw, binary = binary[:size], binary[size:]
            yield Tensor(each.name, each.datatype, each.shape, each.parameters, raw.toreadonly)
        if binary:
            raise InvalidArgument(f"The body has {len(binary)} bytes that belong to no input")


def _elements(name: str, datatype: str, shape: Sequence[int], data: Any) -> Data:
    """`data` is flat, or nested as the shape says."""
    if not isinstance(data, list):
        raise InvalidField(name, "needs an array in data, or the parameter binary_data_size")
    for size in shape[1:]:
        if data and isinstance(data[0], list):
            if not all(isinstance(row, list) and len(row) == size for row in data):
                raise InvalidField(name, f"is not nested as its shape is, {brief(shape)}")
            data = list(chain.from_iterable(data))
    kinds: dict[str, set[type]] = {"BO": {bool}, "BY": {str}, "FP": {int, float}}
    if not set(map(type, data)) <= (allowed := kinds.get(datatype[:2], {int})):
        wrong = next(each for each in data if type(each) not in allowed)
        raise InvalidField(name, f"is {datatype}, and has the element {brief(wrong)}")
    return [each.encode() for each in data] if datatype == "BYTES" else data


async def write_reply(call: Call, body: InferBody, reply: InferReply) -> web.Response:
    binary = set(filter(body.wants_binary, reply.outputs))
    only_binary = len(binary) == len(reply.outputs)
    if not only_binary:
        call.reserve(size=JSON_GROWTH * reply.size, what="its outputs as JSON")

    def write() -> web.Response:
        outputs, raws = [], []
        for name, values in reply.outputs.items():
            output: Json = {"name": name, "datatype": datatype_of(values), "shape": values.shape}
            if name in binary:
                raws.append(raw_bytes(values))
                output["parameters"] = {"binary_data_size": len(raws[-1])}
            else:
                output["data"] = json_array(values.ravel())
            outputs.append(output)
        text = orjson.dumps(_head(call) | {"parameters": reply.parameters, "outputs": outputs})
        if not raws:
            return web.Response(body=text, content_type="application/json")
        return web.Response(body=b"".join([text, *raws]), headers={HEADER_LENGTH: str(len(text))})

    return await call.offload(write, reply.size, only_copies=only_binary and reply.is_numeric)


def read_flat(fields: Json, ports: Sequence[Port], stream: bool) -> InferRequest:
    """Triton's generate extension. A field is the input of its name, or else a parameter."""
    given = {name: value for name, value in fields.items() if value is not None}
    if not isinstance(given.pop("id", ""), str):
        raise InvalidField("id", "must be a string")
    if not isinstance(nested := given.pop("parameters", {}), dict):
        raise InvalidField("parameters", f"must be an object, not {brief(nested)}")
    given = {name: value for name, value in nested.items() if value is not None} | given
    if any(port.name == "stream" for port in ports):
        given.setdefault("stream", stream)
    inputs = [_flat_tensor(port, given.pop(port.name)) for port in ports if port.name in given]
    return InferRequest(inputs, (), given)


def _flat_tensor(port: Port, value: Any) -> Tensor:
    if port.name == "sampling_parameters" and isinstance(value, dict):
        value = to_json(value).decode()
    data = value if isinstance(value, list) else [value]
    shape: list[int] = []
    level: Any = data
    while isinstance(level, list) and len(shape) <= len(port.shape):
        shape.append(len(level))
        level = level[0] if level else None
    read = partial(_elements, port.name, port.datatype, shape, data)
    return Tensor(port.name, port.datatype, shape, {}, read)


async def write_flat(call: Call, reply: InferReply) -> bytes:
    """Each output is a field: its only element, or else all of them in row-major order."""

    def flat(values: Array) -> Any:
        return values.item() if values.size == 1 else json_array(values.ravel())

    def write() -> bytes:
        outputs = {name: flat(values) for name, values in reply.outputs.items()}
        return orjson.dumps(_head(call) | outputs | reply.parameters)

    return await call.offload(write, reply.size)


def _head(call: Call) -> Json:
    return {"model_name": call.model_name, "model_version": VERSION, "id": call.id}
