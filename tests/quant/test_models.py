"""In float, each family gives the answers of transformers' own model."""

import numpy as np
import pytest
import torch
import transformers

from quant.errors import ModelError
from quant.execute.loading import model_recipe
from quant.execute.runtime import Runtime
from quant.models.decoder_config import DecoderConfig
from quant.options import LoadOptions
from quant.runners.decoder import BLOCK_SIZE, DecoderRunner
from quant.runners.vision import VisionRunner
from quant.sources.source import Source
from tests import tiny
from tests.quant.helpers import chunk_of


def runtime(scheme="none", backend="native"):
    """Graphs are tested elsewhere; without them a family takes a fraction of a second."""
    made = Runtime(LoadOptions(scheme, backend, on_unwarmed="eager"))
    made.mark_ready()
    return made


NEW_NAMES = {"save": {"save_original_format": False}}
VISION = {
    "vit": {},
    "vit without biases or a head": {"architecture": "ViTModel", "qkv_bias": False},
    "vit on larger pictures": {"picture": 50, "hidden_act": "quick_gelu"},
    "deit": {"family": "deit"},
    "deit with a teacher": {
        "family": "deit",
        "architecture": "DeiTForImageClassificationWithTeacher",
    },
    "dinov2": {"family": "dinov2", "picture": 24},
    "dinov2 classifier": {"family": "dinov2", "architecture": "Dinov2ForImageClassification"},
    "dinov2 with swiglu": {"family": "dinov2", "use_swiglu_ffn": True},
    "vit with the new names": NEW_NAMES,
    "deit with the new names": {"family": "deit", **NEW_NAMES},
    "dinov2 with the new names": {"family": "dinov2", **NEW_NAMES},
    "dinov2 with swiglu and the new names": {
        "family": "dinov2",
        "use_swiglu_ffn": True,
        **NEW_NAMES,
    },
}


@pytest.mark.parametrize("case", VISION)
@torch.inference_mode()
def test_vision_matches_transformers(case, tmp_path):
    source = Source.open(tiny.vision(tmp_path, **VISION[case]))
    oracle = getattr(transformers, source.config["architectures"][0]).from_pretrained(tmp_path)
    side = VISION[case].get("picture", 32)
    pixels = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    family = source.config["model_type"]
    resample = {} if family == "dinov2" else {"interpolate_pos_encoding": True}
    tokens = oracle.base_model(pixels, **resample).last_hidden_state
    pooled = {"cls": tokens[:, 0], "mean": tokens[:, 2 if family == "deit" else 1 :].mean(1)}

    for pooling, backend in [("cls", "native"), ("mean", "native"), ("cls", "reference")]:
        runner = VisionRunner(source, runtime(backend=backend), [3], pooling)
        logits, embedding = runner(pixels)
        torch.testing.assert_close(embedding, pooled[pooling], atol=1e-4, rtol=1e-4)
        expected = getattr(oracle(pixels, **resample), "logits", torch.empty(3, 0))
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        assert len(runner.labels) == expected.shape[1]


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


DECODERS = {
    "llama": {},
    "llama, tied, with biases": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama in bfloat16 shards": {"dtype": torch.bfloat16, "save": {"max_shard_size": "100KB"}},
    "llama of eleven layers": {"num_hidden_layers": 11},
    "linear rope": rope("linear", factor=4.0),
    "dynamic rope": rope("dynamic", factor=4.0),
    "llama3 rope": rope(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "yarn rope": rope("yarn", factor=4.0, original_max_position_embeddings=128),
    "mistral": {"family": "mistral", "sliding_window": 11},
    "mistral with full layers between": {
        "family": "mistral",
        "sliding_window": 11,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "ministral": {
        "family": "ministral",
        "sliding_window": 11,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3", "head_dim": 40},
    "gpt2": {"family": "gpt2"},
    "gpt2, untied, scaled by depth": {
        "family": "gpt2",
        "tie_word_embeddings": False,
        "scale_attn_by_inverse_layer_idx": True,
    },
}


def decoder_runner(source, runtime, context=128):
    blocks = 4 * context // BLOCK_SIZE
    return DecoderRunner(
        source, runtime, num_blocks=blocks, max_context=context, max_sequences=16, max_tokens=16
    )


@pytest.mark.parametrize("case", DECODERS)
@torch.inference_mode()
def test_decoder_matches_transformers(case, tmp_path):
    source = Source.open(tiny.decoder(tmp_path, **DECODERS[case]))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokens = torch.randint(256, (60,), generator=torch.Generator().manual_seed(0))
    expected = oracle(tokens[None]).logits[0]

    for backend in ("native", "reference"):
        runner, logits, start = decoder_runner(source, runtime(backend=backend)), [], 0
        for part in tokens.split([16, 13, 1, 1, 15, 3, 11]):
            chunk = chunk_of(runner, part.tolist(), start, [5, 2, 7, 0], len(part))
            logits.append(runner.logits(runner.forward([chunk])))
            start += len(part)
        # What differs is the rounding of keys and values to 16 bits.
        torch.testing.assert_close(torch.cat(logits), expected, atol=0.025, rtol=0)


def test_only_the_int8_layers_of_text_models_are_group_scaled(tiny_vit, tiny_llama):
    def group_scaled(folder, scheme, name):
        return model_recipe(Source.open(folder), runtime(scheme))[name]().group_scaled

    assert group_scaled(tiny_llama, "w8a8", "blocks.0.up") and group_scaled(
        tiny_llama, "w4a8", "head"
    )
    assert not group_scaled(tiny_llama, "w4a8", "blocks.0.up")
    assert not group_scaled(tiny_vit, "w8a8", "blocks.0.up")


def edited(folder, **changes):
    return Source.open(tiny.edit(folder, **changes))


def test_yarn_added_to_a_config_lengthens_its_context(tmp_path):
    tiny.decoder(tmp_path, "qwen2")
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert DecoderConfig.read(edited(tmp_path, rope_scaling=yarn)).max_positions == 2048
    yarn["original_max_position_embeddings"] = 0
    with pytest.raises(ModelError, match="rope_scaling"):
        DecoderConfig.read(edited(tmp_path, rope_scaling=yarn))


def test_classes_without_names_are_counted_by_num_labels(tmp_path):
    source = edited(tiny.vision(tmp_path), id2label=None, label2id=None, num_labels=10)
    assert VisionRunner(source, runtime(), [1]).labels == tuple(f"LABEL_{i}" for i in range(10))


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@torch.inference_mode()
def test_greedy_text_matches_transformers(name):
    source = Source.open(name)
    prompt = transformers.AutoTokenizer.from_pretrained(source.folder)(
        "The capital of France is"
    ).input_ids
    oracle = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[
        0
    ].tolist()

    runner, tokens, done = decoder_runner(source, runtime()), list(prompt), 0
    while len(tokens) < len(expected):
        hidden = runner.forward([chunk_of(runner, tokens[done:], done, [0, 1, 2], 1)])
        done = len(tokens)
        tokens.append(int(runner.logits(hidden).argmax()))
    assert tokens == expected


@pytest.mark.real
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
@torch.inference_mode()
def test_real_vision_models_in_int8_stay_close_and_ignore_their_batch(name):
    from PIL import Image
    from skimage import data

    source = Source.open(name)
    runner = VisionRunner(source, runtime("w8a8"), [1, 3])
    photos = [
        Image.fromarray(photo()).resize((224, 224))
        for photo in (data.chelsea, data.coffee, data.astronaut)
    ]
    pixels = torch.stack(
        [torch.from_numpy(runner.preprocessing.normalize(np.asarray(p))) for p in photos]
    )
    oracle = getattr(transformers, source.config["architectures"][0]).from_pretrained(source.folder)

    logits, embedding = runner(pixels)
    expected = oracle.base_model(pixels).last_hidden_state[:, 0]
    assert torch.cosine_similarity(embedding, expected).min() > 0.98
    if runner.labels:
        truth = oracle(pixels).logits.log_softmax(1)
        assert (truth.exp() * (truth - logits.log_softmax(1))).sum(1).mean() < 0.003
    assert runner.weight_bytes < 0.28 * sum(p.nbytes for p in oracle.parameters())
    for row in range(3):
        alone = runner(pixels[row : row + 1])
        assert torch.equal(alone[0][0], logits[row]) and torch.equal(alone[1][0], embedding[row])
