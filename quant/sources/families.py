"""The architectures that have a file in quant.models. Imports no torch."""

from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from quant.errors import ModelError

# A text model generates, an encoder reads whole texts, and a dual one embeds pictures and texts.
Kind = Literal["vision", "text", "encoder", "dual"]

# model_type: (kind, the module of quant.models that reads it)
FAMILIES: dict[str, tuple[Kind, str]] = {
    "vit": ("vision", "vit"),
    "deit": ("vision", "vit"),
    "dinov2": ("vision", "dinov2"),
    "dinov2_with_registers": ("vision", "dinov2_registers"),
    "dinov3_vit": ("vision", "dinov3"),
    "clip_vision_model": ("vision", "clip_vision"),
    "siglip_vision_model": ("vision", "siglip_vision"),
    "timm_wrapper": ("vision", "timm"),
    "llama": ("text", "llama"),
    "mistral": ("text", "mistral"),
    "ministral": ("text", "mistral"),
    "mixtral": ("text", "mixtral"),
    "qwen2": ("text", "qwen"),
    "qwen3": ("text", "qwen"),
    "qwen3_moe": ("text", "qwen3_moe"),
    "gemma2": ("text", "gemma2"),
    "gemma3_text": ("text", "gemma3"),
    "phi3": ("text", "phi3"),
    "granite": ("text", "granite"),
    "olmo2": ("text", "olmo2"),
    "smollm3": ("text", "smollm3"),
    "gpt2": ("text", "gpt2"),
    "bert": ("encoder", "bert"),
    "roberta": ("encoder", "roberta"),
    "xlm-roberta": ("encoder", "roberta"),
    "distilbert": ("encoder", "distilbert"),
    "mpnet": ("encoder", "mpnet"),
    "clip": ("dual", "clip"),
    "siglip": ("dual", "siglip"),
}

# Multimodal models whose text model is served: the model_type that it has unless it says.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    **dict.fromkeys(["idefics3", "smolvlm", "llava"], "llama"),
}
# Those of them that take pictures: the module of quant.models that reads the tower.
TOWERS = {"idefics3": "idefics3", "smolvlm": "idefics3", "llava": "llava"}
WRAPPER_KEY = "wrapper_config"  # Where the text model's config keeps theirs.

# A config inside another leaves out what equals transformers' defaults.
_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_TEXT_DEFAULTS = {
    "llama": _7B | {"intermediate_size": 11008},
    "mistral": _7B | {"intermediate_size": 14336},
}

# Their authors' configs name code of their own, which is what transformers now has built in.
_STOCK_REMOTE_CODE = ("phi3",)


def family_module(model_type: str, embeds: bool = False) -> ModuleType:
    """With `read_config` and `recipe`. A text model that `embeds` has the same for all families."""
    kind, name = FAMILIES[model_type]
    return import_module(
        f"quant.models.families.{'embedder' if embeds and kind == 'text' else name}"
    )


def config_to_serve(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """A model's config, or that of the text model inside it. Raises unless its family is known."""
    remote_code = config.get("auto_map")
    if "pretrained_cfg" in config:  # timm itself writes no model_type.
        config = {"model_type": "timm_wrapper", **config}
    if str(config.get("model_type")) in WRAPPERS:
        config = _text_model(name, config)
    if str(config.get("model_type")) not in FAMILIES:
        raise ModelError(
            f"{name} has the architecture {config.get('model_type')!r}, which is not supported. "
            f"Use one of {', '.join([*FAMILIES, *WRAPPERS])}, "
            "or host it as your own module through `factory`."
        )
    if remote_code and config["model_type"] not in _STOCK_REMOTE_CODE:
        raise ModelError(
            f"{name} brings code of its own (auto_map), which is never run. Remove auto_map from "
            f"a copy if it is a plain {config['model_type']} model."
        )
    return config


def _text_model(name: str, wrapper: dict[str, Any]) -> dict[str, Any]:
    """The wrapper owns the head, so its config says whether that is tied, and it caps no logits."""
    if not isinstance(text := wrapper.get("text_config"), dict):
        raise ModelError(f"{name} has no text_config in its config.json. Copy it again.")
    given = [config.get("eos_token_id") for config in (wrapper, text)]
    lists = [each if isinstance(each, list) else [each] for each in given if each is not None]
    model_type = text.get("model_type", WRAPPERS[wrapper["model_type"]])
    has_tower = wrapper["model_type"] in TOWERS
    tied = wrapper.get("tie_word_embeddings", not has_tower)
    if wrapper["model_type"] == "llava":
        tied = tied or text.get("tie_word_embeddings", False)
    return {
        **_TEXT_DEFAULTS.get(str(model_type), {}),
        **text,
        **({WRAPPER_KEY: wrapper} if has_tower else {}),
        "model_type": model_type,
        "architectures": wrapper.get("architectures"),
        "tie_word_embeddings": tied,
        "final_logit_softcapping": None,
        "eos_token_id": [token for tokens in lists for token in tokens],
    }
