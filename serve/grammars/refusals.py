"""Says why a constraint cannot be enforced: briefly, and in its author's terms."""

import re

from serve.errors import InvalidArgument

DEAD_END = "it allows no next token"

_SCHEMA_FAILED = "failed to compile JSON schema: "
# The keyword behind each of llguidance's complaints about a schema that would name none.
_KEYWORDS = {
    "pattern": re.compile(r"regex parse error|in regex /|if regex is empty"),
    "$ref": re.compile(r"^(Pointer|Anchor|Resource) '|circular references"),
}
_PLAIN = {
    "NoExtensionBias": DEAD_END,
    "oneOf constraints": "the schema's keyword 'oneOf' needs choices that plainly exclude one "
    "another, by their type or by a required constant. Use 'anyOf'",
    "unknown special token": "it names a special token. Give its id instead, as <[id]>",
}
# The lines of the grammar that llguidance quotes and points at, and its own asides.
_NOISE = re.compile(r" *(\d+ \| |\^+$|<non-verbose/>)")
_MAX_LENGTH = 400


def refusal(cause: str) -> InvalidArgument:
    return InvalidArgument(f"the constraint cannot be enforced: {cause}")


def explain(error: str) -> str:
    """One line, from an error of llguidance's."""
    lines = error.partition("<backtrace>")[0].split("\n")
    cause = " ".join(line.strip() for line in lines if line and not _NOISE.match(line))
    if plain := next((plain for sign, plain in _PLAIN.items() if sign in cause), None):
        return plain
    if about_schema := cause.partition(_SCHEMA_FAILED)[2]:
        keyword = next((name for name, sign in _KEYWORDS.items() if sign.search(about_schema)), "")
        subject = f"the schema's keyword {keyword!r}" if keyword else "the schema"
        cause = f"in {subject}: {about_schema}"
    half = _MAX_LENGTH // 2
    return cause if len(cause) <= _MAX_LENGTH else f"{cause[:half]} ... {cause[-half:]}"
