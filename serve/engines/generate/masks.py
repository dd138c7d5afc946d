"""Which tokens a request's grammar allows next. Made on another thread while the model computes."""

import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from serve.engines.messages import Array, ConstraintStats
from serve.errors import InvalidArgument
from serve.grammars.compiler import refusal

_DEAD_END = "it needs a token that the model lacks, or one that would end the text"


class MaskMaker:
    """Makes a step's masks in one call, so that it takes the GIL from the model's thread once."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.stats = ConstraintStats()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="masks")
        self._executor = LLExecutor(1)  # The other cores are the model's.

    def begin(self, constraints: Iterable["Constraint"]) -> None:
        """Start on the next mask of each that lacks one, and return at once."""
        if wanting := [each for each in constraints if not (each.begun or each.ended)]:
            batch = self._thread.submit(self._make, [each.matcher for each in wanting])
            for row, each in enumerate(wanting):
                each.begun = batch, row

    def _make(self, matchers: Sequence[LLMatcher]) -> Array:
        bits = allocate_token_bitmask(len(matchers), self.vocab_size + 1)
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, rows, bits)
        return bits


class Constraint:
    """One request's place in its grammar. All calls come from the engine's thread.

    `allowed` and `accept` may take turns any number of times in a step. A mask that has not been
    begun is made on the spot.
    """

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int], masks: MaskMaker) -> None:
        """`matcher` is a `Compiler`'s, and has consumed all that was generated."""
        self.matcher = matcher
        # The bits for the next token, as a batch and a row in it. The matcher is in use until then.
        self.begun: tuple[Future[Array], int] | None = None
        self.ended = False
        self._masks = masks
        self._end_tokens = [token for token in end_tokens if token < masks.vocab_size]

    def allowed(self, unwanted: Collection[int] = ()) -> Array:
        """bool [vocab], with at least one True. Raises InvalidArgument.

        End tokens are allowed just where the grammar is met, and those that are `unwanted` only
        where it leaves no other choice.
        """
        assert not self.ended
        flags, size = np.unpackbits(self._bits(), bitorder="little"), self._masks.vocab_size
        if self.matcher.is_error():
            raise self._failure(self.matcher.get_error())
        allowed, is_met = flags[:size].view(bool), flags[size]
        for token in self._end_tokens:
            allowed[token] = is_met and token not in unwanted
        if not allowed.any():
            if not (is_met and self._end_tokens):
                raise self._failure(_DEAD_END)
            allowed[self._end_tokens] = True
        return allowed

    def accept(self, token: int) -> None:
        """If the grammar fails on it, the next `allowed` raises."""
        if self.begun:
            self.begun[0].result()
            self.begun = None
        self._masks.stats.tokens += 1
        if token in self._end_tokens:
            self.ended = True
        else:
            self.matcher.consume_token(token)

    def _bits(self) -> Array:
        started = time.perf_counter()
        if self.begun:
            batch, row = self.begun
            bits: Array = batch.result()[row].view(np.uint8)
        else:
            bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._masks.stats.mask_wait_seconds += time.perf_counter() - started
        return bits

    def _failure(self, cause: str) -> InvalidArgument:
        self._masks.stats.failures += 1
        return refusal(cause)
