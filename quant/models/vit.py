"""ViT and DeiT checkpoints, and what DINOv2's have in common with them."""

from collections.abc import Iterable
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
from quant.options import ClassScores
from quant.source import Source
from quant.weights import Weights


def read_config(source: Source) -> VisionConfig:
    reader = ConfigReader(source)
    with_teacher = any("WithTeacher" in name for name in reader.get("architectures", [""]))
    shared = shared_config(source, patch=16)
    size = [shared["preprocessing"].height, shared["preprocessing"].width]
    return VisionConfig(
        **shared,
        hidden=reader.size("intermediate_size", 3072),
        activation=reader.activation("hidden_act", "gelu"),
        eps=reader.number("layer_norm_eps", 1e-12),
        lead_tokens=2 if reader.model_type == "deit" else 1,
        classifier_input="lead" if with_teacher else "cls",
        fixed_positions=reader.get("image_size", None) == size,
    )


def shared_config(source: Source, patch: int) -> dict[str, Any]:
    reader = ConfigReader(source)
    reader.require_task("Model", "ForImageClassification", "WithTeacher")
    reader.require("num_channels", 3)
    reader.require_attention(causal=False)
    preprocessor = (source.json("processor_config.json") or {}).get("image_processor")
    if not isinstance(preprocessor, dict):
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
    heads = reader.divisor("num_attention_heads", width, 12)
    reader.require("head_dim", width // heads)
    return {
        "preprocessing": preprocessing,
        "patch": patch,
        "width": width,
        "heads": heads,
        "num_layers": reader.size("num_hidden_layers", 12),
        "labels": tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(classes)),
        "class_scores": _class_scores(reader, classes),
        "qkv_bias": bool(reader.get("qkv_bias", True)),
    }


def _class_scores(reader: ConfigReader, classes: int) -> ClassScores:
    """What transformers' image-classification pipeline applies."""
    match reader.get("problem_type", ""):
        case "regression":
            return "none"
        case "multi_label_classification":
            return "sigmoid"
        case "":
            return "sigmoid" if classes == 1 else "softmax"
        case "single_label_classification" if classes != 1:
            return "softmax"
    reader.refuse(
        "problem_type",
        "It must be regression, multi_label_classification or, with several labels, "
        "single_label_classification.",
    )


def recipe(config: VisionConfig, weights: Weights) -> Recipe:
    width, hidden = config.width, config.hidden
    renamed = "layers.0.attention.q_proj.weight" in weights
    *projections, output = attention_names(renamed)
    fc1, fc2 = ("mlp.fc1", "mlp.fc2") if renamed else ("intermediate.dense", "output.dense")

    def qkv(at: str) -> Layer:
        return attention_input(config, weights, at, projections, "layernorm_before")

    def out(at: str) -> Layer:
        return Layer(*weights.linear({f"{at}.{output}": width}, width))

    def up(at: str) -> Layer:
        norm = weights.layer_norm(f"{at}.layernorm_after", width, config.eps)
        return Layer(*weights.linear({f"{at}.{fc1}": hidden}, width), norm, config.activation)

    def down(at: str) -> Layer:
        return Layer(*weights.linear({f"{at}.{fc2}": width}, hidden))

    block: BlockRecipe = {"qkv": qkv, "out": out, "up": up, "down": down}
    return assemble(config, weights, block, "layers" if renamed else "encoder.layer")


def attention_names(renamed: bool) -> list[str]:
    """Of the query, key, value and output layers. transformers 5 renamed them, and writes the new
    names under `save_original_format=False`."""
    if renamed:
        return [f"attention.{letter}_proj" for letter in "qkvo"]
    inputs = (f"attention.attention.{name}" for name in ("query", "key", "value"))
    return [*inputs, "attention.output.dense"]


def attention_input(
    config: VisionConfig, weights: Weights, at: str, projections: Iterable[str], norm: str
) -> Layer:
    names = {f"{at}.{name}": config.width for name in projections}
    return Layer(
        *weights.linear(names, config.width, bias=config.qkv_bias),
        weights.layer_norm(f"{at}.{norm}", config.width, config.eps),
    )


def assemble(config: VisionConfig, weights: Weights, block: BlockRecipe, prefix: str) -> Recipe:
    """The whole recipe, given the makers of one block's layers and where the blocks are."""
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
        **for_each_block(block, prefix, config.num_layers),
        "norm": norm,
        **({"classifier": partial(_classifier, config, weights)} if config.labels else {}),
    }


def _positions(config: VisionConfig, weights: Weights) -> Tensor:
    """The position embeddings, resampled once if pictures are not of the size trained on."""
    table = weights.get("embeddings.position_embeddings", 1, -1, config.width).float()
    lead, patches = table[:, : config.lead_tokens], table[:, config.lead_tokens :]
    side = round(patches.shape[1] ** 0.5)
    is_square = side * side == patches.shape[1]
    if table.shape[1] == config.tokens and (config.fixed_positions or not is_square):
        return table
    if not is_square:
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
