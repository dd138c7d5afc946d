"""Compiles constraints with llguidance, which lets go of the GIL while it does."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from quant.inputs.tokenizer import Tokenizer
from serve.errors import InvalidArgument
from serve.grammars.limits import check_size

CACHED_VERDICTS = 128
CACHED_MATCHERS = 32

_LIMITS = LLParserLimits(verbose_errors=False)
# Where a grammar leaves no choice of text, llguidance would choose the tokens too, by calling back
# into Python. Without that, a mask is all the tokens that fit, and is made without the GIL.
_ROOT = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @constraint'}


def check(grammar: str) -> None:
    """Raises InvalidArgument, with the cause, unless this constraint can be enforced.

    It blocks, without the GIL, and remembers its verdicts. It needs no tokenizer.
    """
    check_size("constraint", len(grammar))
    if cause := _verdict(grammar):
        raise refusal(cause)


def refusal(cause: str) -> InvalidArgument:
    return InvalidArgument(f"the constraint cannot be enforced: {cause}")


@lru_cache(CACHED_VERDICTS)
def _verdict(grammar: str) -> str:
    return LLMatcher.validate_grammar(_rooted(grammar), limits=_LIMITS)


def _rooted(grammar: str) -> str:
    return json.dumps({"grammars": [_ROOT, {"name": "constraint", "lark_grammar": grammar}]})


class Compiler:
    """Makes matchers for one model's tokens. Safe to share between threads.

    Its masks have one bit more than the model has tokens. That last one says that the text may end.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        spellings = [*map(tokenizer.token_bytes, range(vocab_size)), b""]
        # Like special tokens, those that pad the vocabulary are no part of any text.
        special = [
            id for id, each in enumerate(spellings) if not each or id in tokenizer.special_ids
        ]
        vocabulary = _Vocabulary(spellings, special, eos_token_id=vocab_size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
        self._compiled: Callable[[str], LLMatcher] = lru_cache(CACHED_MATCHERS)(self._compile)

    def matcher(self, grammar: str) -> LLMatcher:
        """A new one, at the start of the text. Raises InvalidArgument."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, _rooted(grammar), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise refusal(matcher.get_error())
        return matcher


@dataclass
class _Vocabulary:
    """What `TokenizerWrapper` reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only forcing would encode a text.
