"""Tiny random models, written by transformers itself, so that it can be the oracle."""

import json
from pathlib import Path

CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|start|>", "<|end|>"]  # Ids 256 and 257, after the bytes.
VOCAB_SIZE = 258
END_TOKEN = 257

VISION_CLASSES = {
    "vit": "ViTForImageClassification",
    "deit": "DeiTForImageClassification",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersForImageClassification",
    "dinov3_vit": "DINOv3ViTModel",
}

_LLAMA_SIZES = {"hidden_size": 96, "intermediate_size": 140, "num_hidden_layers": 2}
_LLAMA_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}
_LLAMA_SIZES |= {"max_position_embeddings": 512}


def vision(folder, family="vit", *, architecture=None, seed=0, picture=32, save=None, **config):
    """A model of 32x32 pictures and ten classes. Returns the folder."""
    import transformers

    settings = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 3}
    settings |= {
        "image_size": 32,
        "patch_size": 8,
        "id2label": {i: f"class {i}" for i in range(10)},
    }
    if not family.startswith("dinov2"):
        settings["intermediate_size"] = 100
    build = getattr(transformers, architecture or VISION_CLASSES[family])
    made = transformers.AutoConfig.for_model(family, **settings | config)
    _save(build, made, folder, seed, **save or {})
    preprocessor = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": picture, "width": picture},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return Path(folder)


def decoder(folder, family="llama", *, seed=0, save=None, dtype=None, **config):
    """A language model of bytes, with a chat template and a context of 512. Returns the folder."""
    import transformers

    settings = {"vocab_size": VOCAB_SIZE, "bos_token_id": 256, "eos_token_id": END_TOKEN}
    if family == "gpt2":
        settings |= {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 512}
    else:
        settings |= _LLAMA_SIZES
    made = transformers.AutoConfig.for_model(family, **settings | config)
    _save(transformers.AutoModelForCausalLM.from_config, made, folder, seed, dtype, **save or {})
    _write_tokenizer(Path(folder))
    return Path(folder)


def edit(folder, file="config.json", /, **changes):
    """Sets keys in a JSON file of the model, which need not exist. `...` removes a key."""
    path = Path(folder) / file
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))
    return Path(folder)


def multimodal(folder, family, text, **save):
    """A vision tower and a language model with the config `text`, in one folder."""
    import transformers

    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    made = transformers.AutoConfig.for_model(
        family,
        text_config=_LLAMA_SIZES | {"vocab_size": VOCAB_SIZE, "eos_token_id": 5} | text,
        vision_config=tower | {"num_attention_heads": 1, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        image_token_index=256,
        eos_token_id=END_TOKEN,
        tie_word_embeddings=family == "gemma3",
    )
    _save(transformers.AutoModelForImageTextToText.from_config, made, folder, 0, **save)
    _write_tokenizer(Path(folder))
    return Path(folder)


def _save(build, config, folder, seed, dtype=None, **options):
    import torch

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = build(config)
        # The default start has unit norms, zero biases and flat attention, which hide mistakes.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.12)
    model.to(dtype or torch.float32).save_pretrained(folder, **options)


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[1],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
