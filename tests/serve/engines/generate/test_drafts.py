"""Drafts make no difference but to the count of steps."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quant.errors import ModelError
from quant.events import Recompiled, Unwarmed
from serve import grammars
from serve.engines.generate.drafts.ngram import NgramDrafter, _Match
from serve.engines.generate.drafts.plan import MAX_DRAFTS, DraftPlan
from serve.engines.generate.sampler import Sampler
from serve.engines.generate.sequence import Sequence
from serve.engines.generate.step import NewRequest
from serve.engines.generate.timer import StepTimer, Work
from serve.engines.messages import Sampling
from serve.settings import ModelSettings
from tests import tiny
from tests.serve.engines.helpers import Oracle, generate, of_type, request, warmed

SETTINGS = {"backend": "native", "max_batch": 4, "max_step_tokens": 8, "max_context": 96}


@pytest.fixture(scope="module")
def plain(tiny_llama, cache_dir):
    return warmed(cache_dir, source=str(tiny_llama), speculate="off", **SETTINGS)[0]


@pytest.fixture(scope="module")
def requests(plain):
    """Of every kind of sampling, and with every way to end."""
    rng = random.Random(0)
    seeded = {"temperature": 0.8, "logprobs": 2}
    ends = generate(plain, request("a", [5, 6], max_tokens=20, **seeded))[0]["a"].tokens[9:]
    options = [
        {"logprobs": 1, "prompt_logprobs": 1},
        {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1},
        {"repetition_penalty": 1.3, "max_tokens": 96},
        {"grammar": grammars.from_regex("[a-f]{9,30}"), **seeded},
        {"prompt": [5, 6], "stop_tokens": tuple(ends[:1]), **seeded},
        {"prompt": [5, 6], "stop_tokens": tuple(ends), "min_tokens": 14, **seeded},
    ]
    return [
        request(
            str(index), **{"prompt": rng.choices(range(10, 200), k=30), "max_tokens": 33} | each
        )
        for index, each in enumerate(options)
    ]


def answers(engine, requests):
    """Each alone, and then all in a crowd."""
    runs = [generate(engine, each) for each in requests] + [generate(engine, *requests)]
    results = [each for run, _ in runs for each in sorted(run.values(), key=lambda r: r.id)]
    for each in results:
        assert each.error is None
        each.cached_tokens = 0
    steps = [step for _, run in runs for step in run]
    return results, sum(s.accepted_draft_tokens for s in steps), sum(s.draft_tokens for s in steps)


def test_right_and_wrong_drafts_change_no_answer(plain, requests, monkeypatch):
    expected, _, drafted = answers(plain, requests)
    assert drafted == 0
    oracle = Oracle(requests, {each.id: each for each in expected})
    monkeypatch.setattr(plain._speculator, "drafter", oracle)
    actual, accepted, drafted = answers(plain, requests)
    assert actual == expected
    assert 100 < accepted < drafted


def test_a_draft_model_changes_no_answer(plain, requests, tiny_llama, cache_dir, monkeypatch):
    """The model drafts for itself, so a wrong draft in a greedy stream is a fault of its cache."""
    engine, events = warmed(
        cache_dir, source=str(tiny_llama), speculate=str(tiny_llama), **SETTINGS
    )
    monkeypatch.setattr("serve.engines.generate.drafts.plan._MARGIN", 0)
    assert answers(engine, requests)[0] == answers(plain, requests)[0]
    _, accepted, drafted = answers(engine, [request("greedy", range(10, 50), max_tokens=50)])
    assert accepted == drafted > 40
    engine.step()
    assert engine._speculator.drafter._kv_cache.usage == 0
    assert not of_type(events, Recompiled, Unwarmed)


def test_a_drafter_that_fails_costs_no_request(plain, monkeypatch, caplog):
    expected = generate(plain, request("a", [1, 2]))[0]
    monkeypatch.setattr(plain._speculator, "drafter", Oracle([], {}))
    assert generate(plain, request("a", [1, 2]))[0] == expected
    assert caplog.text.count("goes on without drafts") == 1


def test_a_draft_model_that_cannot_serve_is_refused(tiny_llama, tiny_vit, tmp_path, cache_dir):
    other = tiny.decoder(tmp_path)
    definition = other / "tokenizer.json"
    definition.write_text(definition.read_text().replace('"~"', '"tilde"'))
    for speculate, message in [
        (other, "has another vocabulary"),
        (tiny_vit, "is not a language model"),
        ("./ngrams", "takes off, ngram or a model. There is no folder"),
    ]:
        with pytest.raises(ModelError, match=message):
            warmed(cache_dir, source=str(tiny_llama), speculate=str(speculate), **SETTINGS)


@pytest.mark.parametrize(("typed", "meant"), [(False, "off"), (" OFF ", "off"), ("NGram", "ngram")])
def test_the_setting_as_it_is_typed_or_as_yaml_reads_it(typed, meant):
    assert ModelSettings(name="a", source="a", speculate=typed).speculate == meant


@given(st.lists(st.lists(st.integers(0xD7FF, 0xD801), min_size=1, max_size=5), max_size=12))
def test_a_match_is_real_and_none_is_longer(pieces):
    match, tokens = _Match(), []
    for piece in pieces:
        tokens += piece
        match.follow(tokens)
        lengths = [
            length
            for end in range(len(tokens))
            for length in range(end + 1)
            if tokens[end - length : end] == tokens[len(tokens) - length :]
        ]
        assert min(match.length, 16) == min(max(lengths), 16)
        assert tokens[match.end - match.length : match.end] == tokens[len(tokens) - match.length :]


def propose(drafter, sequences, buckets=()):
    timer = StepTimer(buckets)
    timer.record(Work(1), 0.04)
    plan = DraftPlan(sequences, Work(len(sequences)), timer, 64 - len(sequences))
    drafter.propose(plan)
    return list(plan.drafts.values())


def sequence(tokens, id="a", max_length=10_000, ends=()):
    return Sequence(NewRequest(id, list(tokens), [], Sampling(1, 0), frozenset(ends)), max_length)


def test_drafts_copy_what_followed_and_stop_before_an_end():
    text = [*range(100), *range(20)]
    (drafts,) = propose(NgramDrafter(), [sequence(text)])
    assert 4 < len(drafts) <= MAX_DRAFTS
    assert drafts == list(range(20, 20 + len(drafts)))
    assert propose(NgramDrafter(), [sequence(text, ends=[22])]) == [[20, 21]]
    assert propose(NgramDrafter(), [sequence(text, max_length=122)]) == [[20]]
    assert propose(NgramDrafter(), [sequence([1, 2] * 20)])[0][:5] == [1, 2, 1, 2, 1]


def test_drafts_give_way_to_load():
    text = [*range(100), *range(5)]
    assert propose(NgramDrafter(), [sequence(text)])[0]
    assert not any(propose(NgramDrafter(), [sequence(text, str(i)) for i in range(16)]))


def test_a_full_batch_is_not_taken_for_slow_memory():
    timer = StepTimer()
    timer.record(Work(1), 0.07)
    for _ in range(50):  # A token that decodes costs more than one of a prompt.
        timer.record(Work(256), 1.3)
        timer.record(Work(16), 0.17)
    assert timer.is_memory_bound(Work(2))
    assert not timer.is_memory_bound(Work(16))


def test_a_draft_pays_for_the_padding_that_it_causes():
    streams = [sequence([*range(100), *range(20)], str(i)) for i in range(8)]
    assert any(propose(NgramDrafter(), streams))
    assert not any(propose(NgramDrafter(), streams, buckets=(8, 12, 16)))


def test_a_failure_behind_a_draft_comes_after_the_tokens_before_it(plain, monkeypatch):
    asked = request("a", [1, 2])
    expected = generate(plain, asked)[0]
    monkeypatch.setattr(plain._speculator, "drafter", Oracle([asked], expected))
    choose = Sampler.choose
    monkeypatch.setattr(
        Sampler, "choose", lambda self, logits, at: choose(self, logits * (at < 5 or math.nan), at)
    )
    result = generate(plain, asked)[0]["a"]
    assert result.tokens == expected["a"].tokens[:3]
    assert "not finite" in str(result.error)


def test_drafts_cease_where_they_keep_failing():
    rng, drafter, noise = random.Random(0), NgramDrafter(), sequence(range(100))
    counts = []
    for _ in range(60):
        noise.tokens.append(rng.randrange(100))
        counts.append(len(propose(drafter, [noise])[0]))
    assert any(counts[:5])
    assert sum(counts[30:]) <= 2
