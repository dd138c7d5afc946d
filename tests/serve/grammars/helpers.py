"""Follows a grammar with tokens that are bytes."""

from serve import grammars
from serve.grammars.matchers import index_tokens, new_matcher

MARKER, OTHER_MARKER, PADDING, END = range(256, 260)
_TOKENS = index_tokens(
    [*(bytes([byte]) for byte in range(256)), b"<marker>", b"<other>", b""], [MARKER, OTHER_MARKER]
)


def matcher(grammar):
    grammars.check(grammar)
    return new_matcher(_TOKENS, grammar)


def allowed(matcher):
    bits = int.from_bytes(matcher.compute_bitmask(), "little")
    return [token for token in range(END + 1) if bits >> token & 1]


def fits(grammar, *parts):
    """Whether the masks let a model write these texts and token ids, and then stop."""
    state = matcher(grammar)
    for part in [*parts, END]:
        for token in part.encode() if isinstance(part, str) else [part]:
            if token not in allowed(state):
                return False
            state.consume_token(token)
    return True
