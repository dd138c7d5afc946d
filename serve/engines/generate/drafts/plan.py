"""Which drafts a step should check: those that raise its expected tokens a second."""

from collections.abc import Callable, Mapping
from typing import Protocol

from serve.engines.buckets import Warm
from serve.engines.generate.sequence import Sequence
from serve.engines.generate.timer import StepTimer, Work

MAX_DRAFTS = 15  # For one stream in one step.
# Chances and times are estimates, so a draft must promise this much more than it costs.
_MARGIN = 1.15
_LEAST_CHANCE = 0.1
_LEARNING_RATE = 0.12


class DraftPlan:
    """The drafts of one step, as a drafter adds them."""

    def __init__(self, sequences: list[Sequence], work: Work, timer: StepTimer, room: int) -> None:
        """`work` is the step's without drafts, and `room` how many it can take in all."""
        self.drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in sequences}
        self._work, self._timer, self._room = work, timer, room
        self._chances = dict.fromkeys(sequences, 1.0)  # That all its drafts so far are accepted.
        self._expected_tokens = float(len(sequences))
        self._verify_seconds = timer.seconds(work)
        self._draft_seconds = 0.0

    def pays(self, sequence: Sequence, chance: float, seconds: float = 0.0) -> bool:
        """Whether to add a draft that takes `seconds` to make, and has this chance of being right
        if the sequence's earlier ones are."""
        chance *= self._chances[sequence]
        count = len(self.drafts[sequence])
        position = len(sequence.tokens) + count
        if chance < _LEAST_CHANCE or not self._room:
            return False
        if count == MAX_DRAFTS or position + 1 >= sequence.max_length:
            return False
        seconds += self._timer.seconds(self._work.with_token(position)) - self._verify_seconds
        rate = self._expected_tokens / (self._verify_seconds + self._draft_seconds)
        return chance > _MARGIN * rate * seconds

    def offer(self, sequence: Sequence, token: int, chance: float) -> bool:
        """Adds the draft if it pays. If it does not, offer no more for that sequence."""
        # Nothing follows an end token, so checking one would gain nothing.
        if token in sequence.request.end_tokens or not self.pays(sequence, chance):
            return False
        drafts = self.drafts[sequence]
        self._work = self._work.with_token(len(sequence.tokens) + len(drafts))
        self._verify_seconds = self._timer.seconds(self._work)
        self._chances[sequence] *= chance
        self._expected_tokens += self._chances[sequence]
        self._room -= 1
        drafts.append(token)
        return True

    def spend(self, seconds: float) -> None:
        self._draft_seconds += seconds


class Drafter(Protocol):
    def propose(self, plan: DraftPlan) -> None: ...

    def forget(self, request_id: str) -> None:
        """Unknown ids are fine."""

    def warm_ups(self, warm: Warm) -> Mapping[str, Callable[[], object]]: ...


def learn(chance: float, was_right: bool) -> float:
    """A running estimate, after one more guess."""
    return chance + _LEARNING_RATE * (was_right - chance)
