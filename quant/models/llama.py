"""Llama checkpoints, SmolLM2 among them, and those of Mistral, Ministral, Qwen2 and Qwen3."""

from functools import partial

import torch
from torch import Tensor

from quant.backends.base import AttentionShape
from quant.layers import Layer
from quant.models.decoder_config import DecoderConfig, read_end_tokens, read_tied
from quant.models.parts import BlockRecipe, ConfigReader, Recipe, for_each_block
from quant.models.rope import read_rope
from quant.source import Source
from quant.weights import Weights

_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
# What transformers assumes where a config is silent, if it is not what it assumes for Llama.
_DEFAULTS = {
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


def read_config(source: Source) -> DecoderConfig:
    reader = ConfigReader(source, _DEFAULTS.get(source.config["model_type"]))
    reader.require_task("ForCausalLM")
    reader.require_attention(causal=True)
    width, heads = reader.size("hidden_size"), reader.size("num_attention_heads")
    kv_heads = reader.divisor("num_key_value_heads", heads, heads)
    head_dim = reader.size("head_dim", width // heads)
    if head_dim % 2:
        reader.refuse("head_dim", "Rotary embeddings need heads of an even size.")
    eps = reader.number("rms_norm_eps", 1e-6)
    rope, max_positions = read_rope(reader, head_dim)
    return DecoderConfig(
        vocab_size=reader.size("vocab_size"),
        max_positions=max_positions,
        width=width,
        hidden=reader.size("intermediate_size"),
        activation=reader.activation("hidden_act", "silu"),
        gated=True,
        eps=eps,
        attention=tuple(
            AttentionShape(heads, kv_heads, head_dim, window, head_dim**-0.5, eps)
            for window in _windows(reader)
        ),
        rope=rope,
        tied=read_tied(source, "embed_tokens.weight", default=False),
        end_tokens=read_end_tokens(source),
        biased=_biased(reader),
        qk_norm=reader.model_type == "qwen3",
    )


def _biased(reader: ConfigReader) -> frozenset[str]:
    attention = {"qkv", "out"} if reader.get("attention_bias", False) else set()
    mlp = {"up", "down"} if reader.get("mlp_bias", False) else set()
    by_family = {"llama": attention | mlp, "qwen2": {"qkv"}, "qwen3": attention}
    return frozenset(by_family.get(reader.model_type, ()))


def _windows(reader: ConfigReader) -> list[int]:
    layers = reader.size("num_hidden_layers")
    is_qwen = reader.model_type.startswith("qwen")
    slides = reader.get("use_sliding_window", False) if is_qwen else reader.model_type != "llama"
    if not slides or reader.get("sliding_window", None) is None:
        return [0] * layers
    windows = {"full_attention": 0, "sliding_attention": reader.size("sliding_window")}
    first = reader.get("max_window_layers", 28) if is_qwen else 0
    kinds = reader.get("layer_types", [list(windows)[i >= first] for i in range(layers)])
    if len(kinds) != layers or not set(kinds) <= windows.keys():
        reader.refuse("layer_types", f"Each layer must be {' or '.join(windows)}.")
    return [windows[kind] for kind in kinds]


def recipe(config: DecoderConfig, weights: Weights) -> Recipe:
    width, hidden, shape = config.width, config.hidden, config.attention[0]
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    norm = partial(weights.rms_norm, width=width, eps=config.eps)

    def qkv(at: str) -> Layer:
        rows = {"q": queries, "k": keys, "v": keys}
        names = {f"{at}.self_attn.{name}_proj": count for name, count in rows.items()}
        merged = weights.linear(names, width, bias="qkv" in config.biased)
        return Layer(*merged, norm(f"{at}.input_layernorm"))

    def qk_norm(at: str) -> Tensor:
        return torch.stack(
            [weights.get(f"{at}.self_attn.{x}_norm.weight", shape.head_dim) for x in "qk"]
        )

    def out(at: str) -> Layer:
        names = {f"{at}.self_attn.o_proj": width}
        return Layer(*weights.linear(names, queries, bias="out" in config.biased))

    def up(at: str) -> Layer:
        names = {f"{at}.mlp.gate_proj": hidden, f"{at}.mlp.up_proj": hidden}
        merged = weights.linear(names, width, bias="up" in config.biased)
        return Layer(*merged, norm(f"{at}.post_attention_layernorm"), config.activation, gated=True)

    def down(at: str) -> Layer:
        names = {f"{at}.mlp.down_proj": width}
        return Layer(*weights.linear(names, hidden, bias="down" in config.biased))

    def embedding() -> Layer:
        return Layer(weights.get("embed_tokens.weight", config.vocab_size, width), table=True)

    def head() -> Layer:
        # Some writers keep a tied table under the head's name alone.
        name = "embed_tokens" if config.tied and "embed_tokens.weight" in weights else "lm_head"
        weight = weights.get(f"{name}.weight", config.vocab_size, width)
        return Layer(weight, norm=norm("norm"), table=config.tied)

    block: BlockRecipe = {"qkv": qkv, "out": out, "up": up, "down": down}
    if config.qk_norm:
        block["qk_norm"] = qk_norm
    return {
        **({} if config.tied else {"embedding": embedding}),
        **for_each_block(block, "layers", config.num_layers),
        "head": head,
    }
