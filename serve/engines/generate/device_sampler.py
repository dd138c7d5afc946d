"""Samples all the rows of a step on the device that holds their logits, in eager torch.

It draws from the same distribution as sampler.py, and only its results go to the host, in one copy.
A GPU adds floats in an order that depends on the batch, so weights are whole numbers here. Their
sums are exact, and a token stays a function of its own logits, seed and position.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from serve.engines.generate.sampler import HUGE, NOT_FINITE, LogitsRow, Sample, uniforms
from serve.engines.messages import Array, Logprob, Sampling
from serve.errors import ServeError

# The likeliest token's weight. The sum over a vocabulary of up to 2**22 tokens fits in int64.
_FULL_WEIGHT = 2.0**40


@torch.inference_mode()
def sample_on_device(logits: Tensor, rows: Sequence[LogitsRow]) -> list[Sample | ServeError]:
    """`logits` is float32 [rows, vocab], and is left as it is. See `sample_on_host`."""
    largest, tokens = logits.max(1)  # NaN ranks above everything.
    masks, errors = _masks(rows)
    scores = _mask(_suppress_end_tokens(_penalize(_bias(logits, rows), rows), rows), masks)
    if scores is not logits:
        best, tokens = scores.max(1)
        largest = largest.double() + best  # Not finite either, if a mask leaves nothing but -inf.
    if drawn := [i for i, row in enumerate(rows) if row.given is None and not row.sampler.greedy]:
        at = _upload(drawn, np.int64, logits)
        tokens[at] = _draw(scores[at], [rows[index] for index in drawn])
    if given := [(i, row.given) for i, row in enumerate(rows) if row.given is not None]:
        at, values = _upload(given, np.int64, logits).T
        tokens[at] = values

    columns = [largest[:, None], tokens[:, None], *_logprobs(logits, tokens, rows)]
    table = torch.cat([each.double() for each in columns], 1).tolist()
    return [errors.get(i) or _read(table[i], row.num_top) for i, row in enumerate(rows)]


def _upload(values: ArrayLike, dtype: DTypeLike, beside: Tensor) -> Tensor:
    """A blocking copy would wait for the step's kernels before the next could be launched."""
    return torch.from_numpy(np.asarray(values, dtype)).to(beside.device, non_blocking=True)


def _bias(logits: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    biases = {index: row.sampler.bias for index, row in enumerate(rows) if row.sampler.bias}
    if not biases:
        return logits
    sizes = [len(each.tokens) for each in biases.values()]
    tokens, values = (np.concatenate(each) for each in zip(*biases.values(), strict=True))
    at = _upload([np.repeat(list(biases), sizes), tokens], np.int64, logits).unbind()
    return logits.index_put(at, logits[at] + _upload(values, np.float32, logits))


def _penalize(logits: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    penalized = {
        index: row.sampler.penalties
        for index, row in enumerate(rows)
        if row.sampler.penalties and row.given is None
    }
    if not penalized:
        return logits
    # One entry for each token that a row has seen.
    sizes = [len(each.tokens) for each in penalized.values()]
    tokens = np.concatenate([each.tokens for each in penalized.values()])
    offsets = np.concatenate([each.offsets() for each in penalized.values()])
    repetitions = np.repeat([each.repetition for each in penalized.values()], sizes)
    at = _upload([np.repeat(list(penalized), sizes), tokens], np.int64, logits).unbind()
    repetition, offset = _upload([repetitions, offsets], np.float64, logits)
    values = logits[at].double()
    values = values * torch.where(values > 0, 1 / repetition, repetition) - offset
    return logits.index_put(at, values.clamp(-HUGE, HUGE).float())


def _suppress_end_tokens(scores: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    places = [
        (index, token)
        for index, row in enumerate(rows)
        for token in row.sampler.suppressed(row.position, scores.shape[1])
    ]
    if not places:
        return scores
    at = _upload(places, np.int64, scores).unbind(1)
    return scores.index_put(at, scores.new_full([len(places)], -HUGE))


def _masks(rows: Sequence[LogitsRow]) -> tuple[dict[int, Array], dict[int, ServeError]]:
    """For each constrained row, a bit for each token that is allowed, or else its error."""
    masks, errors = {}, {}
    for index, row in enumerate(rows):
        try:
            if row.given is None and (allowed := row.sampler.allowed(row.position)) is not None:
                masks[index] = np.packbits(allowed, bitorder="little")
        except ServeError as error:
            errors[index] = error
    return masks, errors


def _mask(scores: Tensor, masks: dict[int, Array]) -> Tensor:
    if not masks:
        return scores
    at = _upload(list(masks), np.int64, scores)
    packed = _upload(list(masks.values()), np.uint8, scores)  # [masked rows, vocab / 8]
    bits = packed[:, :, None] & _upload(1 << np.arange(8), np.uint8, scores)
    forbidden = bits.flatten(1)[:, : scores.shape[1]] == 0
    return scores.index_copy(0, at, scores[at].masked_fill_(forbidden, -math.inf))


def _draw(scores: Tensor, rows: Sequence[LogitsRow]) -> Tensor:
    """Where each row's running sum of weights passes its uniform number's share of the total."""
    samplings = [row.sampler.sampling for row in rows]
    numbers = [
        (1 / min(each.temperature, HUGE), each.min_p, next(uniforms(each.seed, row.position)))
        for each, row in zip(samplings, rows, strict=True)
    ]
    inverse_temperature, min_p, uniform = _upload(numbers, np.float64, scores).split(1, 1)
    shares = (scores - scores.amax(1, keepdim=True)).mul_(inverse_temperature.float()).exp_()
    weights = shares.nan_to_num_(0).mul_(_FULL_WEIGHT).long()
    if cut := [index for index, each in enumerate(samplings) if each.top_k or each.top_p < 1]:
        at = _upload(cut, np.int64, scores)
        weights[at] = _top_k_top_p(scores[at], weights[at], [samplings[index] for index in cut])
    if any(each.min_p for each in samplings):
        weights *= weights >= (min_p * _FULL_WEIGHT).long()
    return _first_to_reach(weights.cumsum(1), uniform)[:, 0]


def _top_k_top_p(scores: Tensor, weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The weights, with zero for each token that top-k or then top-p rules out."""
    vocab = scores.shape[1]
    limits = [(each.top_k if each.top_k > 0 else vocab, each.top_p) for each in samplings]
    top_k, top_p = _upload(limits, np.float64, scores).split(1, 1)
    order = _ranking(scores)
    ranked = weights.gather(1, order) * (torch.arange(vocab, device=scores.device) < top_k)
    lightest = ranked.gather(1, _first_to_reach(ranked.cumsum(1), top_p))
    return torch.empty_like(weights).scatter_(1, order, ranked * (ranked >= lightest))


def _first_to_reach(sums: Tensor, share: Tensor) -> Tensor:
    """[rows, 1]: where the running sums first hold this share, above 0, of their total."""
    total = sums[:, -1:]
    return torch.searchsorted(sums, (share * total).ceil().long().minimum(total))


def _ranking(scores: Tensor) -> Tensor:
    """Likeliest first. Of equal ones the lowest index wins, which `topk` does not promise."""
    return scores.argsort(dim=1, descending=True, stable=True)


def _logprobs(logits: Tensor, tokens: Tensor, rows: Sequence[LogitsRow]) -> list[Tensor]:
    """If any row asks: some token ids, each row's own and then its likeliest, and their values."""
    if all(row.num_top is None for row in rows):
        return []
    ids = tokens[:, None]
    if listing := [index for index, row in enumerate(rows) if row.num_top]:
        at = _upload(listing, np.int64, logits)
        likeliest = _ranking(logits[at])[:, : max(row.num_top or 0 for row in rows)]
        top = ids.new_zeros(len(rows), likeliest.shape[1]).index_copy_(0, at, likeliest)
        ids = torch.cat([ids, top], 1)
    return [ids, logits.log_softmax(1).gather(1, ids)]


def _read(line: list[float], num_top: int | None) -> Sample | ServeError:
    largest, token, *rest = line
    if not math.isfinite(largest):
        return ServeError(NOT_FINITE)
    if num_top is None:
        return Sample(int(token), None)
    ids, values = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    (_, own), *top = zip(map(int, ids), values, strict=True)
    return Sample(int(token), Logprob(own, tuple(top[:num_top])))
