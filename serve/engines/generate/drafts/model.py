"""Drafts from a smaller model with the same tokenizer.

It has a KV cache of its own, and reads a stream only once drafts for it would pay. So under a load
that leaves no compute to spare, it costs nothing.
"""

import math
import time
from bisect import bisect
from collections.abc import Callable

from quant.runners.decoder import DecoderRunner
from serve.engines.buckets import Warm
from serve.engines.generate.drafts.plan import DraftPlan, learn
from serve.engines.generate.executor import forward, sample, warm_ups
from serve.engines.generate.kv_cache import KvCacheManager
from serve.engines.generate.sampler import LogitsRow, Sample, Sampler
from serve.engines.generate.sequence import Sequence
from serve.engines.generate.step import ScheduledChunk
from serve.engines.generate.timer import StepTimer, Work
from serve.engines.messages import Sampling

# The draft model's confidence in a token falls into a grade. Each stream starts from these chances
# that such a token is right, and learns its own.
_CONFIDENCES, _CHANCES = (0.3, 0.5, 0.7, 0.9), (0.3, 0.5, 0.65, 0.8, 0.95)
_USUAL_CHANCE = 0.7
_SHORT_ANSWER = 32
_HOPE = 0.02  # How quickly a stream that gets no drafts returns to the usual chance.
_GREEDY = LogitsRow(Sampler(Sampling(max_tokens=0, seed=0), (), ()), 0, None, 0)


class _Shadow(Sequence):
    """A stream as the draft model has read it."""

    def __init__(self, stream: Sequence) -> None:
        super().__init__(stream.request, stream.max_length, stream.salt)
        self.stream, self.tokens = stream, stream.tokens
        self.next_logit = len(self.tokens) - 1
        self.guesses: list[tuple[int, int]] = []  # (token, grade), from `num_computed` on.
        self.chances = list(_CHANCES)
        self.usual_chance = _USUAL_CHANCE

    @property
    def num_to_come(self) -> int:
        """A guess: an answer goes on for as long again. Few reach their `max_tokens`."""
        generated = len(self.tokens) - len(self.request.prompt)
        return max(min(max(generated, _SHORT_ANSWER), self.max_length - len(self.tokens)), 1)

    def review(self) -> int:
        """Learns from the last guesses. Returns how many of them the KV cache rightly holds."""
        right, actual = 0, self.tokens[self.num_computed :] if self.guesses else ()
        for (guess, grade), token in zip(self.guesses, actual, strict=False):
            self.chances[grade] = learn(self.chances[grade], guess == token)
            self.usual_chance = learn(self.usual_chance, guess == token)
            if guess != token:
                break
            right += 1
        self.usual_chance += _HOPE * (_USUAL_CHANCE - self.usual_chance)
        # The last guess was not read, and the last token must be read again for its logits.
        held = max(min(right, len(self.guesses) - 1, len(actual) - 1), 0)
        self.guesses = []
        return held


class ModelDrafter:
    def __init__(
        self, runner: DecoderRunner, kv_cache: KvCacheManager, max_context: int, vocab_size: int
    ) -> None:
        """`vocab_size` is the served model's. Either may pad its table further than the other."""
        self._runner, self._kv_cache, self._max_context = runner, kv_cache, max_context
        self._vocab_size = min(vocab_size, runner.config.vocab_size)
        self._timer = StepTimer()
        self._shadows: dict[str, _Shadow] = {}

    def propose(self, plan: DraftPlan) -> None:
        shadows = [self._shadow(stream) for stream in plan.drafts]
        while chunks := self._chunks(self._worthwhile(shadows, plan)):
            started = time.perf_counter()
            samples = self._run(chunks)
            seconds = time.perf_counter() - started
            self._timer.record(Work.of(chunks.values()), seconds)
            plan.spend(seconds)
            shadows = [each for each, got in samples.items() if self._offer(each, got, plan)]

    def forget(self, request_id: str) -> None:
        if shadow := self._shadows.pop(request_id, None):
            self._kv_cache.free(shadow)

    def warm_ups(self, warm: Warm) -> dict[str, Callable[[], object]]:
        return {f"draft_{label}": call for label, call in warm_ups(self._runner, warm).items()}

    def _shadow(self, stream: Sequence) -> _Shadow:
        if (shadow := self._shadows.get(stream.id)) is None:
            shadow = self._shadows[stream.id] = _Shadow(stream)
        self._kv_cache.advance(shadow, shadow.review())
        return shadow

    def _worthwhile(self, shadows: list[_Shadow], plan: DraftPlan) -> list[_Shadow]:
        """Those whose next guess should repay its share of a step of the draft model."""
        work = Work()
        for shadow in shadows:
            work = work.with_chunk(len(shadow.tokens), 1)

        def seconds(shadow: _Shadow) -> float:
            """What it has yet to read is a cost of all the tokens still to come."""
            unread = self._timer.seconds(work.with_chunk(shadow.num_computed, shadow.num_pending))
            step = self._timer.seconds(work)
            return (
                step / len(shadows) + (unread - step) / shadow.num_to_come
            ) * self._timer.is_measured

        return [e for e in shadows if plan.pays(e.stream, e.usual_chance, seconds(e))]

    def _chunks(self, shadows: list[_Shadow]) -> dict[_Shadow, ScheduledChunk]:
        """What each has yet to read, as far as one step and the KV cache hold it."""
        chunks, room, cache = {}, self._runner.token_buckets[-1], self._kv_cache
        for shadow in shadows:
            ahead = len(shadow.guesses)
            if not room or len(shadow.tokens) + ahead > self._max_context:
                continue
            if not ((shadow.block_tables or cache.allocate(shadow)) and cache.grow(shadow, ahead)):
                continue
            if ahead:
                start, tokens = len(shadow.tokens) + ahead - 1, [shadow.guesses[-1][0]]
            else:
                start = shadow.num_computed
                tokens = [t * (t < self._vocab_size) for t in shadow.tokens[start : start + room]]
            end = start + len(tokens)
            tables = cache.block_tables(shadow, end)
            caught_up = end >= len(shadow.tokens)
            chunks[shadow] = ScheduledChunk(shadow.id, tokens, start, tables, int(caught_up))
            room -= len(tokens)
        return chunks

    def _run(self, chunks: dict[_Shadow, ScheduledChunk]) -> dict[_Shadow, Sample]:
        hidden = forward(self._runner, chunks.values())
        for shadow, chunk in chunks.items():
            if not shadow.guesses:
                self._kv_cache.advance(shadow, len(chunk.tokens))
        if not (ready := [shadow for shadow, chunk in chunks.items() if chunk.num_logits]):
            return {}
        logits = self._runner.logits(hidden)[:, : self._vocab_size]
        samples = zip(ready, sample(logits, [_GREEDY] * len(ready)), strict=True)
        return {shadow: each for shadow, each in samples if isinstance(each, Sample)}

    def _offer(self, shadow: _Shadow, guess: Sample, plan: DraftPlan) -> bool:
        assert guess.logprob is not None
        grade = bisect(_CONFIDENCES, math.exp(guess.logprob.value))
        shadow.guesses.append((guess.token, grade))
        return plan.offer(shadow.stream, guess.token, shadow.chances[grade])
