"""The encode engine's tasks over the Open Inference Protocol, which gives all their outputs."""

from functools import partial
from itertools import cycle

import numpy as np

from quant.inputs.images import is_image
from serve.engines.cards import (
    Card,
    Classify,
    Embed,
    EncoderInput,
    ImageInput,
    Rerank,
    TensorInput,
)
from serve.engines.messages import Array
from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.frontend.oip import tensors
from serve.frontend.oip.messages import InferReply, InferRequest
from serve.frontend.oip.pictures import read_pictures
from serve.frontend.oip.tensors import Port, Signature
from serve.frontend.text_fields import TextFields
from serve.tasks.classify import PREDICTION_BYTES, class_scores
from serve.tasks.embed import check_dimensions, shaped
from serve.tasks.infer import infer
from serve.tasks.inputs import MAX_TEXTS, Inputs, Items, Pair, Tensors, TextOptions
from serve.tasks.labels import MAX_LABELS, zero_shot_head
from serve.tasks.validation import InvalidField


class _Parameters(TextFields):
    normalize: bool = False
    dimensions: int | None = None
    hypothesis_template: str | None = None


def parameter_names(card: Card) -> list[str]:
    """The request parameters that have an effect."""
    return [
        *(TextFields.model_fields if EncoderInput in card else ()),
        *(("normalize", "dimensions") if Embed in card else ()),
        *(("hypothesis_template",) if _is_zero_shot(card) else ()),
    ]


def signature(card: Card) -> Signature:
    inputs: list[Port] = []
    outputs = [Port.batched(output.name, output.spec) for output in card.outputs]
    if image := card.get(ImageInput):
        pixels = (-1, 3, image.preprocessing.height, image.preprocessing.width)
        inputs.append(Port("image", "BYTES", (-1,), optional=True))
        inputs.append(Port("pixel_values", "FP32", pixels, optional=True))
    if EncoderInput in card:
        inputs.append(Port("text", "BYTES", (-1,), optional=bool(image), max_rows=MAX_TEXTS))
        if not image:
            only_pairs = card.task_names == (Rerank.name,)
            inputs.append(Port("text_pair", "BYTES", (-1,), not only_pairs, MAX_TEXTS))
    if _is_zero_shot(card):
        inputs.append(Port("labels", "BYTES", (-1,), optional=True, max_rows=MAX_LABELS))
        outputs.append(Port("logits", "FP32", (-1, -1)))
    if given := card.get(TensorInput):
        inputs += map(Port.batched, _names(given), given.specs)
    return Signature(tuple(inputs), tuple(outputs))


async def encode(
    call: Call,
    request: InferRequest,
    inputs: tensors.Inputs,
    wanted: dict[str, int],
    ignored: list[str],
) -> InferReply:
    """An input that is passed over is added to `ignored`."""
    card = call.card
    known = request.parameters.keys() & parameter_names(card)
    parameters = _Parameters.parse({name: request.parameters[name] for name in known})
    if Embed in card:
        check_dimensions(card[Embed], parameters.dimensions)
    for output, input in _needs(card).items():
        if output in wanted and input not in inputs:
            if request.outputs:
                raise InvalidField(input, f"is required for the output {output}")
            del wanted[output]
    chosen = await _choose(call, inputs, parameters.text_options(), ignored)
    labels = {output.name: output.labels for output in card.outputs}

    if _is_zero_shot(card) and "logits" in wanted:
        names = labels["logits"] = tuple(await _texts(call, inputs, "labels"))
        size = chosen.num_rows * (
            8 * len(names) + PREDICTION_BYTES * min(wanted["logits"], len(names))
        )
        call.reserve(size=size, what="its logits")
        head = await zero_shot_head(call, names, parameters.hypothesis_template)
        arrays = await infer(call, chosen, {"embedding": wanted.get("embedding", 0)})
        embeddings = arrays["embedding"]
        size = embeddings.size * len(names)
        arrays["logits"] = await call.offload(lambda: np.array([*map(head, embeddings)]), size)
    else:
        arrays = await infer(call, chosen, wanted)

    def write() -> InferReply:
        reply = InferReply()
        for name, classes in wanted.items():
            values = _finished(card, name, arrays[name], parameters)
            if classes:
                tensors.add_classes(reply, name, values, classes, labels[name])
            else:
                reply.add_array(name, values)
        return reply

    size = sum(values.nbytes for values in arrays.values())
    return await call.offload(write, size, only_copies=not any(wanted.values()))


def _is_zero_shot(card: Card) -> bool:
    return Classify in card and card[Classify].zero_shot is not None


def _needs(card: Card) -> dict[str, str]:
    """The outputs that come only with a certain input."""
    return {"logits": "labels"} if _is_zero_shot(card) else {"score": "text_pair"}


def _names(given: TensorInput) -> list[str]:
    return [f"input_{n}" for n in range(len(given.specs))]


async def _choose(
    call: Call, inputs: tensors.Inputs, options: TextOptions, ignored: list[str]
) -> Inputs:
    if given := call.card.get(TensorInput):
        return Tensors(_names(given), max(map(inputs.rows, _names(given))), inputs.array)
    files = await read_pictures(call, inputs)
    forms = [name for name in ("image", "pixel_values", "text") if name in inputs]
    if files and "pixel_values" in inputs and not any(map(is_image, files)):
        # perf_analyzer fills every input, and this one with letters.
        ignored.append("input 'image', which holds no picture")
        forms.remove("image")
    if len(forms) != 1:
        others = ", pixel_values and text" if EncoderInput in call.card else " and pixel_values"
        raise InvalidArgument(f"Give exactly one of the inputs image{others}")
    if forms == ["image"]:
        return Items("image", files)
    if forms == ["pixel_values"]:
        return Tensors(forms, inputs.rows("pixel_values"), inputs.array)
    texts = await _texts(call, inputs, "text")
    if "text_pair" not in inputs:
        return Items("text", texts, options)
    seconds = await _texts(call, inputs, "text_pair")
    if len(texts) not in (1, len(seconds)):
        raise InvalidField(
            "text", f"has {len(texts)} rows, and needs 1 or text_pair's {len(seconds)}"
        )
    return Items("text_pair", list(map(Pair, cycle(texts), seconds)), options)


async def _texts(call: Call, inputs: tensors.Inputs, name: str) -> list[str]:
    texts = await call.offload(partial(inputs.texts, name), call.size, only_copies=True)
    # One wide character makes Python store a whole string in four bytes each.
    call.reserve(size=sum(len(t) * (1 if t.isascii() else 4) for t in texts), what=name)
    return texts


def _finished(card: Card, name: str, values: Array, parameters: _Parameters) -> Array:
    if name == "embedding":
        return shaped(card[Embed], values, parameters.normalize, parameters.dimensions)
    return class_scores(values, card[Rerank].scores) if name == "score" else values
