"""The sampler of a GPU's logits against the host's. Without a GPU it runs on CPU tensors."""

import random

import numpy as np
import pytest
import torch

from serve.engines.generate.device_sampler import sample_on_device
from serve.engines.generate.sampler import Sampler, sample_on_host
from serve.engines.messages import Sampling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 40
PROMPT, GENERATED = [0, 3, 3, 9], [1, 1, 5]
NEXT = len(PROMPT) + len(GENERATED)


def sampler(seed=1, **options):
    return Sampler(Sampling(99, seed, **options), PROMPT, GENERATED, end_tokens={0, 2, 999})


def on_device(logits, rows):
    tensor = torch.tensor(logits, device=DEVICE)
    samples = sample_on_device(tensor, rows)
    np.testing.assert_array_equal(tensor.cpu(), logits)
    return samples


def random_logits(rows, vocab=VOCAB):
    """With many ties, as 16-bit logits have."""
    return (np.random.default_rng(0).normal(0, 8, (rows, vocab)).round() / 4).astype(np.float32)


def mixed_rows(count, **fixed):
    rng = random.Random(0)
    choices = {
        "temperature": [0, 1e-5, 0.7, 1.5, 1e308],
        "top_k": [0, 0, 1, 5, 999],
        "top_p": [1, 1, 0.8, 1e-300, 0],
        "min_p": [0, 0, 0.2, 1],
        "repetition_penalty": [1, 1, 1.7, 1e308, 5e-324],
        "presence_penalty": [0, 0, 2],
        "frequency_penalty": [0, 0, -2],
        "logit_bias": [(), (), ((3, 100), (1, -100)), ((7, 2.5), (9, 4), (7, 6))],
        "min_tokens": [0, 50],
        "logprobs": [None, 0, 3, 99],
        "prompt_logprobs": [0, 2],
    }
    return [
        sampler(seed, **{name: rng.choice(each) for name, each in choices.items()} | fixed).row(
            rng.choice([2, NEXT, NEXT, NEXT + 1])
        )
        for seed in range(count)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5},  # Which cuts between equal logits.
        {"top_p": 0.4},  # Which keeps them all.
        {"min_p": 0.5},
        {"top_k": 9, "top_p": 0.8, "min_p": 0.4, "temperature": 0.8},
        {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": -0.4, "top_k": 8},
        {"min_tokens": 10**6, "top_p": 0.7},
        {"logit_bias": ((2, -100), (9, 3)), "repetition_penalty": 1.5},
    ],
)
def test_draws_have_the_support_and_the_distribution_of_the_hosts(options):
    draws, one = 4000, sampler(**{"temperature": 1.3} | options)
    logits = np.tile(
        np.float32([2, 1, 2.5, 1.5, 0, 1, -np.inf, 1.5, 0.5, -1, 1.5, 1.5]), (draws, 1)
    )
    rows = [one.row(NEXT + index) for index in range(draws)]
    ours, theirs = (
        np.bincount([each.token for each in sample(logits, rows)], minlength=12)
        for sample in (on_device, sample_on_host)
    )
    assert ((ours > 0) == (theirs > 0)).all()
    assert (abs(ours - theirs) <= 4 * np.sqrt(ours + theirs)).all()


def test_greedy_tokens_and_log_probabilities_are_the_hosts():
    logits, rows = random_logits(200), mixed_rows(200, temperature=0)
    for ours, theirs in zip(on_device(logits, rows), sample_on_host(logits, rows), strict=True):
        assert ours.token == theirs.token
        assert (ours.logprob is None) == (theirs.logprob is None)
        if theirs.logprob:
            assert ours.logprob.value == pytest.approx(theirs.logprob.value, abs=1e-5)
            assert list(dict(ours.logprob.top)) == list(dict(theirs.logprob.top))
            assert dict(ours.logprob.top) == pytest.approx(dict(theirs.logprob.top), abs=1e-5)


def test_a_token_does_not_depend_on_the_other_rows_and_is_a_possible_one():
    logits, rows = random_logits(200, 1100), mixed_rows(200)
    logits[:, 10::2] = -np.inf
    together = [each.token for each in on_device(logits, rows)]
    assert together == [on_device(logits[[i]], [row])[0].token for i, row in enumerate(rows)]
    assert np.isfinite(logits[range(200), together]).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_fails_alone(bad):
    logits, rows = random_logits(120), mixed_rows(120)
    expected = on_device(logits, rows)
    logits[::2, slice(None) if bad < 0 else 1] = bad
    samples = on_device(logits, rows)
    assert all("not finite" in str(each) for each in samples[::2])
    assert samples[1::2] == expected[1::2]
