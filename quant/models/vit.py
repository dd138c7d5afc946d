"""ViT and DeiT checkpoints, and what DINOv2's have in common with them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.errors import ModelError
from quant.images import Preprocessing
from quant.layers import Layer
from quant.models.parts import BlockRecipe, ConfigReader, Recipe, for_each_block
from quant.models.vision import VisionConfig
from quant.source import Source
from quant.weights import Weights


def read_config(source: Source) -> VisionConfig:
    reader = ConfigReader(source)
    with_teacher = any("WithTeacher" in name for name in reader.get("architectures", [""]))
    return VisionConfig(
        **shared_config(source, patch=16),
        hidden=reader.size("intermediate_size", 3072),
        activation=reader.activation("hidden_act", "gelu"),
        eps=reader.number("layer_norm_eps", 1e-12),
        lead_tokens=2 if reader.model_type == "deit" else 1,
        classifier_input="lead" if with_teacher else "cls",
    )


def shared_config(source: Source, patch: int) -> dict[str, Any]:
    reader = ConfigReader(source)
    reader.require_task("Model", "ForImageClassification", "WithTeacher")
    reader.require("num_channels", 3)
    preprocessor = source.json("preprocessor_config.json")
    if preprocessor is None:
        raise ModelError(
            f"{source.name} has no preprocessor_config.json. "
            "Save its image processor into the folder with save_pretrained()."
        )
    preprocessing = Preprocessing.from_config(preprocessor, source.config)
    patch, width = reader.size("patch_size", patch), reader.size("hidden_size", 768)
    if patch > min(preprocessing.height, preprocessing.width):
        reader.refuse("patch_size", "It must fit in the size of preprocessor_config.json.")
    classifies = any("Classification" in name for name in reader.get("architectures", [""]))
    names: dict[str, str] = reader.get("id2label", {})
    classes = (len(names) or reader.size("num_labels", 2)) if classifies else 0
    return {
        "preprocessing": preprocessing,
        "patch": patch,
        "width": width,
        "heads": reader.divisor("num_attention_heads", width, 12),
        "num_layers": reader.size("num_hidden_layers", 12),
        "labels": tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(classes)),
    }


def recipe(config: VisionConfig, weights: Weights) -> Recipe:
    width, hidden = config.width, config.hidden

    def qkv(at: str) -> Layer:
        return attention_input(config, weights, at, "layernorm_before")

    def out(at: str) -> Layer:
        return Layer(*weights.linear({f"{at}.attention.output.dense": width}, width))

    def up(at: str) -> Layer:
        norm = weights.layer_norm(f"{at}.layernorm_after", width, config.eps)
        dense = weights.linear({f"{at}.intermediate.dense": hidden}, width)
        return Layer(*dense, norm, config.activation)

    def down(at: str) -> Layer:
        return Layer(*weights.linear({f"{at}.output.dense": width}, hidden))

    return assemble(config, weights, {"qkv": qkv, "out": out, "up": up, "down": down})


def attention_input(config: VisionConfig, weights: Weights, at: str, norm: str) -> Layer:
    names = {f"{at}.attention.attention.{name}": config.width for name in ("query", "key", "value")}
    return Layer(
        *weights.linear(names, config.width),
        weights.layer_norm(f"{at}.{norm}", config.width, config.eps),
    )


def assemble(config: VisionConfig, weights: Weights, block: BlockRecipe) -> Recipe:
    """The whole recipe, given the makers of one block's layers."""
    width, patch = config.width, config.patch

    def patches() -> Layer:
        at = "embeddings.patch_embeddings.projection"
        weight = weights.get(f"{at}.weight", width, 3, patch, patch).flatten(1)
        return Layer(weight, weights.get(f"{at}.bias", width).float())

    def lead_tokens() -> Tensor:
        names = ("cls_token", "distillation_token")[: config.lead_tokens]
        return torch.cat([weights.get(f"embeddings.{name}", 1, 1, width) for name in names], 1)

    def norm() -> Tensor:
        return torch.stack([weights.get(f"layernorm.{part}", width) for part in ("weight", "bias")])

    return {
        "patches": patches,
        "lead_tokens": lead_tokens,
        "positions": partial(_positions, config, weights),
        **for_each_block(block, "encoder.layer", config.num_layers),
        "norm": norm,
        **({"classifier": partial(_classifier, config, weights)} if config.labels else {}),
    }


def _positions(config: VisionConfig, weights: Weights) -> Tensor:
    """The position embeddings, resampled once if pictures are not of the size trained on."""
    table = weights.get("embeddings.position_embeddings", 1, -1, config.width).float()
    lead, patches = table[:, : config.lead_tokens], table[:, config.lead_tokens :]
    side = round(patches.shape[1] ** 0.5)
    if side * side != patches.shape[1]:
        if table.shape[1] == config.tokens:
            return table
        raise ModelError(
            f"The model's {patches.shape[1]} position embeddings form no square, so they cannot "
            "be resampled. Give preprocessor_config.json the size that it was trained on."
        )
    if config.grid == (side, side):
        return table
    picture = patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    resampled = F.interpolate(picture, config.grid, mode="bicubic", align_corners=False)
    return torch.cat([lead, resampled.flatten(2).transpose(1, 2)], 1)


def _classifier(config: VisionConfig, weights: Weights) -> Layer:
    classes, width = len(config.labels), config.width
    if config.classifier_input != "lead":
        inputs = 2 * width if config.classifier_input == "cls_and_mean" else width
        return Layer(*weights.linear({"classifier": classes}, inputs))
    # The mean of two classifiers, each on its own token, is one classifier on both.
    both, bias = weights.linear(
        {"cls_classifier": classes, "distillation_classifier": classes}, width
    )
    return Layer(
        torch.cat(both.chunk(2), 1) / 2, None if bias is None else bias.view(2, -1).mean(0)
    )
