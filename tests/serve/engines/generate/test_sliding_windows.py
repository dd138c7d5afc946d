"""Freeing the blocks that have left a window changes no answer."""

import random

import pytest
import torch

from quant.models.decoder_config import DecoderConfig
from quant.models.kv_layout import KvLayout
from quant.ops import PagedAttention
from tests import tiny
from tests.serve.engines.helpers import generate, request, warmed

SLIDING, FULL = "sliding_attention", "full_attention"
MODELS = {
    "gemma3_text": {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, SLIDING, FULL] * 2,
        "sliding_window": 20,
    },
    "mistral": {"sliding_window": 20},
}
# Enough for one context of 208 tokens and little more. With no freeing it would take 39 or 13.
NUM_BLOCKS = {"gemma3_text": 23, "mistral": 7}
# Two layers of two heads: in float16, and in int8 with their scales.
BLOCK_BYTES = {"gemma3_text": 2 * 2 * 16 * 4 * 32, "mistral": 2 * 2 * 16 * (2 * 32 + 12)}


@pytest.mark.parametrize(
    ("layers", "group_size", "windows"),
    [
        ([0] * 30, 30, (0,)),
        ([99] * 32, 32, (99,)),
        ([99, 0] * 13, 13, (0, 99)),
        ([99, 0] * 12 + [99], 13, (0, 99)),
        (([99] * 5 + [0]) * 5 + [99] * 4, 5, (0, *[99] * 6)),
        ([0] * 21 + [99] * 7, 7, (0, 0, 0, 99)),
        ([100, 0] * 13, 26, (0,)),  # A window as long as the context.
    ],
)
def test_layers_form_few_groups_of_one_size(layers, group_size, windows):
    layout = KvLayout.of(layers, max_context=100)
    assert (layout.group_size, layout.windows) == (group_size, windows)
    assert len(set(layout.places)) == len(layers)
    for window, (group, cache) in zip(layers, layout.places, strict=True):
        assert windows[group] == window % 100 and cache < group_size


def poison_free_blocks(engine, monkeypatch):
    """Before each step, a block that was evicted or that nobody published holds only NaN."""
    pool, runner = engine._scheduler.kv_cache.pool, engine._executor.runner
    modules = torch.nn.ModuleList(runner._body._modules).modules()
    caches = {each.cache for each in modules if isinstance(each, PagedAttention)}
    assert sum(cache.nbytes for cache in caches) <= engine.info.kv_cache_bytes
    take, forward, taken = pool._take, runner.forward, []

    def noting_take():
        taken.append(take())
        return taken[-1]

    @torch.inference_mode()
    def poisoned_forward(chunks):
        for cache in caches:
            cache[[*taken, *pool._empty]] = 0xFF
        taken.clear()
        return forward(chunks)

    monkeypatch.setattr(pool, "_take", noting_take)
    monkeypatch.setattr(runner, "forward", poisoned_forward)


@pytest.mark.parametrize("family", MODELS)
def test_answers_equal_those_with_no_freeing(family, tmp_path, cache_dir, monkeypatch):
    tiny.decoder(tmp_path, family, pad_token_id=None, **MODELS[family])
    settings = {"source": str(tmp_path), "backend": "native", "max_context": 208}
    settings |= {"max_batch": 4, "max_step_tokens": 12}
    rng = random.Random(0)
    stem = rng.choices(range(200), k=170)
    prompts = [stem, *(rng.choices(range(200), k=size) for size in (5, 14, 30)), stem[:70]]
    first = [
        request(str(index), prompt, max_tokens=38, temperature=index % 2, logprobs=1)
        for index, prompt in enumerate(prompts)
    ]

    def converse(engine):
        results, steps = generate(engine, *first)
        history = stem[:70] + results["4"].tokens
        for turn in ("second", "third"):
            more = request(turn, [*history, 1, 2, 3], max_tokens=20, logprobs=1)
            results |= generate(engine, more)[0]
            history = more.prompt + results[turn].tokens
        assert results["third"].cached_tokens == 128
        return {id: (each.tokens, each.logprobs, each.error) for id, each in results.items()}, steps

    engine, _ = warmed(cache_dir, kv_cache=NUM_BLOCKS[family] * BLOCK_BYTES[family], **settings)
    poison_free_blocks(engine, monkeypatch)
    answers, steps = converse(engine)
    assert any(step.preemptions for step in steps)

    monkeypatch.setattr(
        DecoderConfig,
        "kv_layout",
        lambda self, context: KvLayout.of([0] * self.num_layers, context),
    )
    plain, _ = warmed(cache_dir, warm="none", on_unwarmed="eager", **settings)
    assert answers == converse(plain)[0]
    assert not any(error for *_, error in answers.values())
