"""Decides which tokens each step computes. Knows token ids and blocks, and no tensor.

There is no prefill phase and no decode phase: each sequence's `num_computed` catches up with
its tokens, under one budget a step. Sequences keep their order of arrival, in which the oldest
is served first and the youngest is preempted first, so none can starve.
"""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

from serve.engines.generate.kv_cache import KvCacheManager
from serve.engines.generate.sequence import Sequence
from serve.engines.generate.step import ScheduledChunk, SchedulerOutput

# A step reads every weight, which on a CPU takes about as long as computing this many tokens.
# So up to here it is cheaper to pad a step than to add one.
CHEAP_PADDING = 12


@dataclass(frozen=True)
class Limits:
    max_sequences: int  # At most `max_tokens`, so that every running sequence can advance.
    max_tokens: int  # At most what the KV cache's spec allows for.
    # Ascending step sizes to aim for where padding costs compute. Empty where it is free.
    buckets: tuple[int, ...] = ()


class Scheduler:
    """Call `schedule`, execute the step, then `advance` or `remove` each of its sequences.

    Any one sequence must fit in the KV cache alone.
    """

    def __init__(self, kv_cache: KvCacheManager, limits: Limits) -> None:
        self.kv_cache = kv_cache
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._limits = limits
        self._finished: list[str] = []  # Since the last step, of those that the executor knows.

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished or cancelled sequence, and free its blocks at once."""
        if sequence.block_tables:
            self.running.remove(sequence)
            self.kv_cache.free(sequence)
        else:
            self.waiting.remove(sequence)
        if sequence.num_cached is not None:
            self._finished.append(sequence.id)

    def schedule(self) -> SchedulerOutput:
        """The next step. It has chunks whenever any sequence is running or waiting."""
        step, self._finished = SchedulerOutput(self._finished), []
        self._grow_block_tables(step)
        prefilling = []
        for sequence in self.running:
            if len(sequence.tokens) - sequence.num_computed == 1:
                step.chunks.append(self._chunk(sequence, 1))
            else:
                prefilling.append(sequence)
        if prefilling or self.waiting:
            self._schedule_prefill(step, prefilling)
        return step

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more tokens are in the KV cache."""
        self.kv_cache.advance(sequence, count)
        sequence.next_logit = max(sequence.next_logit, sequence.num_computed)

    def check(self) -> None:
        """Raise if a block has leaked or is shared wrongly."""
        self.kv_cache.check([*self.running, *self.waiting])

    def _chunk(self, sequence: Sequence, count: int) -> ScheduledChunk:
        start, end = sequence.num_computed, sequence.num_computed + count
        tables = self.kv_cache.block_tables(sequence, end)
        num_logits = max(end - sequence.next_logit, 0)
        return ScheduledChunk(sequence.id, sequence.tokens[start:end], start, tables, num_logits)

    def _grow_block_tables(self, step: SchedulerOutput) -> None:
        """Find room for each sequence's next tokens, at the cost of the youngest sequences."""
        for sequence in self.running:  # Preemption shortens the list from its end.
            while not self.kv_cache.grow(sequence):
                youngest = self.running.pop()
                self.kv_cache.free(youngest)
                self.waiting.appendleft(youngest)
                step.preemptions += 1
                if youngest is sequence:
                    return

    def _schedule_prefill(self, step: SchedulerOutput, prefilling: list[Sequence]) -> None:
        """Share out what the decoding sequences left of the budget, oldest first."""
        num_decoding = len(step.chunks)
        wanted = num_decoding + sum(len(each.tokens) - each.num_computed for each in prefilling)
        while wanted < self._limits.max_tokens and (admitted := self._admit(step)):
            prefilling.append(admitted)
            wanted += len(admitted.tokens) - admitted.num_computed
        budget = self._step_size(wanted, num_decoding) - num_decoding
        for sequence in prefilling:
            if count := min(budget, len(sequence.tokens) - sequence.num_computed):
                step.chunks.append(self._chunk(sequence, count))
                budget -= count

    def _step_size(self, wanted: int, num_decoding: int) -> int:
        """Stop at the bucket below where the one above would waste too much: 140 = 128 + 12."""
        size = min(wanted, self._limits.max_tokens)
        buckets = self._limits.buckets
        above = bisect_left(buckets, size)
        wasteful = 0 < above < len(buckets) and buckets[above] - size > CHEAP_PADDING
        return buckets[above - 1] if wasteful and buckets[above - 1] > num_decoding else size

    def _admit(self, step: SchedulerOutput) -> Sequence | None:
        """Start the oldest waiting sequence if its blocks fit. No other may overtake it."""
        if not self.waiting or len(self.running) >= self._limits.max_sequences:
            return None
        sequence = self.waiting[0]
        if not self.kv_cache.allocate(sequence):
            return None
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            step.prefix_hit_tokens += sequence.num_computed
            step.new_requests.append(sequence.request)
        self.running.append(self.waiting.popleft())
        return sequence
