"""The grammar of an answer: its thinking, and then its calls or its constrained content."""

import re
import time
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any

from serve import grammars
from serve.errors import InvalidArgument
from serve.tasks.chat.formats import Syntax
from serve.tasks.chat.request import Tool
from serve.tasks.validation import blaming, brief

_BLANKS = r"/[ \n]{1,4}/?"
# The search for the tool that has failed a grammar gives up after this long.
_BLAME_SECONDS = 1.0
# A schema with only these keywords lists all of its parameters.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def answer_grammar(syntax: Syntax, content: str | None) -> str | None:
    """`content` is the grammar of an answer without calls. None leaves the model free."""
    grammar = _with_calls(syntax, content) if syntax.enforces_calls else content
    if grammar is None or (thinking := syntax.thinking) is None:
        return grammar
    start, end = (syntax.special.get(each, each) for each in (thinking.start, thinking.end))
    return grammars.after_thinking(grammar, end, None if syntax.is_thinking else start)


def check_each(syntax: Syntax) -> None:
    """Raises InvalidField about the first tool whose parameters cannot be enforced."""
    deadline = time.monotonic() + _BLAME_SECONDS
    for tool in takewhile(lambda _: time.monotonic() < deadline, syntax.tools):
        with _blaming(tool):
            grammars.check(_arguments(tool, syntax))


def _with_calls(syntax: Syntax, content: str | None) -> str:
    format = syntax.format

    def exactly(*texts: str) -> list[str]:
        return [grammars.literal(syntax.special.get(each, each)) for each in texts if each]

    def spaced(*texts: str) -> str:
        return "".join(f" {_BLANKS} {each}" for each in exactly(*texts))

    def opened(opener: str, written: str) -> str:
        bracket = "" if opener.endswith(format.bracket) else format.bracket
        gap = _BLANKS if opener else ""
        return " ".join([written, gap, *exactly(bracket), "calls"])

    rules, calls, starts = dict[str, str](), list[str](), list[str]()
    for n, tool in enumerate(syntax.tools):
        rules[f"arguments_{n}"] = _arguments(tool, syntax)
        named, *markers = format.head(tool.name)  # A name is text, even if it spells a marker.
        calls.append(" ".join([grammars.literal(named), *exactly(*markers), f"arguments_{n}"]))
    more = f"({spaced(*format.separator)} {_BLANKS} call)*" if syntax.parallel else ""
    lines = [
        # Without the last blanks, a model that wrote one would have to make another call.
        f"calls: call {more} {spaced(*format.closer)} {_BLANKS}",
        f"call: ({' | '.join(calls)}) {' '.join(exactly(format.tail))}",
    ]

    openers = {opener: "".join(exactly(opener)) for opener in syntax.openers}
    if content is not None and not syntax.must_call:
        rules["content"] = content
        starts.append("content")
    elif not syntax.must_call:
        lines.append(f"TEXT: {_free_text(syntax)}")
        starts.append("TEXT?")
        for n, opener in enumerate(filter(None, syntax.openers)):
            if opener in syntax.special:
                openers[opener] = f"TEXT? {openers[opener]}"
            else:  # Free text would swallow the opener, unless it ends at the first.
                lines.append(f"opener_{n}[lazy]: TEXT? {openers[opener]}")
                openers[opener] = f"opener_{n}"
    starts += [opened(*each) for each in openers.items()]
    return grammars.compose("\n".join([f"start: {' | '.join(starts)}", *lines]), **rules)


def _free_text(syntax: Syntax) -> str:
    """Any text but one that the parser would take for a call without an opener."""
    if "" not in syntax.openers:
        return "/(?s:.+)/"
    return rf"/[^\s{{{re.escape(syntax.format.bracket)}](?s:.*)/"


def _arguments(tool: Tool, syntax: Syntax) -> str:
    if not (tool.strict or syntax.must_call):
        return grammars.any_json_object()
    schema: dict[str, Any] = {"type": "object", **(tool.parameters or {"properties": {}})}
    with _blaming(tool):
        if schema["type"] != "object":
            raise InvalidArgument(f'the type must be "object", not {brief(schema["type"])}')
        # JSON Schema allows any further property, and a function takes none.
        if schema.keys() <= _PLAIN_KEYWORDS and _lists_all_required(schema):
            schema["additionalProperties"] = False
        if schema.get("additionalProperties") is False and _names_nothing(schema):
            return grammars.from_choices(["{}"])
        return grammars.from_json_schema(schema)


def _blaming(tool: Tool) -> AbstractContextManager[None]:
    return blaming("tools", f"the parameters of {brief(tool.name)}")


def _names_nothing(schema: dict[str, Any]) -> bool:
    is_plain = schema.keys() - {"additionalProperties"} <= _PLAIN_KEYWORDS
    return is_plain and not (schema.get("properties") or schema.get("required"))


def _lists_all_required(schema: dict[str, Any]) -> bool:
    match schema:
        case {"properties": dict(properties), "required": list(required)}:
            return all(isinstance(name, str) and name in properties for name in required)
    return "properties" in schema
