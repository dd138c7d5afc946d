import random
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from serve.engines.generate.blocks import BlockPool
from serve.engines.generate.scheduler import Limits, Scheduler, Sequence

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Simulation:
    """Drives a scheduler as the engine does. A cache slot holds the prefix it was made from."""

    def __init__(self, num_blocks=256, block_size=4, max_sequences=8, max_tokens=256, **limits):
        self.limits = Limits(block_size, max_sequences, max_tokens, **limits)
        self.scheduler = Scheduler(BlockPool(num_blocks), self.limits)
        self.slots = {}
        self.wanted = {}  # Final lengths, in order of arrival.
        self.logits = {}

    def add(self, prompt, new_tokens, scored=False):
        sequence = Sequence(list(prompt), 0 if scored else len(prompt) - 1)
        self.wanted[sequence] = len(prompt) + new_tokens
        self.logits[sequence] = list(range(sequence.next_logit, self.wanted[sequence] - 1))
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.wanted[sequence]
        self.scheduler.remove(sequence)

    def slot(self, sequence, position):
        index, offset = divmod(position, self.limits.block_size)
        return sequence.block_table[index], offset

    def step(self):
        scheduler = self.scheduler
        running = scheduler.running[:]
        step = scheduler.schedule()
        assert [*scheduler.running, *scheduler.waiting] == list(self.wanted), "order of arrival"
        assert len(scheduler.running) <= self.limits.max_sequences
        assert sum(count for _, count in step.work) <= self.limits.max_tokens
        scheduled = dict(step.work)
        assert len(scheduled) == len(step.work)
        assert not self.wanted or next(iter(self.wanted)) in scheduled, "the oldest advances"
        for spared in running[: len(running) - step.preemptions]:
            assert spared in scheduled or len(spared.tokens) - spared.num_computed > 1

        for sequence, count in step.work:
            assert 0 < count <= len(sequence.tokens) - sequence.num_computed
            for position in range(sequence.num_computed, sequence.num_computed + count):
                self.slots[self.slot(sequence, position)] = sequence.tokens[: position + 1]
        for sequence, count in step.work:
            end = sequence.num_computed + count
            for position in range(end):
                assert self.slots[self.slot(sequence, position)] == sequence.tokens[: position + 1]
            assert sequence.next_logit >= sequence.num_computed, "a hit skipped needed logits"
            for position in range(sequence.next_logit, end):
                assert self.logits[sequence].pop(0) == position
            scheduler.advance(sequence, count)
            if end == len(sequence.tokens):
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == self.wanted[sequence]:
                    assert not self.logits[sequence]
                    self.remove(sequence)
        scheduler.check()
        return step

    def finish(self):
        # The oldest sequence advances in every step and is never preempted.
        most_steps = sum(self.wanted.values())
        steps = []
        while self.wanted:
            steps.append(self.step())
            assert len(steps) <= most_steps
        assert self.scheduler.pool.num_free == self.scheduler.pool.num_blocks
        return steps


def sizes(steps):
    return [sum(count for _, count in step.work) for step in steps]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    num_blocks=st.integers(2, 24),
    block_size=st.sampled_from([1, 2, 4]),
    max_sequences=st.integers(1, 6),
    spare_tokens=st.integers(0, 58),
    buckets=st.sampled_from([(), (1, 4, 32, 64)]),
    prefix_cache=st.booleans(),
)
def test_no_block_is_leaked_or_shared_wrongly_and_no_request_starves(
    seed, num_blocks, block_size, max_sequences, spare_tokens, buckets, prefix_cache
):
    rng = random.Random(seed)
    simulation = Simulation(
        num_blocks,
        block_size,
        max_sequences,
        max_sequences + spare_tokens,
        buckets=buckets,
        prefix_cache=prefix_cache,
    )
    context = num_blocks * block_size
    stems = [rng.choices([0, 1], k=context) for _ in range(2)]
    for _ in range(40):
        while rng.random() < 0.3:
            length = rng.randint(1, rng.randint(1, context - 1))
            prompt = [*rng.choice(stems)[: length - 1], rng.randrange(3)]
            simulation.add(prompt, rng.randint(1, context - length), scored=rng.random() < 0.2)
        if simulation.wanted and rng.random() < 0.1:
            simulation.remove(rng.choice(list(simulation.wanted)))
        simulation.step()
    simulation.finish()


def test_a_long_prompt_is_chunked_and_does_not_pause_a_stream():
    simulation = Simulation(max_tokens=16)
    talker = simulation.add([1], 20)
    simulation.step()
    reader = simulation.add(range(40), 1)
    assert [simulation.step().work for _ in range(3)] == [
        [(talker, 1), (reader, count)] for count in (15, 15, 10)
    ]


def test_a_chunk_stops_at_a_bucket_only_where_padding_would_waste_much():
    for length, buckets, expected in [
        (140, BUCKETS, [128, 12]),
        (500, BUCKETS, [256, 244]),
        (21, BUCKETS, [21]),
        (140, (), [140]),
    ]:
        simulation = Simulation(buckets=buckets)
        simulation.add(range(length), 1)
        assert sizes(simulation.finish()) == expected


def test_a_repeated_prompt_is_computed_only_from_its_last_block():
    simulation = Simulation()
    for scored, expected in [(False, 16), (False, 4), (True, 16)]:
        sequence = simulation.add(range(16), 1, scored)
        (step,) = simulation.finish()
        assert step.work == [(sequence, expected)]
        assert step.prefix_hit_tokens == sequence.num_cached == 16 - expected


def test_the_youngest_is_preempted_and_resumes_from_its_cached_blocks():
    simulation = Simulation(num_blocks=5)
    old, young = simulation.add([2] * 4, 8), simulation.add([3] * 4, 8)
    steps = simulation.finish()
    (preempting,) = (step for step in steps if step.preemptions)
    assert preempting.work == [(old, 1)]
    assert steps[8].work == [(young, 1)]
    assert sum(step.prefix_hit_tokens for step in steps) == 0, "its own blocks are no hit"


def test_the_scheduler_imports_no_torch():
    code = "import sys, serve.engines.generate.scheduler; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
