"""Compiles constraints to llguidance's matchers. It lets go of the GIL while it does."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# A row takes 4 items for each optional property of an object.
_LIMITS = LLParserLimits(max_items_in_row=8192, verbose_errors=False)
# Where a grammar leaves no choice of text, llguidance would choose the tokens too, by calling back
# into Python. Without that, a mask is all the tokens that fit, and is made without the GIL.
_ROOT = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @constraint'}


def index_tokens(spellings: Sequence[bytes], special_ids: Collection[int] = ()) -> LLTokenizer:
    """Its masks have a bit for each of `spellings`, and then one for whether the text may end.

    Special tokens, and the empty ones that pad a vocabulary, are no part of any text.
    """
    end = len(spellings)
    vocabulary = _Vocabulary([*spellings, b"<|end|>"], [*special_ids, end], end)
    return LLTokenizer(TokenizerWrapper(vocabulary))


def new_matcher(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    """It raises nothing: ask it `is_error`."""
    rooted = json.dumps({"grammars": [_ROOT, {"name": "constraint", "lark_grammar": grammar}]})
    return LLMatcher(tokens, rooted, log_level=0, limits=_LIMITS)


@dataclass
class _Vocabulary:
    """What `TokenizerWrapper` reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only forcing would encode a text.
