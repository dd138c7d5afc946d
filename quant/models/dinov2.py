"""DINOv2 checkpoints."""

from quant.layers import Layer
from quant.models import vit
from quant.models.parts import BlockRecipe, ConfigReader, Recipe
from quant.models.vision import VisionConfig
from quant.source import Source
from quant.weights import Weights


def read_config(source: Source) -> VisionConfig:
    reader = ConfigReader(source)
    shared = vit.shared_config(source, patch=14)
    hidden = int(shared["width"] * reader.number("mlp_ratio", 4))
    swiglu = reader.get("use_swiglu_ffn", False)
    return VisionConfig(
        **shared,
        hidden=(int(hidden * 2 / 3) + 7) // 8 * 8 if swiglu else hidden,
        activation="silu" if swiglu else reader.activation("hidden_act", "gelu"),
        eps=reader.number("layer_norm_eps", 1e-6),
        lead_tokens=1,
        classifier_input="cls_and_mean" if shared["labels"] else "cls",
        gated=bool(swiglu),
    )


def recipe(config: VisionConfig, weights: Weights) -> Recipe:
    width, hidden = config.width, config.hidden
    renamed = "encoder.layer.0.attention.q_proj.weight" in weights
    *projections, output = vit.attention_names(renamed)
    if not config.gated:
        fc1, fc2 = {"fc1": hidden}, "fc2"
    elif renamed:
        fc1, fc2 = {"gate_proj": hidden, "up_proj": hidden}, "down_proj"
    else:
        fc1, fc2 = {"weights_in": 2 * hidden}, "weights_out"

    def scaled(name: str, inputs: int, layer_scale: str) -> Layer:
        """A layer with the LayerScale that follows it folded in."""
        weight, bias = weights.linear({name: width}, inputs)
        scale = weights.get(f"{layer_scale}.lambda1", width).float()
        return Layer(weight * scale[:, None], None if bias is None else bias * scale)

    def qkv(at: str) -> Layer:
        return vit.attention_input(config, weights, at, projections, "norm1")

    def out(at: str) -> Layer:
        return scaled(f"{at}.{output}", width, f"{at}.layer_scale1")

    def up(at: str) -> Layer:
        names = {f"{at}.mlp.{name}": rows for name, rows in fc1.items()}
        norm = weights.layer_norm(f"{at}.norm2", width, config.eps)
        return Layer(*weights.linear(names, width), norm, config.activation, config.gated)

    def down(at: str) -> Layer:
        return scaled(f"{at}.mlp.{fc2}", hidden, f"{at}.layer_scale2")

    block: BlockRecipe = {"qkv": qkv, "out": out, "up": up, "down": down}
    return vit.assemble(config, weights, block, "encoder.layer")
