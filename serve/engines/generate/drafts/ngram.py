"""Drafts by prompt lookup: what followed the last time that the text ended as it does now."""

from collections.abc import Callable

from serve.engines.buckets import Warm
from serve.engines.generate.drafts.plan import DraftPlan, learn
from serve.engines.generate.sequence import Sequence

# The chance that a match goes on, by its length in tokens: 1, 2 to 3, 4 to 7, 8 to 15, and more.
# Each stream starts from these and learns its own.
_CHANCES = (0.2, 0.4, 0.6, 0.8, 0.9)
_LONGEST_SEARCH = 16


class NgramDrafter:
    def __init__(self) -> None:
        self._matches: dict[str, _Match] = {}

    def propose(self, plan: DraftPlan) -> None:
        matches = {}
        for sequence in plan.drafts:
            if (match := self._matches.get(sequence.id)) is None:
                match = self._matches[sequence.id] = _Match()
            match.follow(sequence.tokens)
            if match.length:
                matches[sequence] = match
        depth = 0
        while matches:
            matches = {s: m for s, m in matches.items() if plan.offer(s, *m.guess(s, depth))}
            depth += 1

    def forget(self, request_id: str) -> None:
        self._matches.pop(request_id, None)

    def warm_ups(self, warm: Warm) -> dict[str, Callable[[], object]]:
        return {}


class _Match:
    """An earlier place where a sequence's last `length` tokens stand too. They end at `end`."""

    def __init__(self) -> None:
        self.end = self.length = 0
        self._text = ""  # A character for each token, so that `rfind` does the searching.
        self._chances = list(_CHANCES)

    def guess(self, sequence: Sequence, depth: int) -> tuple[int, float]:
        """The token after `depth` right guesses, and its chance. A match may overlap itself."""
        period = len(self._text) - self.end
        return sequence.tokens[self.end + depth % period], self._chances[
            _grade(self.length + depth)
        ]

    def follow(self, tokens: list[int]) -> None:
        """Takes in the new tokens, and learns from them whether or not they were drafted."""
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for token in new:
            if not self.length:
                break
            grade, goes_on = _grade(self.length), token == tokens[self.end]
            self._chances[grade] = learn(self._chances[grade], goes_on)
            self.end, self.length = self.end + 1, (self.length + 1) * goes_on
        if self.length < _LONGEST_SEARCH:
            self._search()

    def _search(self) -> None:
        """Moves to the latest of the longest matches, unless the present one is as long."""
        text = self._text
        before = len(text) - 1
        while self.length < min(_LONGEST_SEARCH, len(text)):
            start = text.rfind(text[-self.length - 1 :], 0, before)
            if start < 0:
                return
            self.length += 1
            self.end = before = start + self.length


def _grade(length: int) -> int:
    return min(length.bit_length(), len(_CHANCES)) - 1
