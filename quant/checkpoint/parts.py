"""One part of a model as named tensors and a description, and back."""

from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor

from quant.layers import INT4_GROUP, Activation, Int4Codes, Layer, Norm, QuantizedWeight
from quant.models.decoder_config import DecoderConfig
from quant.options import Scheme
from quant.rotation import padded
from quant.source import Source

Description = dict[str, Any]

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def encode(part: Layer | Tensor) -> tuple[Description, dict[str, Tensor]]:
    if isinstance(part, Tensor):
        return {"kind": "tensor", "shape": list(part.shape)}, {"value": part}
    weight, norm = part.weight, part.norm
    tensors: dict[str, Tensor | None] = {"bias": part.bias}
    if norm:
        tensors |= {"norm_weight": norm.weight, "norm_bias": norm.bias}
    if isinstance(weight, Tensor):
        kind, tensors["weight"] = "float", weight
    else:
        tensors |= {"scale": weight.scale, "channel_scale": weight.channel_scale}
        if isinstance(codes := weight.codes, Int4Codes):
            kind = "int4"
            tensors |= {"nibbles": codes.nibbles, "steps": codes.steps, "lows": codes.lows}
        else:
            kind, tensors["codes"] = "int8", codes
    description = {
        "kind": kind,
        "shape": [part.rows, part.in_features],
        "bias": part.bias is not None,
        "norm": norm and {"kind": norm.kind, "eps": norm.eps, "bias": norm.bias is not None},
        "activation": part.activation,
        "gated": part.gated,
        "table": part.table,
    }
    if part.experts > 1:
        description["experts"] = part.experts
    return description, {name: tensor for name, tensor in tensors.items() if tensor is not None}


def decode(
    description: Description, read: Callable[[str], Tensor], scheme: Scheme
) -> Layer | Tensor:
    """The inverse of `encode`. Raises ValueError, KeyError or TypeError if the two disagree."""

    def get(name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> Tensor:
        tensor = read(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}")
        return tensor

    kind = description["kind"]
    if kind == "tensor":
        return get("value", *description["shape"], dtypes=_FLOATS)
    rows, width = description["shape"]
    depth = padded(width)
    weight: Tensor | QuantizedWeight
    codes: Tensor | Int4Codes
    if kind == "float":
        weight, scheme = get("weight", rows, width, dtypes=_FLOATS), "none"
    else:
        if kind == "int8":
            codes = get("codes", rows, depth, dtypes=(torch.int8,))
            scheme = "w8" if scheme == "w8" else "w8a8"
        elif kind == "int4":
            codes = Int4Codes(
                get("nibbles", rows, depth // 2, dtypes=(torch.uint8,)),
                get("steps", rows, depth // INT4_GROUP, dtypes=(torch.uint8,)),
                get("lows", rows, depth // INT4_GROUP, dtypes=(torch.int8,)),
            )
            scheme = "w4a8"
        else:
            raise ValueError(f"the kind {kind!r} is unknown")
        weight = QuantizedWeight(codes, get("scale", rows), get("channel_scale", depth), width)

    if norm := description["norm"]:
        if norm["kind"] not in ("layer", "rms"):
            raise ValueError(f"the norm {norm['kind']!r} is unknown")
        shift = get("norm_bias", width) if norm["bias"] else None
        norm = Norm(norm["kind"], get("norm_weight", width), shift, float(norm["eps"]))
    if (activation := description["activation"]) not in get_args(Activation):
        raise ValueError(f"the activation {activation!r} is unknown")
    bias = get("bias", rows) if description["bias"] else None
    gated, table, experts = (
        description["gated"],
        description["table"],
        description.get("experts", 1),
    )
    return Layer(weight, bias, norm, activation, gated, table, scheme, experts=experts)


def dimensions(source: Source) -> dict[str, int]:
    """The sizes that a model's parts follow from, by its config."""
    config = source.family.read_config(source)
    sizes = {"blocks": config.num_layers, "width": config.width}
    if isinstance(config, DecoderConfig):
        shape = config.blocks[0].attention
        if experts := sum(block.experts.count for block in config.blocks if block.experts):
            sizes["experts"] = experts
        return sizes | {
            "hidden": config.blocks[0].hidden,
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "vocabulary": config.vocab_size,
            "tables": 1 if config.tied else 2,
            "learned_positions": config.max_positions if config.learned_positions else 0,
        }
    return sizes | {
        "hidden": config.hidden,
        "heads": config.heads,
        "patch": config.patch,
        "patch_rows": config.grid[0],
        "patch_columns": config.grid[1],
        "lead_tokens": config.lead_tokens,
        "classes": len(config.labels),
    }
