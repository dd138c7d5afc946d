"""Turns a step's work into tokens: the decoder, its head, then each row's sampler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from quant.runners.decoder import Chunk, DecoderRunner
from serve.engines.generate.sampler import NonFiniteLogits, logprob
from serve.engines.generate.stream import Stream
from serve.engines.lifecycle import client_error
from serve.engines.messages import Array, Logprob
from serve.errors import ServeError

_NOT_FINITE = "the model's logits for this request are not finite"


@dataclass(slots=True)
class Outcome:
    """What one step gave one stream."""

    token: int | None = None  # None until the stream has caught up with its tokens.
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    error: ServeError | None = None


# A row of logits: whose it is, the position that it predicts, and where its result goes.
_Row = tuple[Stream, int, Outcome]


def compute(runner: DecoderRunner, work: Sequence[tuple[Stream, int]]) -> list[Outcome]:
    """One outcome for each stream. Only a stream that fails alone gets an error.

    No stream is changed and the KV cache only gets the same values again, so a step that
    failed can be repeated in halves.
    """
    try:
        return _compute(runner, work)
    except Exception as error:
        if len(work) == 1:
            return [Outcome(error=client_error(error))]
    half = len(work) // 2
    return compute(runner, work[:half]) + compute(runner, work[half:])


def _compute(runner: DecoderRunner, work: Sequence[tuple[Stream, int]]) -> list[Outcome]:
    chunks, outcomes = [], []
    rows: list[_Row] = []
    for stream, count in work:
        start, end = stream.num_computed, stream.num_computed + count
        predicted = range(stream.next_logit + 1, end + 1)
        chunks.append(Chunk(stream.tokens[start:end], start, stream.block_table, len(predicted)))
        outcomes.append(outcome := Outcome())
        for position in predicted:
            rows.append((stream, position, outcome))
    hidden = runner.forward(chunks)

    # A scored prompt needs a row for every token. The head takes a bounded number at a time.
    most = runner.head_buckets[-1]
    for first in range(0, len(rows), most):
        logits = runner.logits(hidden if len(rows) <= most else hidden[first : first + most])
        _read(logits, rows[first : first + most])
    return outcomes


def _read(logits: torch.Tensor, rows: Sequence[_Row]) -> None:
    if logits.is_cpu:
        _read_on_host(logits, rows)  # numpy's argmax is far faster than torch's on a CPU.
    else:
        _read_on_device(logits, rows)


def _read_on_host(logits: torch.Tensor, rows: Sequence[_Row]) -> None:
    for values, (stream, position, outcome) in zip(logits.numpy(), rows, strict=True):
        try:
            _read_row(values, stream, position, outcome)
        except NonFiniteLogits:
            outcome.error = ServeError(_NOT_FINITE)


def _read_on_device(logits: torch.Tensor, rows: Sequence[_Row]) -> None:
    """Settle greedy rows where they are, and copy only the others to the host."""
    largest, best = logits.max(dim=1)
    tokens = torch.where(largest.abs() < math.inf, best, -1).tolist()
    others = []
    for index, (stream, position, outcome) in enumerate(rows):
        if stream.sampler.argmax_only and position == len(stream.tokens) and tokens[index] >= 0:
            outcome.token = tokens[index]
        else:
            others.append(index)
    if others:
        _read_on_host(logits[others].cpu(), [rows[index] for index in others])


def _read_row(logits: Array, stream: Stream, position: int, outcome: Outcome) -> None:
    sampling = stream.sampling
    if position < len(stream.tokens):
        scored = logprob(logits, stream.tokens[position], sampling.prompt_logprobs or 0)
        outcome.prompt_logprobs.append(scored)
        return
    outcome.token = stream.sampler.choose(logits, position)
    if sampling.logprobs is not None:
        outcome.logprob = logprob(logits, outcome.token, sampling.logprobs)
