"""The encode engine's tasks over the Open Inference Protocol, which gives all their outputs."""

from collections.abc import Iterator
from functools import partial

from quant.inputs.images import is_image
from serve.engines.cards import Card, ImageInput, Output, TensorInput
from serve.engines.messages import Array
from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.frontend.oip import tensors
from serve.frontend.oip.messages import InferReply
from serve.frontend.oip.tensors import Port, Signature
from serve.tasks.infer import infer
from serve.tasks.inputs import Inputs, Items, Tensors


def signature(card: Card) -> Signature:
    inputs: list[Port] = []
    if image := card.get(ImageInput):
        pixels = (-1, 3, image.preprocessing.height, image.preprocessing.width)
        inputs.append(Port("image", "BYTES", (-1,), optional=True))
        inputs.append(Port("pixel_values", "FP32", pixels, optional=True))
    if given := card.get(TensorInput):
        inputs += map(Port.batched, _names(given), given.specs)
    outputs = (Port.batched(output.name, output.spec) for output in card.outputs)
    return Signature(tuple(inputs), tuple(outputs))


async def encode(
    call: Call, inputs: tensors.Inputs, wanted: dict[str, int], ignored: list[str]
) -> InferReply:
    """An input that is passed over is added to `ignored`."""
    chosen: Inputs
    if given := call.card.get(TensorInput):
        chosen = Tensors(_names(given), inputs.rows, inputs.array)
    else:
        chosen = await _pictures(call, inputs, ignored)
    return await infer(call, chosen, wanted, partial(_reply, wanted))


def _names(given: TensorInput) -> list[str]:
    return [f"input_{n}" for n in range(len(given.specs))]


async def _pictures(call: Call, inputs: tensors.Inputs, ignored: list[str]) -> Inputs:
    files = []
    if "image" in inputs:
        files = await call.offload(partial(inputs.strings, "image"), call.size, only_copies=True)
    if files and "pixel_values" in inputs and not any(map(is_image, files)):
        # perf_analyzer fills every input, and this one with letters.
        ignored.append("input 'image', which holds no picture")
        files = []
    if bool(files) == ("pixel_values" in inputs):
        raise InvalidArgument("Give exactly one of the inputs image and pixel_values")
    return Items("image", files) if files else Tensors(["pixel_values"], inputs.rows, inputs.array)


def _reply(wanted: dict[str, int], results: Iterator[tuple[Output, Array]]) -> InferReply:
    reply = InferReply()
    for output, values in results:
        if classes := wanted[output.name]:
            tensors.add_classes(reply, output.name, values, classes, output.labels)
        else:
            reply.add_array(output.name, values)
    return reply
