"""Runs the scheduler's steps: the decoder, its head, then sampling. Every tensor is behind it."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from quant.runners.decoder import Chunk, DecoderRunner
from serve.engines.buckets import Warm, to_warm
from serve.engines.generate.constraints import Constraints
from serve.engines.generate.device_sampler import sample_on_device
from serve.engines.generate.sampler import LogitsRow, Sample, Sampler, sample_on_host
from serve.engines.generate.step import ChunkResult, ScheduledChunk, SchedulerOutput, StepResult
from serve.engines.lifecycle import client_error
from serve.errors import ServeError


class Executor:
    """Holds the model, the KV cache's contents and each request's sampling state."""

    def __init__(self, runner: DecoderRunner, constraints: Constraints) -> None:
        self.runner = runner
        self.constraints = constraints
        self._samplers: dict[str, Sampler] = {}

    def warm_ups(self, warm: Warm) -> dict[str, Callable[[], object]]:
        """For each bucket that `warm` names, its label and a call that warms it."""
        runner, calls = self.runner, dict[str, Callable[[], object]]()
        for size in to_warm(warm, runner.token_buckets):
            calls[f"tokens_{size}"] = partial(runner.warm_tokens, size)
        for size in to_warm(warm, runner.head_buckets):
            calls[f"head_{size}"] = partial(runner.warm_head, size)
        return calls

    def execute(self, step: SchedulerOutput) -> StepResult:
        """Only a request that fails alone gets an error."""
        for request_id in step.finished:
            del self._samplers[request_id]
        for new in step.new_requests:
            self._samplers[new.id] = Sampler(
                new.sampling,
                new.prompt,
                new.generated,
                new.end_tokens,
                self.constraints.take(new.id),
            )
        self.constraints.begin_masks(self._samplers[chunk.id].constraint for chunk in step.chunks)
        results = self._run_or_halve(step.chunks) if step.chunks else []
        for chunk, result in zip(step.chunks, results, strict=True):
            if result.token is not None:
                self._samplers[chunk.id].accept(result.token)
        return StepResult(results)

    def _run_or_halve(self, chunks: Sequence[ScheduledChunk]) -> list[ChunkResult]:
        """No sampler is changed and the KV cache only gets the same values again, so a step that
        failed can be repeated in halves."""
        try:
            return self._run(chunks)
        except Exception as error:
            if len(chunks) == 1:
                return [ChunkResult(error=client_error(error))]
        half = len(chunks) // 2
        return self._run_or_halve(chunks[:half]) + self._run_or_halve(chunks[half:])

    def _run(self, chunks: Sequence[ScheduledChunk]) -> list[ChunkResult]:
        inputs, results = [], []
        rows, owners = list[LogitsRow](), list[ChunkResult]()
        for request_id, tokens, start, block_tables, num_logits in chunks:
            inputs.append(Chunk(tokens, start, block_tables, num_logits))
            results.append(result := ChunkResult())
            sampler, end = self._samplers[request_id], start + len(tokens)
            for position in range(end - num_logits + 1, end + 1):
                rows.append(sampler.row(position))
                owners.append(result)
        samples = self._sample_hidden(self.runner.forward(inputs), rows)

        for row, result, sample in zip(rows, owners, samples, strict=True):
            if isinstance(sample, ServeError):
                result.error = sample
            elif row.given is None:
                result.token, result.logprob = sample
            elif sample.logprob is not None:
                result.prompt_logprobs.append(sample.logprob)
        return results

    def _sample_hidden(
        self, hidden: Tensor, rows: Sequence[LogitsRow]
    ) -> list[Sample | ServeError]:
        """A scored prompt needs a row for every token. The head takes a bounded number at once."""
        most, samples = self.runner.head_buckets[-1], list[Sample | ServeError]()
        for first in range(0, len(rows), most):
            part = hidden if len(rows) <= most else hidden[first : first + most]
            samples += _sample(self.runner.logits(part), rows[first : first + most])
        return samples


def _sample(logits: Tensor, rows: Sequence[LogitsRow]) -> list[Sample | ServeError]:
    # On a CPU, numpy one row at a time is far faster than torch.
    return sample_on_host(logits.numpy(), rows) if logits.is_cpu else sample_on_device(logits, rows)
