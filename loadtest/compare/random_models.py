"""Checkpoints of real sizes with random weights, for shapes that are too large to download."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

# (width, feed-forward width, layers, heads, key heads, vocabulary, tied)
SHAPES = {
    "1B": (2048, 8192, 16, 32, 8, 128_256, True),  # As Llama 3.2 1B.
    "7B": (4096, 14336, 32, 32, 8, 32_000, False),  # As Mistral 7B.
}


def write_decoder(folder: Path, shape: str, tokenizer_from: Path) -> Path:
    """A bfloat16 shard for each layer."""
    width, hidden, layers, heads, kv_heads, vocabulary, tied = SHAPES[shape]
    keys = kv_heads * width // heads

    def random(*size: int) -> torch.Tensor:
        return (
            torch.empty(size, dtype=torch.bfloat16).normal_(std=0.02)
            if size[1:]
            else torch.ones(size)
        )

    # Every layer has the same values: drawing them would take longer than all the rest.
    block = {
        "self_attn.q_proj": random(width, width),
        "self_attn.k_proj": random(keys, width),
        "self_attn.v_proj": random(keys, width),
        "self_attn.o_proj": random(width, width),
        "mlp.gate_proj": random(hidden, width),
        "mlp.up_proj": random(hidden, width),
        "mlp.down_proj": random(width, hidden),
        "input_layernorm": random(width),
        "post_attention_layernorm": random(width),
    }
    ends = {"model.embed_tokens": random(vocabulary, width), "model.norm": random(width)}
    if not tied:
        ends["lm_head"] = random(vocabulary, width)
    shards = [
        ends,
        *({f"model.layers.{i}.{k}": v for k, v in block.items()} for i in range(layers)),
    ]

    folder.mkdir()
    places: dict[str, str] = {}
    for index, shard in enumerate(shards):
        tensors, file = (
            {f"{name}.weight": value for name, value in shard.items()},
            f"model-{index}.safetensors",
        )
        save_file(tensors, folder / file)
        places |= dict.fromkeys(tensors, file)
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 4096,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    shutil.copy(tokenizer_from / "tokenizer.json", folder)
    return folder


def with_picture_size(model: Path, folder: Path, side: int) -> Path:
    """A vision model's folder again, for pictures of another size."""
    folder.mkdir()
    for file in model.iterdir():
        if file.name != "preprocessor_config.json":
            (folder / file.name).symlink_to(file)
    config = json.loads((model / "preprocessor_config.json").read_bytes())
    (folder / "preprocessor_config.json").write_text(json.dumps(config | {"size": side}))
    return folder
