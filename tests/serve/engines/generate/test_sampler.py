import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as oracle

from serve.engines.generate.sampler import Sampler, logprob
from serve.engines.messages import Sampling
from serve.errors import ServeError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sampler(prompt=(), generated=(), seed=1, **options):
    return Sampler(Sampling(max_tokens=1, seed=seed, **options), prompt, generated)


def random_logits(size, scale=3.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(size) * scale).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        *[(1, 0, 1, 0), (0.6, 0, 1, 0), (1.5, 12, 1, 0), (1, 300, 1, 0)],
        *[(1, 0, 0.8, 0), (1.5, 0, 0.2, 0), (2, 20, 0.7, 0)],
        *[(2, 0, 1, 0.2), (2, 0, 0.3, 0.1), (2, 50, 0.9, 0.4)],
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, min_p):
    logits, draws = random_logits(1300), 4000
    scores = torch.from_numpy(logits)[None] / temperature
    if top_k:
        scores = oracle.TopKLogitsWarper(top_k)(None, scores)
    scores = oracle.TopPLogitsWarper(top_p)(None, scores)
    expected = oracle.MinPLogitsWarper(min_p)(None, scores).softmax(1)[0].numpy() * draws

    choose = sampler(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p).choose
    counts = np.bincount([choose(logits, position) for position in range(draws)], minlength=1300)
    assert not counts[expected == 0].any()
    common = expected >= 10
    observed = np.append(counts[common], counts[~common].sum())
    expected = np.append(expected[common], expected[~common].sum())
    assert (abs(observed - expected) <= 4 * np.sqrt(expected)).all()


def test_a_draw_depends_on_seed_and_position_and_not_on_history_or_alignment():
    logits = random_logits(5000, scale=1)

    def draws(seed, logits, positions):
        choose = sampler(seed=seed, temperature=0.9, top_p=0.9).choose
        return {position: choose(logits, position) for position in positions}

    first = draws(2**64 - 1, logits, range(50))
    assert len(set(first.values())) > 40
    shifted = np.concatenate([logits[:3], logits])[3:]
    assert draws(2**64 - 1, shifted, reversed(range(50))) == first
    assert draws(0, logits, range(50)) != first


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 5e-324},
        {"temperature": 1e-30},
        {"temperature": 1.1e-5},
        {"temperature": 5, "top_k": 1},
        {"temperature": 5, "top_p": 1e-300},
        {"temperature": 5, "top_p": 0},
        {"temperature": 5, "min_p": 1},
    ],
)
def test_the_limits_of_sampling_are_greedy(options):
    logits = random_logits(5000)
    assert {sampler(**options).choose(logits, each) for each in range(20)} == {logits.argmax()}


@settings(derandomize=True, deadline=None)
@given(
    temperature=st.floats(0, 1e308),
    top_k=st.integers(0, 2000),
    top_p=st.floats(0, 1),
    min_p=st.floats(0, 1),
    repetition_penalty=st.floats(0, 1e308, exclude_min=True),
    frequency_penalty=st.floats(-2, 2),
)
def test_extreme_settings_choose_a_possible_token_and_leave_the_logits_alone(**options):
    logits = random_logits(1100)
    logits[1::2] = -np.inf
    before = logits.copy()
    token = sampler(prompt=range(0, 50, 2), generated=[2, 2, 60], **options).choose(logits, 7)
    assert token in range(0, 1100, 2)
    assert np.array_equal(logits, before)


def test_no_end_token_comes_before_min_tokens():
    logits = np.float32([1, 2, 3])
    limited = Sampler(Sampling(max_tokens=9, seed=1, min_tokens=2), [0, 0], [], end_tokens={2, 7})
    assert [limited.choose(logits, position) for position in (2, 3, 4)] == [1, 1, 2]


def test_repetition_penalty_matches_transformers():
    for offset in (0, -20):  # Positive and negative logits are penalized differently.
        logits, tokens = random_logits(100, scale=1) + offset, [3, 4]
        ours = sampler(prompt=tokens, repetition_penalty=1.5)
        for _ in range(20):
            penalize = oracle.RepetitionPenaltyLogitsProcessor(1.5)
            expected = penalize(torch.tensor([tokens]), torch.tensor(logits[None])).argmax()
            tokens.append(ours.choose(logits, len(tokens)))
            ours.accept(tokens[-1])
            assert tokens[-1] == expected


@pytest.mark.parametrize(
    ("generated", "options", "expected"),
    [
        ([], {"presence_penalty": 2, "frequency_penalty": 2, "repetition_penalty": 1.01}, 0),
        ([0, 0, 0], {"presence_penalty": 0.6}, 0),
        ([0], {"presence_penalty": 1.1}, 1),
        ([0], {"frequency_penalty": 0.6}, 0),
        ([0, 0], {"frequency_penalty": 0.6}, 1),
        ([2, 2], {"frequency_penalty": -2}, 2),
    ],
)
def test_presence_and_frequency_count_generated_tokens_only(generated, options, expected):
    logits = np.array([3, 2, 0], np.float32)
    assert sampler([0, 0], generated, **options).choose(logits, 5) == expected


@pytest.mark.parametrize(("size", "num_top"), [(50257, 20), (50257, 0), (700, 400), (5, 20)])
def test_log_probabilities_match_torch(size, num_top):
    logits = random_logits(size)
    logits[-1] = 30  # In the ragged end of the last group.
    expected = torch.from_numpy(logits).double().log_softmax(0)
    result = logprob(logits, 3, num_top)
    assert result.value == pytest.approx(expected[3].item(), abs=1e-5)
    values, tokens = expected.topk(min(num_top, size))
    assert [token for token, _ in result.top] == tokens.tolist()
    assert [value for _, value in result.top] == pytest.approx(values.tolist(), abs=1e-5)


@pytest.mark.parametrize("bad", [[1, np.nan, 9], [1, np.inf, 2], [-np.inf] * 3])
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"presence_penalty": 1}])
def test_logits_that_are_not_finite_are_refused(bad, options):
    with pytest.raises(ServeError, match="not finite"):
        sampler(generated=[1], **options).choose(np.array(bad, np.float32), 0)
