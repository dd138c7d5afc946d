"""What a model's configs say is followed as transformers follows it, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from quant.errors import ModelError
from quant.models.decoder_config import DecoderConfig
from quant.runners.vision import VisionRunner
from quant.sources.generation import GenerationDefaults
from quant.sources.source import Source
from quant.tools.quantize import write_checkpoint
from tests import tiny
from tests.quant.helpers import TOKENS, eager_runtime, logits_of


def assert_logits_like_transformers(folder, ours=None):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = oracle(torch.tensor([TOKENS]), use_cache=False).logits[:, -1].detach()
    logits = logits_of(ours or folder, "reference", scheme="none")
    torch.testing.assert_close(logits, expected, atol=0.02, rtol=0)


YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 8.0}
BIASES = {"attention_bias": True, "mlp_bias": True}
# How the model is made, and what is then changed in its config.json.
EDITS = {
    "tied, with a head of its own": ({}, {"tie_word_embeddings": True}),
    "gpt2, tied, with a head of its own": (
        {"family": "gpt2", "tie_word_embeddings": False},
        {"tie_word_embeddings": ...},
    ),
    "attention biases turned off": (BIASES, {"attention_bias": False}),
    "feed-forward biases turned off": (BIASES, {"mlp_bias": False}),
    "biases that mistral has not": (BIASES, {"model_type": "mistral"}),
    "norms that llama has not": ({"family": "qwen3"}, {"model_type": "llama"}),
    "a window that llama has not": (
        {},
        {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 0},
    ),
    "mistral's default of KV heads": (
        {"family": "mistral", "num_attention_heads": 16, "num_key_value_heads": 8},
        {"num_key_value_heads": ...},
    ),
    "the trained length outside the rope's keys": (
        {},
        {"rope_parameters": YARN, "original_max_position_embeddings": 8},
    ),
    "gpt2 with other families' names": (
        {"family": "gpt2"},
        {"num_attention_heads": 2, "num_hidden_layers": 1},
    ),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edited_decoder_matches_transformers(case, tmp_path):
    made, changes = EDITS[case]
    assert_logits_like_transformers(tiny.edit(tiny.decoder(tmp_path, **made), **changes))


def test_a_checkpoint_keeps_a_head_that_the_config_calls_tied(tmp_path):
    folder = tiny.edit(tiny.decoder(tmp_path / "model"), tie_word_embeddings=True)
    write_checkpoint(Source.open(folder), tmp_path / "out", "none")
    assert_logits_like_transformers(folder, tmp_path / "out")


def test_a_head_that_is_a_copy_stays_tied(tmp_path):
    file = tiny.decoder(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    assert DecoderConfig.read(Source.open(tmp_path)).tied


def vision_runner(folder):
    source = Source.open(folder)
    return VisionRunner(source, eager_runtime(source, "reference", scheme="none"), [1])


ONE_LABEL = {"id2label": {0: "only"}}
SCORES = {"softmax": lambda x: x.softmax(0), "sigmoid": torch.sigmoid, "none": lambda x: x}


def assert_scores_like_the_pipeline(folder, ours=None):
    picture = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    pipeline = transformers.pipeline("image-classification", str(folder), device="cpu")
    expected = {
        each["label"]: each["score"] for each in pipeline(Image.fromarray(picture), top_k=10)
    }

    runner = vision_runner(ours or folder)
    steps = runner.preprocessing
    resized = Image.fromarray(picture).resize((steps.width, steps.height), steps.resample)
    logits, _ = runner(torch.from_numpy(steps.normalize(np.asarray(resized)))[None])
    scores = SCORES[runner.class_scores](logits[0]).tolist()
    assert dict(zip(runner.labels, scores, strict=True)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"problem_type": "single_label_classification"},
        {"problem_type": "multi_label_classification"},
        {"problem_type": "regression"},
        {"problem_type": "regression", **ONE_LABEL},
        ONE_LABEL,
    ],
    ids=str,
)
def test_class_scores_are_the_pipelines(config, tmp_path):
    assert_scores_like_the_pipeline(tiny.vision(tmp_path, **config))


def test_a_vit_ignores_biases_that_its_config_turns_off(tmp_path):
    assert_scores_like_the_pipeline(tiny.edit(tiny.vision(tmp_path), qkv_bias=False))


def test_an_oblong_grid_is_not_taken_for_a_square_of_as_many_patches(tmp_path):
    tiny.vision(tmp_path, image_size=[16, 64])
    tiny.edit(tmp_path, "preprocessor_config.json", size={"height": 16, "width": 64})
    assert_scores_like_the_pipeline(tmp_path)


def test_a_processors_config_outranks_the_preprocessors_in_a_checkpoint_too(tmp_path):
    folder = tiny.vision(tmp_path / "model")
    own = json.loads((folder / "preprocessor_config.json").read_text())
    tiny.edit(folder, "processor_config.json", image_processor=own | {"image_std": [0.1] * 3})
    write_checkpoint(Source.open(folder), tmp_path / "out", "none")
    assert_scores_like_the_pipeline(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("key", "value"), [("problem_type", "ranking"), ("is_causal", True), ("head_dim", 8)]
)
def test_a_vit_is_refused_by_the_key_that_cannot_be_followed(tiny_vit, tmp_path, key, value):
    folder = tiny.edit(shutil.copytree(tiny_vit, tmp_path / "vit"), **{key: value})
    with pytest.raises(ModelError, match=f"{key}={value!r}"):
        vision_runner(folder)


@pytest.fixture
def defaults(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")

    def read(file="generation_config.json", **settings):
        return GenerationDefaults.read(Source.open(tiny.edit(folder, file, **settings)))

    return read


def test_sampling_defaults_have_a_requests_names(defaults):
    assert defaults() == GenerationDefaults()
    same = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1.1}
    assert defaults(do_sample=True, max_new_tokens=7, max_length=99, **same) == GenerationDefaults(
        same | {"max_tokens": 7}, max_length=99
    )
    assert defaults(do_sample=False).sampling["temperature"] == 0


def test_max_length_counts_the_prompt_and_yields_to_max_new_tokens(defaults):
    assert defaults().room(10, context=100) == 90
    limited = defaults(max_length=30)
    assert [limited.room(10, 100), limited.room(10, 25), limited.room(40, 100)] == [20, 15, 60]
    assert defaults(max_new_tokens=50).room(10, 100) == 90


def test_config_json_gives_the_defaults_only_without_a_generation_config(defaults, tmp_path):
    assert defaults("config.json", top_p=0.5, max_length=20) == GenerationDefaults()
    (tmp_path / "model" / "generation_config.json").unlink()
    assert defaults("config.json") == GenerationDefaults({"top_p": 0.5})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.generation_config.top_p == 0.5


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"num_beams": 4}, ("num_beams=4",)),
        (
            {"suppress_tokens": [3], "min_new_tokens": 2},
            ("suppress_tokens=[3]", "min_new_tokens=2"),
        ),
        ({"do_sample": True, "typical_p": 0.5, "penalty_alpha": 0.6}, ("typical_p=0.5",)),
        ({"typical_p": 0.5, "penalty_alpha": 0.6}, ("penalty_alpha=0.6",)),
        ({"temperature": "hot", "top_k": 0.5}, ("temperature='hot'", "top_k=0.5")),
        ({"top_p": 2, "max_length": -1}, ("top_p=2", "max_length=-1")),
        (transformers.GenerationConfig._get_default_generation_params(), ()),
    ],
)
def test_what_cannot_be_followed_is_named(defaults, settings, named):
    assert defaults(**settings).unsupported == named


# They change how `generate` works or what it returns beside the text, or need a refused setting.
HARMLESS = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config"),
    *("disable_compile", "continuous_batching_config", "low_memory", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version"),
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
    *("use_mtp", "is_assistant", "speculation_type", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}


def test_every_setting_of_generate_is_followed_named_or_harmless(defaults):
    """Fails when a release of transformers brings a setting that nobody has looked at."""
    keys = transformers.GenerationConfig().to_dict().keys() - HARMLESS
    keys = {key for key in keys if not key.startswith("_") and "assistant" not in key}
    keys -= {"do_sample", "eos_token_id"}
    odd = dict.fromkeys(keys, "odd")
    named = defaults(do_sample=True, **odd).unsupported + defaults(do_sample=False).unsupported
    assert {each.partition("=")[0] for each in named} == keys
