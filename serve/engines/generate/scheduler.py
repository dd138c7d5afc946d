"""Decides which tokens each step computes. Knows token ids and blocks, and no tensor.

There is no prefill phase and no decode phase: each sequence's `num_computed` catches up with
its tokens, under a budget of tokens and one of time. The oldest sequence advances in every step,
and the youngest is preempted first, so none can starve. A prompt's tokens wait for their picture's
features, and the tower makes those within the same budget of time.
"""

import itertools
import math
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from operator import attrgetter

from serve.engines.generate.kv_cache import KvCacheManager
from serve.engines.generate.sequence import Sequence
from serve.engines.generate.step import ScheduledChunk, ScheduledTile, SchedulerOutput
from serve.engines.generate.tiles import TileScheduler
from serve.engines.generate.timer import StepTimer, Work

# A step reads every weight, which on a CPU takes about as long as computing this many tokens.
# So up to here it is cheaper to pad a step than to add one.
CHEAP_PADDING = 12
# By default, prompts may stretch a step to this many times what its streams need, or to a time
# that no reader notices. Shorter steps would spend a prompt's time on reading the weights.
STRETCH, UNNOTICED_SECONDS = 3.0, 0.035
# Whatever the budget, prompts may add this much to a step's time, and this many tokens. Less would
# slow them many times over, and hardly help a stream.
LEAST_STRETCH, LEAST_TOKENS = 1.25, 8
# The oldest prompt's share of a step, however many shorter ones pass it.
OLDEST_SHARE = 0.25

_arrival, _num_pending = attrgetter("arrival"), attrgetter("num_pending")


@dataclass(frozen=True)
class Limits:
    max_sequences: int  # At most `max_tokens`, so that every running sequence can advance.
    max_tokens: int  # At most what the KV cache's spec allows for.
    # Ascending step sizes to aim for where padding costs compute. Empty where it is free.
    buckets: tuple[int, ...] = ()
    max_seconds: float | None = None  # Of a step that a stream waits for. None goes by STRETCH.
    kept_tiles: int = 0  # Those whose features are kept though no sequence needs them.


class Scheduler:
    """Call `schedule`, execute the step and tell `timer`, then `advance` or `remove` each of its
    sequences. Tell `tiles` of a tile that is done.

    Any one sequence must fit in the KV cache alone.
    """

    def __init__(self, kv_cache: KvCacheManager, limits: Limits) -> None:
        self.kv_cache, self.timer = kv_cache, StepTimer(limits.buckets)
        self.running: list[Sequence] = []  # Both are in order of arrival.
        self.waiting: list[Sequence] = []
        self.tiles = TileScheduler(limits.max_tokens, limits.kept_tiles)
        self._is_towers_turn = False
        self._limits = limits
        self._arrivals = itertools.count()
        self._finished: list[str] = []  # Since the last step, of those that the executor knows.

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        sequence.num_uncached = len(sequence.tokens) - self.kv_cache.num_cached(sequence)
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
        """The next step. It has chunks or a tile whenever any sequence is running or waiting."""
        step, self._finished = SchedulerOutput(self._finished), []
        self._grow_block_tables(step)
        prefilling = []
        for sequence in self.running:
            if sequence.num_pending == 1 and sequence.num_computed >= sequence.tiles_end:
                step.chunks.append(self._chunk(sequence, 1))
            else:
                prefilling.append(sequence)
        if prefilling or self.waiting:
            self._admit(step, prefilling)
        if prefilling:
            self._schedule_prefill(step, prefilling)
        step.evicted_tiles = self.tiles.evict(self.running)
        return step

    def chunk_with_drafts(self, sequence: Sequence, drafts: list[int]) -> ScheduledChunk:
        """A decoding sequence's chunk. Drafts take only blocks that are free, or are left out."""
        if not self.kv_cache.grow(sequence, len(drafts)):
            return self._chunk(sequence, 1)
        tokens, start = [sequence.tokens[-1], *drafts], sequence.num_computed
        tables = self.kv_cache.block_tables(sequence, start + len(tokens))
        return ScheduledChunk(sequence.id, tokens, start, tables, len(tokens), len(drafts))

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that `count` more of its tokens are in the KV cache."""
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
                youngest.num_uncached = len(youngest.tokens)
                insort(self.waiting, youngest, key=_arrival)
                step.preemptions += 1
                if youngest is sequence:
                    return

    def _admit(self, step: SchedulerOutput, prefilling: list[Sequence]) -> None:
        """Start sequences in order until a step is full: one that starts later may find its prefix
        cached. Then start those that are far shorter than the oldest prompt, which they will pass.

        None takes the blocks or the place in the batch that the head of the queue needs.
        """
        room = self._limits.max_tokens - len(step.chunks)
        while self.waiting and self._may_start_first(prefilling, room):
            if not self._start(self.waiting[0], step, prefilling):
                return
        while self.waiting and prefilling:
            short = prefilling[0].num_pending // 2
            passing = sum(each.num_pending for each in prefilling if each.num_pending <= short)
            shortest = min(self.waiting, key=attrgetter("num_uncached"))
            if passing >= room or shortest.num_uncached > short:
                return
            if shortest is not self.waiting[0] and not self._has_room(shortest, self.waiting[0]):
                return
            if not self._start(shortest, step, prefilling):
                return

    def _has_room(self, *sequences: Sequence) -> bool:
        places = self._limits.max_sequences - len(self.running)
        return len(sequences) <= places and self.kv_cache.has_room(sequences)

    def _may_start_first(self, prefilling: list[Sequence], room: int) -> bool:
        if prefilling and self.waiting[0].arrival < prefilling[0].arrival:
            return room > 0
        return sum(map(_num_pending, prefilling)) < room

    def _start(self, sequence: Sequence, step: SchedulerOutput, prefilling: list[Sequence]) -> bool:
        if len(self.running) >= self._limits.max_sequences or not self.kv_cache.allocate(sequence):
            return False
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            step.prefix_hit_tokens += sequence.num_computed
            step.new_requests.append(sequence.request)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_arrival)
        insort(prefilling, sequence, key=_arrival)
        return True

    def _schedule_prefill(self, step: SchedulerOutput, prefilling: list[Sequence]) -> None:
        streams = Work.of(step.chunks)
        budget = self._budget(streams, prefilling)
        ready = {each: count for each in prefilling if (count := self.tiles.num_ready(each))}
        if wanted := self.tiles.choose(prefilling):
            # One stage of the tower may fill the budget, so it takes turns with the tokens.
            self._is_towers_turn = not (ready and self._is_towers_turn)
            if self._is_towers_turn or budget == math.inf:
                sequence, tile = wanted
                step.tile = ScheduledTile(sequence.id, tile, budget - self.timer.seconds(streams))
        if ready and (step.tile is None or budget == math.inf):
            self._share_tokens(step, _Shares(ready), streams, budget)

    def _budget(self, streams: Work, prefilling: list[Sequence]) -> float:
        """The seconds that the step may take."""
        # A short prompt should no more wait for a long step than a stream should.
        has_short = min(map(_num_pending, prefilling)) * 8 <= prefilling[0].num_pending
        if not (self.timer.is_measured and (streams.tokens or has_short)):
            return math.inf
        alone = self.timer.seconds(streams)
        budget = self._limits.max_seconds or max(STRETCH * alone, UNNOTICED_SECONDS)
        return max(budget, LEAST_STRETCH * alone)

    def _share_tokens(
        self, step: SchedulerOutput, shares: "_Shares", streams: Work, budget: float
    ) -> None:
        """Share out the most tokens that both budgets leave."""
        most = min(self._limits.max_tokens - streams.tokens, shares.total)

        def seconds(count: int) -> float:
            work = streams
            for sequence, share in shares.of(count).items():
                work = work.with_chunk(sequence.num_computed, share)
            return self.timer.seconds(work)

        if budget < math.inf:
            most = bisect_right(range(1, most + 1), budget, min(LEAST_TOKENS, most), key=seconds)
        count = self._step_size(streams.tokens + most, streams.tokens) - streams.tokens
        step.chunks += (self._chunk(*each) for each in shares.of(count).items())

    def _step_size(self, size: int, num_decoding: int) -> int:
        """Stop at the bucket below where the one above would waste too much: 140 = 128 + 12."""
        buckets = self._limits.buckets
        above = bisect_left(buckets, size)
        wasteful = 0 < above < len(buckets) and buckets[above] - size > CHEAP_PADDING
        return buckets[above - 1] if wasteful and buckets[above - 1] > num_decoding else size


class _Shares:
    """Divides a step's tokens among prompts: the oldest's share, and the rest shortest first."""

    def __init__(self, ready: dict[Sequence, int]) -> None:
        """`ready` has the tokens that each can take, in order of arrival."""
        self.total = sum(ready.values())
        self._ready, self._oldest = ready, next(iter(ready))
        self._shortest_first = sorted(ready, key=_num_pending)

    def of(self, count: int) -> dict[Sequence, int]:
        reserved = min(max(int(count * OLDEST_SHARE), 1), self._ready[self._oldest])
        shares, left = {self._oldest: reserved}, count - reserved
        for sequence in self._shortest_first:
            if not left:
                break
            had = shares.get(sequence, 0)
            shares[sequence] = min(had + left, self._ready[sequence])
            left -= shares[sequence] - had
        return shares
