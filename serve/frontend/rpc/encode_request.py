"""Reads the requests of Classify, Embed and Rerank into the terms of the tasks."""

from typing import Any, cast, get_args

from quant.inputs.tokenizer import Side
from serve.engines.cards import EncoderInput
from serve.frontend.call import Call
from serve.frontend.rpc.fields import one_of, only_given, optional, read_values
from serve.stubs import warmserve_pb2 as pb
from serve.tasks.inputs import MAX_ROWS, MAX_TEXTS, Item, Items, Pair, TextOptions, check_row_count


async def read_items(call: Call, request: pb.ClassifyRequest | pb.EmbedRequest) -> Items:
    expected = "texts" if EncoderInput in call.card else "images"
    field = only_given(request, "images", "texts", "inputs") or expected
    values, options = getattr(request, field), read_text_options(request.text_options)
    if field == "inputs":
        check_row_count(field, len(values), MAX_TEXTS)
        named = ((f"inputs[{n}]", each) for n, each in enumerate(request.inputs))
        values = list(map(_item, (await read_values(call, field, named, MAX_ROWS)).values()))
    return Items(field, values, options)


def read_text_options(options: pb.TextOptions, max_tokens_per_doc: int = 0) -> TextOptions:
    side = one_of("truncation_direction", options.truncation_direction.lower(), get_args(Side))
    return TextOptions(
        truncate=optional(options, "truncate") is not False,
        max_tokens=optional(options, "truncate_prompt_tokens"),
        direction=cast(Side | None, side),
        prompt_name=optional(options, "prompt_name"),
        max_second_tokens=max_tokens_per_doc or None,
    )


def _item(value: Any) -> Item:
    if isinstance(value, pb.TextPair):
        return Pair(value.first, value.second)
    return value.ids if isinstance(value, pb.TokenIds) else value
