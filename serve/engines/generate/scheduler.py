"""Decides which tokens each step computes. Knows token ids and blocks, and no tensor.

There is no prefill phase and no decode phase: each sequence's `num_computed` catches up with
its tokens, under one budget a step. Sequences keep their order of arrival, in which the oldest
is served first and the youngest is preempted first, so none can starve.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from serve.engines.generate.blocks import BlockPool, hash_block

# A step reads every weight, which on a CPU takes about as long as computing this many tokens.
# So up to here it is cheaper to pad a step than to add one.
CHEAP_PADDING = 12


@dataclass(slots=True, eq=False)
class Sequence:
    """The tokens of one request so far, and how many of them the KV cache holds."""

    tokens: list[int]
    # The first position whose logits are still needed. A prefix hit stops short of it.
    next_logit: int
    num_computed: int = 0
    block_table: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    # Tokens that the prefix cache supplied when it was first admitted.
    num_cached: int | None = None


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_sequences: int  # At most `max_tokens`, so that every running sequence can advance.
    max_tokens: int
    # Ascending step sizes to aim for where padding costs compute. Empty where it is free.
    buckets: tuple[int, ...] = ()
    prefix_cache: bool = True


@dataclass(slots=True)
class Step(Generic[S]):
    """Each sequence to run, with the number of its next tokens to compute."""

    work: list[tuple[S, int]] = field(default_factory=list)
    prefix_hit_tokens: int = 0
    preemptions: int = 0


class Scheduler(Generic[S]):
    """Call `schedule`, compute the step, then `advance` or `remove` each of its sequences.

    Any one sequence must fit in the pool alone.
    """

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self.running: list[S] = []
        self.waiting: deque[S] = deque()
        self._limits = limits

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Forget a finished or cancelled sequence, and free its blocks at once."""
        if sequence.block_table:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> Step[S]:
        """The next step. It has work whenever any sequence is running or waiting."""
        step: Step[S] = Step()
        self._grow_block_tables(step)
        prefilling = []
        for sequence in self.running:
            if len(sequence.tokens) - sequence.num_computed == 1:
                step.work.append((sequence, 1))
            else:
                prefilling.append(sequence)
        if prefilling or self.waiting:
            self._schedule_prefill(step, prefilling)
        return step

    def advance(self, sequence: S, count: int) -> None:
        """Record that `count` more tokens are in the KV cache."""
        size = self._limits.block_size
        full_before = sequence.num_computed // size
        sequence.num_computed += count
        sequence.next_logit = max(sequence.next_logit, sequence.num_computed)
        full = sequence.num_computed // size
        if full > full_before and self._limits.prefix_cache:
            for index, block_hash in enumerate(
                self._hashes(sequence, full_before, full), full_before
            ):
                self.pool.publish(sequence.block_table[index], block_hash)

    def check(self) -> None:
        """Raise if a block has leaked or is shared wrongly."""
        self.pool.check(sequence.block_table for sequence in (*self.running, *self.waiting))

    def _grow_block_tables(self, step: Step[S]) -> None:
        """Find room for each sequence's newest token, at the cost of the youngest sequences."""
        size = self._limits.block_size
        for sequence in self.running:  # Preemption shortens the list from its end.
            while len(sequence.tokens) > len(sequence.block_table) * size:
                if blocks := self.pool.acquire(1):
                    sequence.block_table += blocks
                    continue
                youngest = self.running.pop()
                self._release(youngest)
                self.waiting.appendleft(youngest)
                step.preemptions += 1
                if youngest is sequence:
                    return

    def _schedule_prefill(self, step: Step[S], prefilling: list[S]) -> None:
        """Share out what the decoding sequences left of the budget, oldest first."""
        num_decoding = len(step.work)
        wanted = num_decoding + sum(len(each.tokens) - each.num_computed for each in prefilling)
        while wanted < self._limits.max_tokens and (admitted := self._admit(step)):
            prefilling.append(admitted)
            wanted += len(admitted.tokens) - admitted.num_computed
        budget = self._step_size(wanted, num_decoding) - num_decoding
        for sequence in prefilling:
            if count := min(budget, len(sequence.tokens) - sequence.num_computed):
                step.work.append((sequence, count))
                budget -= count

    def _step_size(self, wanted: int, num_decoding: int) -> int:
        """Stop at the bucket below where the one above would waste too much: 140 = 128 + 12."""
        size = min(wanted, self._limits.max_tokens)
        buckets = self._limits.buckets
        above = bisect_left(buckets, size)
        wasteful = 0 < above < len(buckets) and buckets[above] - size > CHEAP_PADDING
        return buckets[above - 1] if wasteful and buckets[above - 1] > num_decoding else size

    def _admit(self, step: Step[S]) -> S | None:
        """Start the oldest waiting sequence if all its tokens fit. No other may overtake it."""
        limits = self._limits
        if not self.waiting or len(self.running) >= limits.max_sequences:
            return None
        sequence = self.waiting[0]
        reusable = sequence.next_logit // limits.block_size if limits.prefix_cache else 0
        cached = self.pool.lookup(self._hashes(sequence, 0, reusable))
        num_blocks = -(-len(sequence.tokens) // limits.block_size)
        block_table = self.pool.acquire(num_blocks - len(cached), cached)
        if block_table is None:
            return None
        sequence.block_table = block_table
        sequence.num_computed = len(cached) * limits.block_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            step.prefix_hit_tokens += sequence.num_computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.block_table)
        sequence.block_table = []
        sequence.num_computed = 0

    def _hashes(self, sequence: S, first: int, end: int) -> Iterator[bytes]:
        """The hashes of a range of full blocks, each computed once and only when it is read."""
        size, hashes = self._limits.block_size, sequence.block_hashes
        for index in range(first, end):
            if index == len(hashes):
                tokens = sequence.tokens[index * size : (index + 1) * size]
                hashes.append(hash_block(hashes[-1] if hashes else b"", tokens))
            yield hashes[index]
