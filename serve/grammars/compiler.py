"""Compiles constraints with llguidance."""

from functools import lru_cache

from llguidance import LLMatcher

from serve.errors import InvalidArgument
from serve.grammars.limits import check_size


def check(grammar: str) -> None:
    """Raises InvalidArgument, with the cause, unless this constraint can be enforced.

    It blocks, without the GIL, and remembers its verdicts. It needs no tokenizer.
    """
    check_size("constraint", len(grammar))
    if cause := _refusal(grammar):
        raise InvalidArgument(f"the constraint cannot be enforced: {cause}")


@lru_cache(128)
def _refusal(grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar)
