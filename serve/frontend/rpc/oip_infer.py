"""One inference request of the Open Inference Protocol, for each kind of model."""

import logging
import math
from collections.abc import Collection
from functools import lru_cache, partial

import numpy as np

from quant.inputs.images import is_image
from serve.engines.messages import Row, TextCard, VisionCard
from serve.errors import InvalidArgument
from serve.frontend.call import PREDICTION_BYTES, Call
from serve.frontend.rpc import oip_text, tensors
from serve.frontend.validation import InvalidField, brief
from serve.stubs import open_inference_pb2 as pb

# Triton's clients send this one by themselves, and a last reply is always marked here.
_HARMLESS = {"triton_enable_empty_final_response"}
_MAX_WARNINGS = 100

log = logging.getLogger(__name__)


async def infer(
    call: Call, request: pb.ModelInferRequest, send_part: oip_text.SendPart | None = None
) -> pb.ModelInferResponse:
    """The last reply. A text that asks to be streamed sends its earlier ones to `send_part`."""
    card = call.model.card
    ports = tensors.signature(card)
    inputs = tensors.Inputs(request, ports.inputs)
    wanted = tensors.wanted_outputs(request, ports.outputs)
    ignored = _unknown(request, oip_text.PARAMETERS if isinstance(card, TextCard) else ())
    if isinstance(card, TextCard):
        reply = await oip_text.generate(call, request, inputs, list(wanted), send_part)
    else:
        size = inputs.rows * sum(_row_bytes(port, wanted.get(port.name)) for port in ports.outputs)
        call.reserve(size=size, what="its outputs")
        if isinstance(card, VisionCard):
            rows = await _vision(call, inputs, ignored)
            names, labels = ["logits", "embedding"], card.labels
        else:
            rows = await _run_tensors(call, inputs, [port.name for port in ports.inputs])
            names, labels = [port.name for port in ports.outputs], ()
        write = partial(_batch_reply, call, rows, names, wanted, labels)
        reply = await call.offload(write, size, only_copies=not any(wanted.values()))
    if ignored:
        warning = f"Not supported, and ignored: {', '.join(ignored)}"
        reply.parameters["warning"].string_param = warning
        _warn_once(call.model.name, warning)
    reply.parameters["queue_seconds"].double_param = call.timing.queue
    reply.parameters["compute_seconds"].double_param = call.timing.compute
    reply.parameters["batch_size"].int64_param = call.timing.batch_size
    return reply


def _unknown(request: pb.ModelInferRequest, known: Collection[str]) -> list[str]:
    """Triton passes any parameter on to a model, so clients expect none to be refused."""
    names = sorted(set(request.parameters).difference(known, _HARMLESS))
    more = [f"{len(names) - 8} more"] if len(names) > 8 else []
    return [f"parameter {brief(name)}" for name in names[:8]] + more


@lru_cache(_MAX_WARNINGS)
def _warn_once(model: str, warning: str) -> None:
    if _warn_once.cache_info().currsize < _MAX_WARNINGS:  # Or a client could fill the log.
        log.warning("Open Inference Protocol: %s", warning, extra={"model": model})


def _row_bytes(port: tensors.Port, classes: int | None) -> int:
    """An output's row, its copy in the reply, and any classes that are made of it."""
    values = math.prod(port.shape[1:])
    return 2 * values * port.itemsize + min(classes or 0, values) * PREDICTION_BYTES


async def _vision(call: Call, inputs: tensors.Inputs, ignored: list[str]) -> list[Row]:
    files = []
    if "image" in inputs:
        files = await call.offload(partial(inputs.strings, "image"), call.size, only_copies=True)
    if files and "pixel_values" in inputs and not any(map(is_image, files)):
        # perf_analyzer fills every input, and this one with letters.
        ignored.append("input 'image', which holds no picture")
        files = []
    if bool(files) == ("pixel_values" in inputs):
        raise InvalidArgument("Give exactly one of the inputs image and pixel_values")
    if files:
        return await call.run_images("image", files)
    return await _run_tensors(call, inputs, ["pixel_values"])


async def _run_tensors(call: Call, inputs: tensors.Inputs, names: list[str]) -> list[Row]:
    with call.decoding():
        rows = await call.offload(partial(_rows, inputs, names), call.size)
    return await call.run(rows)


def _rows(inputs: tensors.Inputs, names: list[str]) -> list[Row]:
    arrays = [inputs.array(name) for name in names]
    count = len(arrays[0])
    for name, array in zip(names, arrays, strict=True):
        if len(array) != count:
            raise InvalidField(name, f"has {len(array)} rows, and {names[0]} has {count}")
    # The ellipsis keeps a row of one number an array.
    return [tuple(array[n, ...] for array in arrays) for n in range(count)]


def _batch_reply(
    call: Call, rows: list[Row], names: list[str], wanted: dict[str, int], labels: tuple[str, ...]
) -> pb.ModelInferResponse:
    reply = tensors.new_reply(call)
    for name, classes in wanted.items():
        column = names.index(name)
        values = np.stack([row[column] for row in rows])
        if classes:
            tensors.add_classes(reply, name, values, classes, labels if name == "logits" else ())
        else:
            tensors.add_array(reply, name, values)
    return reply
