"""Llama checkpoints, SmolLM2 among them, and those of Mistral, Qwen2 and Qwen3."""

from functools import partial

import torch
from torch import Tensor

from quant.backends.base import AttentionShape
from quant.layers import Layer
from quant.models.decoder_config import DecoderConfig, read_end_tokens
from quant.models.parts import BlockRecipe, ConfigReader, Recipe, for_each_block
from quant.models.rope import read_rope
from quant.source import Source
from quant.weights import Weights


def read_config(source: Source) -> DecoderConfig:
    reader = ConfigReader(source)
    reader.require_task("ForCausalLM")
    width, heads = reader.size("hidden_size"), reader.size("num_attention_heads")
    kv_heads = reader.divisor("num_key_value_heads", heads, heads)
    head_dim = reader.size("head_dim", 128 if reader.model_type == "qwen3" else width // heads)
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
            for window in _windows(source, reader)
        ),
        rope=rope,
        tied=bool(reader.get("tie_word_embeddings", False)),
        end_tokens=read_end_tokens(source),
    )


def _windows(source: Source, reader: ConfigReader) -> list[int]:
    layers = reader.size("num_hidden_layers")
    slides = reader.model_type == "mistral" or reader.get("use_sliding_window", False)
    if not slides or source.config.get("sliding_window", 4096) is None:
        return [0] * layers
    window = reader.size("sliding_window", 4096)
    windows = {"full_attention": 0, "sliding_attention": window}
    first = 0 if reader.model_type == "mistral" else reader.get("max_window_layers", 28)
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
        return Layer(*weights.linear(names, width), norm(f"{at}.input_layernorm"))

    def qk_norm(at: str) -> Tensor:
        return torch.stack(
            [weights.get(f"{at}.self_attn.{x}_norm.weight", shape.head_dim) for x in "qk"]
        )

    def out(at: str) -> Layer:
        return Layer(*weights.linear({f"{at}.self_attn.o_proj": width}, queries))

    def up(at: str) -> Layer:
        merged = weights.linear({f"{at}.mlp.gate_proj": hidden, f"{at}.mlp.up_proj": hidden}, width)
        return Layer(*merged, norm(f"{at}.post_attention_layernorm"), config.activation, gated=True)

    def down(at: str) -> Layer:
        return Layer(*weights.linear({f"{at}.mlp.down_proj": width}, hidden))

    def embedding() -> Layer:
        return Layer(weights.get("embed_tokens.weight", config.vocab_size, width), table=True)

    def head() -> Layer:
        # Some writers keep a tied table under the head's name alone.
        name = "embed_tokens" if config.tied and "embed_tokens.weight" in weights else "lm_head"
        weight = weights.get(f"{name}.weight", config.vocab_size, width)
        return Layer(weight, norm=norm("norm"), table=config.tied)

    block: BlockRecipe = {"qkv": qkv, "out": out, "up": up, "down": down}
    if "layers.0.self_attn.q_norm.weight" in weights:
        block["qk_norm"] = qk_norm
    return {
        **({} if config.tied else {"embedding": embedding}),
        **for_each_block(block, "layers", config.num_layers),
        "head": head,
    }
