"""Each request's sampling state, and from one row of logits to one token on the host.

Each row is handled alone, in numpy, so a token is a function of its logits, seed and position
and of nothing else in the step. Nothing sorts the vocabulary.
"""

import hashlib
import itertools
import math
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from serve.engines.generate.masks import Constraint
from serve.engines.messages import Array, Logprob, Sampling
from serve.errors import ServeError

# Below this a temperature means greedy, and dividing by it could overflow.
MIN_TEMPERATURE = 1e-5
# Weights stop at exp(-80): no draw can reach that, and smaller floats are slow denormals.
_MIN_EXPONENT = np.float32(-80)
# Penalties and temperatures stop here, where float32 arithmetic on them is still finite.
HUGE = 1e30
# Long rows are searched in two levels, in groups of this many tokens.
_GROUP = 512
# A row has a NaN or +inf, or nothing but -inf.
NOT_FINITE = "the model's logits for this request are not finite"


class LogitsRow(NamedTuple):
    """What is wanted of one row of logits."""

    sampler: "Sampler"
    position: int  # Of the token that it predicts.
    given: int | None  # That token, if it is the prompt's and is only to be scored.
    num_top: int | None  # As `Sampling.logprobs`.


class Sample(NamedTuple):
    token: int
    logprob: Logprob | None


class Sampler:
    """Chooses one request's tokens: bias, penalties, grammar, temperature, top-k, top-p, min-p."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        generated: Sequence[int],
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        """`constraint` has already accepted `generated`."""
        self.sampling, self._prompt, self.constraint = sampling, prompt, constraint
        self._end_tokens = list(end_tokens)
        # A constrained text needs its end tokens even so, for when its grammar is complete.
        self._ignored = set(end_tokens) - set(sampling.stop_tokens) if sampling.ignore_eos else ()
        self.bias = Bias.of(dict(sampling.logit_bias)) if sampling.logit_bias else None
        self._min_length = len(prompt) + sampling.min_tokens if sampling.min_tokens else 0
        self.greedy = (
            sampling.temperature < MIN_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0
        )
        penalized = (
            sampling.repetition_penalty != 1
            or sampling.presence_penalty != 0
            or sampling.frequency_penalty != 0
        )
        self.penalties = Penalties(sampling, prompt) if penalized else None
        if self.penalties:
            for token in generated:
                self.penalties.count(token)

    def row(self, position: int) -> LogitsRow:
        if position < len(self._prompt):
            return LogitsRow(self, position, self._prompt[position], self.sampling.prompt_logprobs)
        return LogitsRow(self, position, None, self.sampling.logprobs)

    def suppressed(self, position: int, vocab_size: int) -> list[int]:
        """The tokens that `min_tokens` rules out at `position`, unless `allowed` sees to it."""
        if position >= self._min_length or self.constraint:
            return []
        return [token for token in self._end_tokens if token < vocab_size]

    def allowed(self, position: int) -> Array | None:
        """bool [vocab]: what may follow the accepted tokens. None is all. Raises ServeError."""
        if self.constraint is None:
            return None
        early = position < self._min_length
        return self.constraint.allowed(self._end_tokens if early else self._ignored)

    def choose(self, logits: Array, position: int) -> int:
        """The token for `position`. Changes neither `logits` nor the sampler.

        Raises ServeError, which concerns this request alone.
        """
        best = _argmax(logits)
        if self.bias:
            logits = self.bias.apply(logits)
            best = _argmax(logits)
        if self.penalties:
            logits = self.penalties.apply(logits)
            best = _argmax(logits)
        if suppressed := self.suppressed(position, len(logits)):
            logits = logits.copy()
            logits[suppressed] = -HUGE
            best = _argmax(logits)
        allowed = self.allowed(position)
        if allowed is None or (self.greedy and allowed[best]):
            return self._pick(logits, best, position)
        tokens = np.flatnonzero(allowed)
        logits = logits[tokens]
        return int(tokens[self._pick(logits, _argmax(logits), position)])

    def _pick(self, logits: Array, best: int, position: int) -> int:
        if self.greedy:
            return best
        sampling, largest = self.sampling, logits[best]
        kept = _top_k(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
        weights = _weights(logits if kept is None else logits[kept], largest, sampling.temperature)
        draws = uniforms(sampling.seed, position)
        index = _draw_likely(weights, sampling.top_p, sampling.min_p, draws)
        return index if kept is None else int(kept[index])

    def accept(self, token: int) -> None:
        """Count a generated token towards the penalties, and advance the grammar."""
        if self.penalties:
            self.penalties.count(token)
        if self.constraint:
            self.constraint.accept(token)


def sample_on_host(logits: Array, rows: Sequence[LogitsRow]) -> list[Sample | ServeError]:
    """Logits that are not finite, or a grammar that fails, give an error. No sampler is changed."""
    samples: list[Sample | ServeError] = []
    for values, (sampler, position, given, num_top) in zip(logits, rows, strict=True):
        try:
            token = sampler.choose(values, position) if given is None else given
            scored = None if num_top is None else logprob(values, token, num_top)
        except ServeError as error:
            samples.append(error)
        else:
            samples.append(Sample(token, scored))
    return samples


def logprob(logits: Array, token: int, num_top: int) -> Logprob:
    """The model's own log-probabilities, before any penalty or temperature."""
    largest = logits[_argmax(logits)]
    offset = float(largest) + math.log(_weights(logits, largest, 1.0).sum())
    top = _top_k(logits, min(num_top, len(logits))).tolist() if num_top else ()
    return Logprob(
        float(logits[token]) - offset, tuple((each, float(logits[each]) - offset) for each in top)
    )


class Bias(NamedTuple):
    tokens: Array  # Distinct.
    values: Array

    @classmethod
    def of(cls, values: Mapping[int, float]) -> Self:
        return cls(np.array(list(values), np.intp), np.array(list(values.values()), np.float32))

    def apply(self, logits: Array) -> Array:
        biased = logits.copy()
        biased[self.tokens] += self.values
        return biased


class Penalties:
    """The distinct tokens seen so far, kept as arrays so that a step does no work in Python.

    Repetition covers the prompt too, as in transformers. Presence and frequency cover only
    generated tokens, as in OpenAI's API.
    """

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self.repetition = min(max(sampling.repetition_penalty, 1 / HUGE), HUGE)
        seen = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else ())
        self._index_of = {token: index for index, token in enumerate(seen)}
        self.tokens = np.array(list(seen), np.intp)
        self._counts = np.zeros(len(seen))

    def count(self, token: int) -> None:
        index = self._index_of.setdefault(token, len(self._index_of))
        if index == len(self.tokens):
            self.tokens = np.append(self.tokens, token)
            self._counts = np.append(self._counts, 0)
        self._counts[index] += 1

    def offsets(self) -> Array:
        """What presence and frequency take from the logit of each of `tokens`."""
        sampling, counts = self._sampling, self._counts
        return sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)

    def apply(self, logits: Array) -> Array:
        values = logits[self.tokens].astype(np.float64)
        values *= np.where(values > 0, 1 / self.repetition, self.repetition)
        values -= self.offsets()
        penalized = logits.copy()
        penalized[self.tokens] = values.clip(-HUGE, HUGE)
        return penalized


def _argmax(logits: Array) -> int:
    best = int(logits.argmax())  # numpy ranks NaN above everything, so this is the check too.
    if not math.isfinite(logits[best]):
        raise ServeError(NOT_FINITE)
    return best


def _top_k(logits: Array, k: int) -> Array:
    """The indices of the k largest logits, largest first. Of equal ones, the lowest index wins."""
    pool = logits
    if k <= _GROUP // 2 and len(logits) >= _GROUP:
        # The k-th largest column maximum is a cheap bound that few more than k logits reach.
        pool = logits[: len(logits) // _GROUP * _GROUP].reshape(-1, _GROUP).max(axis=0)
    candidates = np.flatnonzero(logits >= np.partition(pool, -k)[-k])
    return candidates[np.argsort(-logits[candidates], kind="stable")[:k]]


def _weights(logits: Array, largest: np.floating, temperature: float) -> Array:
    """Probabilities up to a factor: the likeliest token weighs 1."""
    weights: Array = logits - largest
    if temperature != 1:
        weights *= np.float32(1 / min(temperature, HUGE))
    weights.clip(_MIN_EXPONENT, np.float32(0), out=weights)
    return np.exp(weights, out=weights)


def _draw_likely(weights: Array, top_p: float, min_p: float, draws: Iterator[float]) -> int:
    """Draw among the tokens that weigh `min_p`, and whose likelier ones hold less than `top_p`.

    By rejection: a draw from outside that set rules out itself and every lighter token, so the
    next is among the heavier ones. Most first draws stand.
    """
    index, total = _draw(weights, next(draws))
    if top_p >= 1 and weights[index] >= min_p:
        return index
    indices = None
    while True:
        weight = weights[index]
        heavier = np.flatnonzero(weights > weight)
        weights = weights[heavier]
        if not len(heavier) or (weight >= min_p and float(weights.sum()) < top_p * total):
            return index if indices is None else int(indices[index])
        indices = heavier if indices is None else indices[heavier]
        index, _ = _draw(weights, next(draws))


def _draw(weights: Array, uniform: float) -> tuple[int, float]:
    """The index where the running sum passes `uniform` of the total, and that total.

    A running sum cannot be vectorized, so it runs over the groups' sums, then inside one group.
    """
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)).cumsum(dtype=np.float64)
    total = float(sums[-1])
    group = int(sums.searchsorted(uniform * total))
    before = sums[group - 1] if group else 0.0
    share = (uniform * total - before) / (sums[group] - before)
    inside = weights[group * _GROUP : (group + 1) * _GROUP].cumsum(dtype=np.float64)
    return group * _GROUP + int(inside.searchsorted(share * inside[-1])), total


def uniforms(seed: int, position: int) -> Iterator[float]:
    """Numbers in (0, 1) that depend on nothing else, so that a stream can resume anywhere."""
    for attempt in itertools.count():
        key = struct.pack("<3Q", seed % 2**64, position, attempt)
        bits = int.from_bytes(hashlib.blake2b(key, digest_size=6).digest(), "little")
        yield (bits + 0.5) / 2**48
