"""Which tokens a request's grammar allows next. Made on another thread while the model computes."""

import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher

from serve.engines.messages import Array, ConstraintStats
from serve.errors import InvalidArgument
from serve.grammars.limits import MAX_MASK_BURST_SECONDS, MAX_MASK_SECONDS
from serve.grammars.refusals import DEAD_END, explain, refusal

_NO_TOKEN = f"{DEAD_END}. It needs one that the model lacks, or one that would end the text"
_TOO_SLOW = f"it takes over {MAX_MASK_SECONDS * 1000:g} ms a token, the limit. Is it ambiguous?"


class MaskMaker:
    """The thread that makes the masks of all constraints. The other cores are the model's."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.stats = ConstraintStats()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="masks")

    def begin(self, constraints: Iterable["Constraint"]) -> None:
        """Start on the next mask of each that lacks one, and return at once."""
        if wanting := [each for each in constraints if each.wants_mask]:
            made = self._thread.submit(_make_masks, wanting)
            for each in wanting:
                each.begun = made


class Constraint:
    """One request's place in its grammar. All calls but `make_mask` come from the engine's thread.

    `allowed` and `accept` may take turns any number of times in a step. A mask that has not been
    begun is made on the spot.
    """

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int], masks: MaskMaker) -> None:
        """`matcher` is a `Compiler`'s, and has consumed all that was generated."""
        self.begun: Future[None] | None = None  # The matcher is in use until it is done.
        self._matcher = matcher
        self._masks = masks
        self._end_tokens = [token for token in end_tokens if token < masks.vocab_size]
        self._bits = b""  # For the next token, once they are made.
        self._ended = False
        self._seconds_left = MAX_MASK_BURST_SECONDS

    @property
    def wants_mask(self) -> bool:
        return not (self.begun or self._bits or self._ended)

    def make_mask(self) -> None:
        """A step waits for its masks, so each stream's are rationed, in CPU time."""
        started = time.thread_time()
        self._bits = self._matcher.compute_bitmask()
        ration = min(self._seconds_left + MAX_MASK_SECONDS, MAX_MASK_BURST_SECONDS)
        self._seconds_left = ration - (time.thread_time() - started)

    def allowed(self, unwanted: Collection[int] = ()) -> Array:
        """bool [vocab], with at least one True. Raises InvalidArgument.

        End tokens are allowed just where the grammar is met, and those that are `unwanted` only
        where it leaves no other choice.
        """
        flags, size = self._flags(), self._masks.vocab_size
        allowed, is_met = flags[:size], flags[size]
        for token in self._end_tokens:
            allowed[token] = is_met and token not in unwanted
        if not allowed.any():
            if not (is_met and self._end_tokens):
                raise self._failure(_NO_TOKEN)
            allowed[self._end_tokens] = True
        return allowed

    def accept(self, token: int) -> None:
        """If the grammar fails on it, the next `allowed` raises."""
        self._wait()
        self._bits = b""
        self._masks.stats.tokens += 1
        if token in self._end_tokens:
            self._ended = True
        else:
            self._matcher.consume_token(token)

    def _flags(self) -> Array:
        assert not self._ended
        started = time.perf_counter()
        self._wait()
        if not self._bits:
            self.make_mask()
        self._masks.stats.mask_wait_seconds += time.perf_counter() - started
        if self._matcher.is_error():
            raise self._failure(explain(self._matcher.get_error()))
        if self._seconds_left < 0:
            raise self._failure(_TOO_SLOW)
        return np.unpackbits(np.frombuffer(self._bits, np.uint8), bitorder="little").view(bool)

    def _wait(self) -> None:
        if self.begun:
            self.begun.result()
            self.begun = None

    def _failure(self, cause: str) -> InvalidArgument:
        self._masks.stats.failures += 1
        return refusal(cause)


def _make_masks(constraints: Iterable[Constraint]) -> None:
    for each in constraints:
        each.make_mask()
