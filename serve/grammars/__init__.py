"""Constraints on what a model may write. No torch.

A constraint is a string: a grammar in llguidance's dialect of Lark. It travels to the engine as
`Sampling.grammar`. Make one with a `from_*` function or `any_json_object`, embed it in another with
`compose` or `after_thinking`, and `check` the final one. All of them raise InvalidArgument, and
can take a while, so call them off the event loop.

    weather = from_json_schema({"type": "object", "properties": {"city": {"type": "string"}}})
    call = compose(f"start: {literal('<call>')} arguments", arguments=weather)
    grammar = after_thinking(call, "</think>", start="<think>")
    check(grammar)
"""

from serve.grammars.lark import (
    after_thinking,
    any_json_object,
    compose,
    from_choices,
    from_grammar,
    from_json_schema,
    from_regex,
    literal,
)
from serve.grammars.sandbox import check

__all__ = [
    "after_thinking",
    "any_json_object",
    "check",
    "compose",
    "from_choices",
    "from_grammar",
    "from_json_schema",
    "from_regex",
    "literal",
]
