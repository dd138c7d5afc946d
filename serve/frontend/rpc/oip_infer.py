"""One inference request of the Open Inference Protocol, for each kind of model."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

import numpy as np

from serve.engines.messages import Row, TextCard, VisionCard
from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.frontend.rpc import tensors
from serve.frontend.sampling import SamplingFields, SamplingParameters
from serve.frontend.text import Delta, Generation, tokenize
from serve.frontend.validation import InvalidField, json_object
from serve.stubs import open_inference_pb2 as pb

# A new version replaces the old under the same name, so clients always see this one.
VERSION = "1"
# A request this small is read sooner than it is handed to a thread.
_INLINE_BYTES = 16 << 10

SendPart = Callable[[pb.ModelInferResponse], Awaitable[None]]


async def infer(
    call: Call, request: pb.ModelInferRequest, send_part: SendPart | None = None
) -> pb.ModelInferResponse:
    """The last reply. A text that asks to be streamed sends its earlier ones to `send_part`."""
    card = call.model.card
    ports = tensors.signature(card)
    inputs = tensors.Inputs(request, ports.inputs)
    wanted = tensors.wanted_outputs(request, ports.outputs)
    if isinstance(card, TextCard):
        reply = await _text(call, request, inputs, wanted, send_part)
    elif isinstance(card, VisionCard):
        rows = await _vision(call, inputs)
        reply = _batch_reply(call, rows, ["logits", "embedding"], wanted, card.labels)
    else:
        names = [port.name for port in ports.inputs]
        rows = await _run_tensors(call, inputs, names)
        reply = _batch_reply(call, rows, [port.name for port in ports.outputs], wanted, ())
    reply.parameters["queue_seconds"].double_param = call.timing.queue
    reply.parameters["compute_seconds"].double_param = call.timing.compute
    reply.parameters["batch_size"].int64_param = call.timing.batch_size
    return reply


def _reply(call: Call) -> pb.ModelInferResponse:
    return pb.ModelInferResponse(model_name=call.model.name, model_version=VERSION, id=call.id)


async def _vision(call: Call, inputs: tensors.Inputs) -> list[Row]:
    if ("image" in inputs) == ("pixel_values" in inputs):
        raise InvalidArgument("Give exactly one of the inputs image and pixel_values")
    if "image" in inputs:
        return await call.run_images("image", inputs.strings("image"))
    return await _run_tensors(call, inputs, ["pixel_values"])


async def _run_tensors(call: Call, inputs: tensors.Inputs, names: list[str]) -> list[Row]:
    read = partial(_rows, inputs, names)
    return await call.run(read() if call.size <= _INLINE_BYTES else await call.decode(read))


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
    reply = _reply(call)
    for name, classes in wanted.items():
        column = names.index(name)
        values = np.stack([row[column] for row in rows])
        if classes:
            tensors.add_classes(reply, name, values, classes, labels if name == "logits" else ())
        else:
            tensors.add_array(reply, name, values)
    return reply


async def _text(
    call: Call,
    request: pb.ModelInferRequest,
    inputs: tensors.Inputs,
    wanted: dict[str, int],
    send_part: SendPart | None,
) -> pb.ModelInferResponse:
    try:
        prompt = inputs.strings("text_input")[0].decode()
    except UnicodeDecodeError as error:
        raise InvalidField("text_input", f"is not UTF-8 at byte {error.start}") from None
    if not _flag(inputs, "stream", default=False):
        send_part = None
    exclude_prompt = _flag(inputs, "exclude_input_in_output", default=send_part is not None)
    opening = "" if exclude_prompt else prompt
    parameters = _sampling(request, inputs)
    generation = Generation(call, await tokenize(call, "text_input", prompt), parameters)

    def reply_with(delta: Delta) -> pb.ModelInferResponse:
        nonlocal opening
        reply = _reply(call)
        texts = {"text_output": opening + delta.text, "finish_reason": delta.finish_reason or ""}
        opening = ""
        for name in wanted:
            tensors.add_strings(reply, name, (1,), (texts[name],))
        reply.parameters["token_count"].int64_param = len(delta.tokens)
        return reply

    if send_part is None:
        delta = await generation.whole()
    else:
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                if not delta.finish_reason:
                    await send_part(reply_with(delta))
    last = reply_with(delta)
    last.parameters["prompt_tokens"].int64_param = len(generation.prompt)
    last.parameters["generated_tokens"].int64_param = generation.generated_tokens
    return last


def _flag(inputs: tensors.Inputs, name: str, default: bool) -> bool:
    return bool(inputs.array(name)[0]) if name in inputs else default


def _sampling(request: pb.ModelInferRequest, inputs: tensors.Inputs) -> SamplingParameters:
    """From the `sampling_parameters` input, over any that are among the request's parameters."""
    given = {
        name: getattr(parameter, kind)
        for name, parameter in request.parameters.items()
        if name in SamplingFields.model_fields
        and (kind := parameter.WhichOneof("parameter_choice"))
    }
    if "sampling_parameters" in inputs:
        given |= json_object(
            "sampling_parameters", inputs.strings("sampling_parameters")[0] or "{}"
        )
    return SamplingParameters.model_construct(**dict(SamplingFields.parse(given)))
