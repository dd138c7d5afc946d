"""Writes each kind of constraint in Lark. Only `check` tells whether the result compiles."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from serve.errors import InvalidArgument
from serve.grammars.limits import MAX_WHITESPACE, check_size
from serve.grammars.sandbox import to_lark
from serve.grammars.schemas import reduce_schema

_WHITESPACE = rf"[ \t\r\n]{{1,{MAX_WHITESPACE}}}"
# With \u, a name could be spelled a second way, and so escape its property's schema.
_JSON_OPTIONS = {"whitespace_pattern": _WHITESPACE, "json_allowed_escapes": 'nrbtf\\"'}


def from_json_schema(schema: Mapping[str, Any]) -> str:
    """One JSON value that fits `schema`, with its properties in the schema's order.

    It has no blanks before or after it, and at most `MAX_WHITESPACE` in a row between its tokens.
    """
    whole = reduce_schema(schema) | {"x-guidance": _JSON_OPTIONS}
    text = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    check_size("schema", len(text))
    return f"start: %json {text}"


def any_json_object() -> str:
    return from_json_schema({"type": "object"})


def from_regex(pattern: str) -> str:
    r"""A text that matches as a whole. No look-around or back-references. `\d` is ASCII."""
    check_size("regular expression", len(pattern))
    try:
        return f"start: /{regex_to_lark(pattern, 'd')}/"
    except UnicodeEncodeError:
        raise InvalidArgument("the regular expression has half of a surrogate pair") from None


def from_choices(choices: Sequence[str]) -> str:
    """Exactly one of these texts."""
    if not choices:
        raise InvalidArgument("the list of choices is empty; it needs at least 1")
    check_size("list of choices", len(choices) + sum(map(len, choices)))
    return f"start: CHOICE\nCHOICE: {'|'.join(map(literal, choices))}"


def from_grammar(text: str) -> str:
    """A user's grammar: Lark if it has a rule `start:`, else GBNF with a rule `root ::=`."""
    check_size("grammar", len(text))
    return to_lark(text)


def literal(marker: str | int) -> str:
    """Lark for exactly this text, or for the token with this id.

    A text matches however it is split into tokens, but never a special token, one of
    `Tokenizer.special_ids`. So give a marker as its id if it is special, and else as its text.
    """
    if isinstance(marker, int):
        return f"<[{marker}]>"
    return json.dumps(marker, ensure_ascii=False).replace("\x7f", r"\u007f")


def compose(lark: str, /, **constraints: str) -> str:
    """The Lark grammar `lark`, which has a rule `start`, with a further rule for each keyword.

    Each keyword is a rule's name in lower case, and its value any constraint, such as one from
    `from_json_schema`. Each keeps its own rule names and `$ref`s. Put texts into `lark` with
    `literal`, and bound its blanks: `/[ \\n]{0,4}/`.

    A terminal takes all that it can, so free text before a marker needs a lazy rule, which ends at
    its first match: `head[lazy]: /(?s:.*)/ "<call>"`. Before a token id, `/(?s:.*)/` will do.
    """
    rules = (f"{name}: %lark {{\n{each}\n}}" for name, each in constraints.items())
    return "\n".join([lark, *rules])


def after_thinking(constraint: str, end: str | int, start: str | int | None = None) -> str:
    """Any text up to the first marker `end`, a few blanks, and then `constraint`.

    Without `start`, the prompt has opened the thinking. With it, the model may open the thinking
    with that marker, or answer at once. Markers are as for `literal`.
    """
    rules = [_up_to("thoughts", end, "/(?s:.*)/")]
    thinking = f"thoughts /{_WHITESPACE}/?"
    if start is not None:
        # Or a constraint with free text would take the marker, and the thinking, for its own.
        rules.append(_up_to("opening", start))
        thinking = f"(opening {thinking})?"
    return compose("\n".join([f"start: {thinking} answer", *rules]), answer=constraint)


def _up_to(name: str, marker: str | int, before: str = "") -> str:
    """A rule that ends at the first `marker`."""
    lazy = "[lazy]" if isinstance(marker, str) else ""
    return f"{name}{lazy}: {before} {literal(marker)}"
