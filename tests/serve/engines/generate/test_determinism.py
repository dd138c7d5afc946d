"""On `native`, a request's answer does not depend on its company.

This needs real weights: quantization magnifies the last bit of a float only where
activations have outliers. Log-probabilities are compared too, so one changed bit shows.
"""

import itertools
from dataclasses import replace

import pytest

from quant.inputs.tokenizer import Tokenizer
from serve.engines.cards import TextInput
from tests.serve.engines.helpers import Oracle, generate, request, warmed

pytestmark = pytest.mark.real

QUESTIONS = [
    "What is the capital of France?",
    "Explain in a few sentences why the sky is blue by day and red in the evening.",
    "Write a short poem about a lighthouse keeper who has lost his last match.",
    "List three uses of a paper clip.",
]
SAMPLING = [
    {},
    {"temperature": 0.9, "prompt_logprobs": 1},
    {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.2},
]
NEW_TOKENS = 32
_fillers = itertools.count(100)


@pytest.fixture(scope="module")
def smollm(cache_dir):
    engine, _ = warmed(
        cache_dir,
        source="HuggingFaceTB/SmolLM2-135M-Instruct",
        backend="native",
        max_batch=4,
        speculate="off",
        max_step_tokens=16,
        kv_cache="2450KiB",  # About 200 tokens: three requests start, and cannot all finish.
        # Full steps run compiled and the others eagerly: quick to start, and the two must agree.
        warm=(16,),
        on_unwarmed="eager",
    )
    return engine


@pytest.fixture(scope="module")
def requests(smollm):
    tokenizer = Tokenizer(smollm.card[TextInput].tokenizer)
    return [
        request(
            question,
            tokenizer.encode(
                tokenizer.render_chat([{"role": "user", "content": question}]),
                add_special_tokens=False,
            ),
            max_tokens=NEW_TOKENS,
            logprobs=2,
            **sampling,
        )
        for question, sampling in zip(QUESTIONS, SAMPLING, strict=True)
    ]


@pytest.fixture(scope="module")
def alone(smollm, requests):
    results = {}
    for each in requests:
        evict_everything(smollm)
        results |= generate(smollm, each)[0]
        assert results[each.id].cached_tokens == 0
    return results


def evict_everything(engine):
    filler = [next(_fillers)] * (engine.card.max_context - 1)
    generate(engine, request("filler", filler, max_tokens=1))


def answer(result):
    return result.tokens, result.logprobs, result.prompt_logprobs


def test_the_answer_makes_sense(smollm, alone):
    assert "Paris" in Tokenizer(smollm.card[TextInput].tokenizer).decode(alone[QUESTIONS[0]].tokens)


def test_after_a_prefix_hit(smollm, requests, alone):
    for each in requests:
        generate(smollm, request("before", each.prompt, max_tokens=1))
        result = generate(smollm, each)[0][each.id]
        assert (result.cached_tokens > 0) == (each.sampling.prompt_logprobs is None)
        assert answer(result) == answer(alone[each.id])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0)])
def test_in_a_crowd_chunked_and_preempted(smollm, requests, alone, order):
    evict_everything(smollm)
    # Streams that decode take part of each step's budget, which moves every chunk's edges.
    results, steps = generate(smollm, *(requests[index] for index in order))
    assert max(step.sequences for step in steps) >= 3
    assert any(step.preemptions for step in steps)
    for each in requests:
        assert answer(results[each.id]) == answer(alone[each.id])


def test_resumed_with_nothing_cached(smollm, requests, alone):
    for each, done in zip(requests, (1, 10, 19, NEW_TOKENS - 1), strict=True):
        evict_everything(smollm)
        whole = alone[each.id]
        result = generate(smollm, replace(each, generated=whole.tokens[:done]))[0][each.id]
        assert answer(result) == (whole.tokens[done:], whole.logprobs[done:], None)


def test_with_drafts(smollm, requests, alone, monkeypatch):
    monkeypatch.setattr(smollm._speculator, "drafter", Oracle(requests, alone))
    evict_everything(smollm)
    results, steps = generate(smollm, *requests)
    assert 20 < sum(s.accepted_draft_tokens for s in steps) < sum(s.draft_tokens for s in steps)
    for each in requests:
        assert answer(results[each.id]) == answer(alone[each.id])
