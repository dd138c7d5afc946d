"""Each family of decoders, with what sets it apart, against transformers."""

from functools import cache

import pytest
import torch
import transformers

from quant.errors import ModelError
from quant.execute.runtime import Runtime
from quant.models.decoder_config import DecoderConfig
from quant.options import LoadOptions
from quant.runners.decoder import DecoderRunner
from quant.sources.source import Source
from quant.tools.evaluation import kl_divergence
from quant.tools.quantize import write_checkpoint
from tests import tiny
from tests.quant.helpers import chunk_of

TOKENS = torch.randint(256, (44,), generator=torch.Generator().manual_seed(0))
FACTORS = {"short_factor": [1, 1.2, 1.5, 2, 2.5, 3], "long_factor": [1.5, 2, 4, 8, 12, 16]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5, **FACTORS}
GEMMA3 = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 40,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    },
}
FAMILIES = {
    "gemma2": {
        "sliding_window": 9,
        "query_pre_attn_scalar": 10,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": GEMMA3,
    "phi3": {
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 32,
        "sliding_window": 9,
    },
    "granite": {
        "embedding_multiplier": 6.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.5,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    "olmo2": {"attention_bias": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9},
    "qwen3_moe": {
        "num_hidden_layers": 4,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return tiny.decoder(folder, request.param, pad_token_id=None, **FAMILIES[request.param])


@cache
@torch.inference_mode()
def expected(folder, tokens=TOKENS, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, attn_implementation="eager")(tokens[None]).logits[0]


def runner_for(folder, scheme, backend, context=48, on_unwarmed="eager"):
    source = Source.open(folder)
    runtime = Runtime(LoadOptions(scheme, backend, on_unwarmed=on_unwarmed), source=source)
    runtime.mark_ready()
    return DecoderRunner(
        source, runtime, num_blocks=24, max_context=context, max_sequences=64, max_tokens=64
    )


def logits(runner, chunks=(30, 1, 13), company=False):
    """Of TOKENS, fed in `chunks`. With `company`, another sequence goes first in each step."""
    rows, start = [], 0
    for part in TOKENS[: sum(chunks)].split(chunks):
        others = [chunk_of(runner, [7] * len(part), start, [1, 3, 4], 0)] if company else []
        step = [*others, chunk_of(runner, part.tolist(), start, [5, 2, 0], len(part))]
        rows.append(runner.logits(runner.forward(step)).cpu())
        start += len(part)
    return torch.cat(rows)


def assert_close(actual, wanted):
    """What differs is the rounding of keys and values to 16 bits."""
    torch.testing.assert_close(actual, wanted, atol=0.02, rtol=0)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_in_float_it_matches_transformers(model, backend):
    assert_close(logits(runner_for(model, "none", backend)), expected(model))


# Random weights have no redundancy, so they lose far more than trained ones.
MOST_KL = {"none": 1e-3, "w8": 0.02, "w8a8": 0.03, "w4a8": 0.4}


@pytest.mark.parametrize("scheme", MOST_KL)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_every_scheme_stays_within_its_bound(model, backend, scheme):
    actual = logits(runner_for(model, scheme, backend))
    assert kl_divergence(expected(model), actual).mean() < MOST_KL[scheme]


def test_triton_stays_within_the_bounds(model):
    """Its interpreter is slow, so without a GPU each family takes one scheme, on a few tokens."""
    own = {"gemma3_text": "w8a8", "mixtral": "w8a8", "granite": "w4a8", "smollm3": "w8"}
    one = own.get(Source.open(model).config["model_type"], "none")
    schemes, count = (MOST_KL, 44) if torch.cuda.is_available() else ([one], 12)
    for scheme in schemes:
        actual = logits(runner_for(model, scheme, "triton"), [count])
        assert kl_divergence(expected(model)[:count], actual).mean() < MOST_KL[scheme]


def test_its_program_is_bit_identical_in_any_batch_and_chunking(model):
    whole = logits(runner_for(model, "w8a8", "native"), [44])
    program = runner_for(model, "w8a8", "native", on_unwarmed="compile")
    assert torch.equal(logits(program, [1, 1, 17, 2, 23], company=True), whole)


def test_it_compiles_as_whole_graphs(model):
    runner = runner_for(model, "none", "reference", on_unwarmed="compile")
    assert_close(logits(runner, [44]), expected(model))


def test_its_checkpoint_gives_the_same_bits_and_calibration_helps(model, tmp_path):
    write_checkpoint(Source.open(model), tmp_path / "plain", "w4a8")
    plain = logits(runner_for(tmp_path / "plain", None, "native"))
    assert torch.equal(plain, logits(runner_for(model, "w4a8", "native")))
    windows = [TOKENS.roll(shift).int() for shift in range(8)]
    write_checkpoint(Source.open(model), tmp_path / "fitted", "w4a8", calibration=windows)
    fitted = logits(runner_for(tmp_path / "fitted", None, "native"))
    losses = [kl_divergence(expected(model), each).mean() for each in (fitted, plain)]
    assert losses[0] < losses[1]


def test_its_size_is_known_before_it_loads(model):
    estimate = DecoderConfig.read(Source.open(model)).weight_bytes("none")
    assert estimate == pytest.approx(runner_for(model, "none", "triton").weight_bytes * 2, rel=0.03)


def test_longrope_has_its_short_factors_in_its_default_context(tmp_path):
    tiny.decoder(tmp_path, "phi3", pad_token_id=None, **FAMILIES["phi3"])
    context = DecoderConfig.read(Source.open(tmp_path)).default_context
    assert context == 32
    assert_close(
        logits(runner_for(tmp_path, "none", "native", context), [32]),
        expected(tmp_path, TOKENS[:32]),
    )


OLDER_CONFIGS = {
    "phi3": {
        "rope_parameters": ...,
        "rope_scaling": {"type": "su", **FACTORS},
        "partial_rotary_factor": 0.5,
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    },
    "gemma3_text": {
        **dict.fromkeys(["rope_parameters", "layer_types", "hidden_activation"], ...),
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "attn_logit_softcapping": 1.0,  # Which Gemma 3 ignores.
        "final_logit_softcapping": 2.0,
    },
    "gemma2": dict.fromkeys(["layer_types", "attn_logit_softcapping", "tie_word_embeddings"], ...),
    "smollm3": dict.fromkeys(["no_rope_layers", "layer_types", "rope_parameters"], ...),
    "mixtral": dict.fromkeys(["rope_parameters", "rms_norm_eps", "num_experts_per_tok"], ...),
    "qwen3_moe": {
        "num_local_experts": ...,
        "num_experts": 6,
        "norm_topk_prob": True,
        "use_sliding_window": True,
        "sliding_window": 9,
    },
}


@pytest.mark.parametrize("family", OLDER_CONFIGS)
def test_configs_as_their_authors_wrote_them(family, tmp_path):
    tiny.decoder(tmp_path, family, pad_token_id=None, **FAMILIES[family])
    tiny.edit(tmp_path, **OLDER_CONFIGS[family])
    assert_close(logits(runner_for(tmp_path, "none", "native")), expected(tmp_path))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_in_one_tensor(family, tmp_path):
    tiny.decoder(tmp_path, family, save={"save_original_format": False}, **FAMILIES[family])
    assert_close(logits(runner_for(tmp_path, "none", "native")), expected(tmp_path))


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("wrapper", "text"),
    [("gemma3", GEMMA3 | {"final_logit_softcapping": 1.0}), ("mistral3", {"sliding_window": 9})],
)
def test_a_multimodal_models_text_model_loads_from_its_folder(
    wrapper, text, original_names, tmp_path
):
    tiny.multimodal(tmp_path, wrapper, text, save_original_format=original_names)
    wanted = expected(tmp_path, kind=transformers.AutoModelForImageTextToText)
    assert_close(logits(runner_for(tmp_path, "none", "native")), wanted)
    assert DecoderConfig.read(Source.open(tmp_path)).end_tokens == {tiny.END_TOKEN, 5}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma2", {"layer_types": ["full_attention"]}, "one for each layer"),
        ("gemma3_text", {"rope_parameters": {"full_attention": 3}}, "rope_parameters="),
        ("phi3", {"rope_parameters": LONGROPE | {"long_factor": [1]}}, "long_factor must have 6"),
        ("mixtral", {"num_experts_per_tok": 5}, "has 4 experts"),
        ("granite", {"model_type": "mamba"}, "'mamba'.* Use one of .*gemma2.*phi3.*mistral3"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(family, changes, cause, tmp_path):
    tiny.edit(tiny.decoder(tmp_path, family, pad_token_id=None, **FAMILIES[family]), **changes)
    with pytest.raises(ModelError, match=cause):
        DecoderConfig.read(Source.open(tmp_path))
