"""The engine of language models. A step is: schedule, compute, hand out the tokens."""

import time
from collections.abc import Callable
from functools import partial

from quant.runners.decoder import DecoderRunner
from serve.engines.buckets import Warm, to_warm
from serve.engines.generate.compute import Outcome, compute
from serve.engines.generate.scheduler import Scheduler
from serve.engines.generate.stream import Stream, validate
from serve.engines.lifecycle import Lifecycle
from serve.engines.messages import (
    EngineInfo,
    StepStats,
    TextCard,
    TextLoad,
    TextRequest,
    TextUpdate,
)
from serve.errors import InvalidArgument


class TextEngine:
    """Generates for many requests at once. All calls come from one thread."""

    def __init__(
        self,
        card: TextCard,
        info: EngineInfo,
        runner: DecoderRunner,
        scheduler: Scheduler[Stream],
        lifecycle: Lifecycle,
        warm: Warm,
    ) -> None:
        self.card = card
        self.info = info
        self._runner = runner
        self._scheduler = scheduler
        self._lifecycle = lifecycle
        self._warm = warm
        self._end_tokens = runner.config.end_tokens
        if card.tokenizer.end_token is not None:
            self._end_tokens |= {card.tokenizer.end_token}
        self._streams: dict[str, Stream] = {}
        # Last updates of requests that needed no compute. The next step delivers them.
        self._settled: dict[str, TextUpdate] = {}

    @property
    def idle(self) -> bool:
        return not self._streams and not self._settled

    @property
    def load(self) -> TextLoad:
        scheduler, pool = self._scheduler, self._scheduler.pool
        usage = 1 - pool.num_free / pool.num_blocks
        return TextLoad(len(scheduler.running), len(scheduler.waiting), usage)

    def warm(self) -> None:
        """Compile and run the buckets that the settings name. Raises QuantError."""
        runner = self._runner
        buckets: dict[str, Callable[[], object]] = {}
        for size in to_warm(self._warm, runner.token_buckets):
            buckets[f"tokens_{size}"] = partial(runner.warm_tokens, size)
        for size in to_warm(self._warm, runner.head_buckets):
            buckets[f"head_{size}"] = partial(runner.warm_head, size)
        self._lifecycle.warm(buckets)

    def check(self) -> None:
        """Raises RuntimeLostError if the weights are damaged. Any thread may call this one."""
        self._lifecycle.runtime.check()

    def add(self, request: TextRequest) -> None:
        """Queue a request. A bad one gets its error from the next step.

        A request that is sent again under its id replaces its earlier self.
        """
        self.cancel(request.id)
        try:
            validate(request, self.card.vocab_size, self.card.max_context)
        except InvalidArgument as error:
            self._settled[request.id] = TextUpdate(request.id, error=error)
            return
        stream = Stream(request, self.card.max_context, self._end_tokens)
        if stream.prompt_logprobs is None and (reason := stream.finish_reason()):
            self._settled[request.id] = TextUpdate(request.id, finish_reason=reason)
        else:
            self._streams[request.id] = stream
            self._scheduler.add(stream)

    def cancel(self, request_id: str) -> None:
        """Drop a request and free its blocks. It gets no more updates. Unknown ids are fine."""
        self._settled.pop(request_id, None)
        if stream := self._streams.pop(request_id, None):
            self._scheduler.remove(stream)

    def step(self) -> tuple[list[TextUpdate], StepStats]:
        """Run the model once. Returns at most one update for each request.

        Raises RuntimeLostError rather than answer from a lost device or damaged weights.
        """
        started = time.perf_counter()
        updates = list(self._settled.values())
        self._settled.clear()
        step = self._scheduler.schedule()
        outcomes = compute(self._runner, step.work) if step.work else []
        self._lifecycle.runtime.check(failed=any(outcome.error for outcome in outcomes))
        seconds = time.perf_counter() - started

        prefill_tokens = generated_tokens = 0
        for (stream, count), outcome in zip(step.work, outcomes, strict=True):
            if stream.queue_seconds is None:
                stream.queue_seconds = started - stream.added_at
            stream.compute_seconds += seconds
            if count > 1 or outcome.token is None or len(stream.tokens) == stream.prompt_length:
                prefill_tokens += count
            if update := self._apply(stream, count, outcome, len(outcomes)):
                updates.append(update)
                generated_tokens += len(update.tokens)

        if not self._streams and self.load.kv_usage:
            self._scheduler.check()  # Blocks are held and nobody holds them: say how.
        self._lifecycle.report()
        return updates, StepStats(
            seconds=time.perf_counter() - started,
            sequences=len(outcomes),
            prefill_tokens=prefill_tokens,
            generated_tokens=generated_tokens,
            prefix_hit_tokens=step.prefix_hit_tokens,
            preemptions=step.preemptions,
        )

    def _apply(
        self, stream: Stream, count: int, outcome: Outcome, batch_size: int
    ) -> TextUpdate | None:
        if outcome.error:
            self.cancel(stream.id)  # Before `advance`, which would publish this step's blocks.
            return TextUpdate(stream.id, error=outcome.error)
        self._scheduler.advance(stream, count)
        if stream.prompt_logprobs is not None:
            stream.prompt_logprobs += outcome.prompt_logprobs
        if outcome.token is None:
            return None
        update = stream.extend(outcome.token, outcome.logprob, batch_size)
        if update.finish_reason:
            self.cancel(stream.id)
        return update
