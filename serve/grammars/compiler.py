"""Makes matchers for one model's tokens, and keeps those of the latest grammars."""

from collections.abc import Callable
from functools import lru_cache

from llguidance import LLMatcher

from quant.inputs.tokenizer import Tokenizer
from serve.grammars.matchers import index_tokens, new_matcher
from serve.grammars.refusals import explain, refusal

CACHED_MATCHERS = 32


class Compiler:
    """Safe to share between threads. Give it only grammars that have passed `check`.

    Its masks have one bit more than the model has tokens. That last one says that the text may end.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        spellings = [*map(tokenizer.token_bytes, range(vocab_size))]
        special_ids = [id for id in tokenizer.special_ids if id < vocab_size]
        self._tokens = index_tokens(spellings, special_ids)
        self._compiled: Callable[[str], LLMatcher] = lru_cache(CACHED_MATCHERS)(self._compile)

    def matcher(self, grammar: str) -> LLMatcher:
        """A new one, at the start of the text. Raises InvalidArgument."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = new_matcher(self._tokens, grammar)
        if matcher.is_error():
            raise refusal(explain(matcher.get_error()))
        return matcher
