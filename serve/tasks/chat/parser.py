"""Splits an answer into thinking, content and tool calls, while it is being written.

The parser is a generator that reads forwards and yields whenever it needs more text. It cannot
tell how that text was cut up, so a stream always adds up to the whole answer.
"""

import re
import secrets
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic_core import from_json

from serve.tasks.chat.formats import ARGS, CALL_ID, Syntax

T = TypeVar("T")
Reading = Generator[None, None, T]

# A marker that is a special token reaches the parser as a lone surrogate. No text decodes to one,
# so a model that spells a marker out is not mistaken for one that uses it.
_FIRST_STAND_IN = 0xD800
_BLANKS = re.compile(r"\s*")
_NEWLINES = re.compile(r"\n*")
_ID = re.compile(r"\w*")
# Outside a string, this is a marker that ends a call whose JSON the model has left open.
_NOT_JSON = re.compile("[<\ud800-\udfff]")
_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


@dataclass(slots=True)
class Part:
    """A piece of an answer. A call's text is its arguments, and its first part names it."""

    kind: Literal["reasoning", "content", "call"]
    text: str
    index: int = 0  # Of a call, among the answer's.
    id: str = ""
    name: str = ""


def joined(parts: Iterable[Part]) -> list[Part]:
    """With each run of parts that continue one another made one."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and runs[-1][0].kind == part.kind and not part.name:
            runs[-1].append(part)
        else:
            runs.append([part])
    return [
        Part(run[0].kind, "".join(p.text for p in run), run[0].index, run[0].id, run[0].name)
        for run in runs
    ]


class _Source:
    """The text that has arrived and has not been read."""

    def __init__(self) -> None:
        self.ended = False
        self.read: list[str] = []  # Whoever may have to give up on it clears this first.
        self._text = ""
        self._at = 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def advance(self, count: int) -> str:
        self.read.append(text := self._text[self._at : self._at + count])
        self._at += count
        return text

    def match(self, pattern: re.Pattern[str]) -> str:
        """Reads what matches of the text so far."""
        found = pattern.match(self._text, self._at)
        return self.advance(len(found[0])) if found else ""

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads a whole run of these characters."""
        text = ""
        while (yield from self.peek()) and (more := self.match(characters)):
            text += more
        return text

    def take(self, options: Collection[str]) -> Reading[str]:
        """Reads the longest of `options` that comes next, if any does."""
        while not self.ended and any(map(self._may_follow, options)):
            yield
        present = (each for each in options if self._text.startswith(each, self._at))
        return self.advance(max(map(len, present), default=0))

    def symbol(self, *options: str) -> Reading[str]:
        """`take`, after any blanks."""
        yield from self.span(_BLANKS)
        return (yield from self.take(options))

    def _may_follow(self, option: str) -> bool:
        unread = len(self._text) - self._at
        return unread < len(option) and option.startswith(self._text[self._at :])


class AnswerParser:
    """What looks like a call is content unless it names a tool that may be called."""

    def __init__(self, syntax: Syntax, skip_special_tokens: bool = True) -> None:
        self.calls = 0
        self.is_thinking = syntax.is_thinking
        self.is_cut_off = False  # The answer has ended inside a call's arguments.
        self.done = False  # It has read the one call that is allowed, or the whole answer.
        self._syntax = syntax
        self._names = {tool.name for tool in syntax.tools}
        self._stand_ins = {
            marker: chr(_FIRST_STAND_IN + n) for n, marker in enumerate(syntax.special)
        }
        #: For each token that is a marker, the character to give to `add`.
        self.stand_ins = {syntax.special[each]: self._stand_ins[each] for each in syntax.special}
        self._stray_markers = {
            ord(stand_in): "" if skip_special_tokens else marker
            for marker, stand_in in self._stand_ins.items()
        }
        self._source = _Source()
        self._parts: list[Part] = []
        self._reading = self._answer()

    def spelling(self, text: str) -> str:
        """`text` as `add` gets it if its markers are special tokens."""
        for marker, stand_in in self._stand_ins.items():
            text = text.replace(marker, stand_in)
        return text

    def add(self, text: str, is_last: bool = False) -> list[Part]:
        """What is now known. Text that may begin a marker or a call is held."""
        self._source.add(text)
        self._source.ended = is_last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _answer(self) -> Reading[None]:
        source, thinking, blanks = self._source, self._syntax.thinking, ""
        if thinking:
            blanks = yield from source.span(_BLANKS)
            if (yield from source.take([self.spelling(thinking.start)])):
                self.is_thinking, blanks = True, ""
                yield from source.span(_NEWLINES)
            if self.is_thinking:
                yield from self._prose("reasoning", blanks, [self.spelling(thinking.end)])
                self.is_thinking, blanks = False, ""
                yield from source.span(_BLANKS)
        yield from self._content(blanks)
        self.done = True

    def _content(self, blanks: str) -> Reading[None]:
        syntax, source = self._syntax, self._source
        openers = [self.spelling(each) for each in syntax.openers if each]
        opener = ""
        if syntax.openers:
            blanks += yield from source.span(_BLANKS)
            opener = yield from source.take(openers)
        may_call = bool(opener) or "" in syntax.openers
        while True:
            if may_call and (text := (yield from self._calls(opener))):
                if not syntax.must_call:  # Or it is a call that max_tokens has cut off.
                    self._emit(Part("content", blanks + text.rstrip()))
                blanks = text[len(text.rstrip()) :]
            if self.calls and not syntax.parallel:
                return
            blanks, opener = yield from self._prose(
                "content", blanks, () if syntax.is_structured else openers
            )
            if not (may_call := bool(opener)):
                return self._emit(Part("content", "" if self.calls else blanks))

    def _prose(
        self, kind: Literal["reasoning", "content"], blanks: str, markers: Collection[str]
    ) -> Reading[tuple[str, str]]:
        """Passes text on. Returns the blanks that it held, and the marker, or "" at the end."""
        source = self._source
        word = re.compile(rf".[^\s{''.join(re.escape(each[0]) for each in markers)}]*")
        while True:
            source.read.clear()
            blanks += yield from source.span(_BLANKS)
            marker = yield from source.take(markers)
            if marker or not (yield from source.peek()):
                return blanks, marker
            self._emit(Part(kind, blanks + source.match(word)))
            blanks = ""

    def _calls(self, opener: str) -> Reading[str]:
        """Reads the calls after an opener. Returns what it has read that proved to be no call."""
        source, format = self._source, self._syntax.format
        # Small models often write a brace too many.
        punctuation = [*map(self.spelling, format.punctuation), "}"]
        source.read[:] = [opener]
        yield from source.symbol(format.bracket)
        while (yield from (self._object() if format.arguments_key else self._named_call())):
            if not self._syntax.parallel:
                return ""
            while (yield from source.symbol(*punctuation)):
                pass
            source.read.clear()
        return "".join(source.read)

    def _object(self) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}`, in any order. False if that is not there."""
        source, name, arguments, is_sent = self._source, None, "{}", False
        goes_on = yield from source.symbol("{")
        while goes_on:
            key = _decoded((yield from self._value()))
            if not ((key in _KEYS or is_sent) and (yield from source.symbol(":"))):
                return is_sent
            yield from source.span(_BLANKS)
            if key in _ARGUMENT_KEYS and name and not is_sent and (yield from source.peek()) == "{":
                is_sent = self._begin(name)
                yield from self._value(is_arguments=True)
            elif key == "name" and not is_sent:
                name = _decoded((yield from self._value()))
                if not isinstance(name, str) or name not in self._names:
                    return False
            elif key in _ARGUMENT_KEYS:
                arguments = yield from self._value()
            else:
                yield from self._value()
            goes_on = yield from source.symbol(",")
        is_closed = yield from source.symbol("}" if name else "")
        if is_sent or not (is_closed and name):
            return is_sent
        # Models also write a string that holds the object, or null.
        given = _decoded(arguments)
        return self._begin(name, (given if isinstance(given, str) else given and arguments) or "{}")

    def _named_call(self) -> Reading[bool]:
        """Reads `NAME[ARGS]{...}`. False if that is not there."""
        source = self._source
        if not (name := (yield from source.symbol(*self._names))):
            return False
        if (yield from source.symbol(self.spelling(CALL_ID))):
            yield from source.span(_ID)
        is_marked = yield from source.symbol(self.spelling(ARGS))
        yield from source.span(_BLANKS)
        if (yield from source.peek()) != "{":
            return bool(is_marked) and self._begin(name, "{}")
        self._begin(name)
        yield from self._value(is_arguments=True)
        return True

    def _value(self, is_arguments: bool = False) -> Reading[str]:
        """Finds the end of a JSON value, by its quotes and brackets alone."""
        source, text = self._source, list[str]()
        depth, in_string, is_escaped = 0, False, False
        yield from source.span(_BLANKS)
        while character := (yield from source.peek()):
            if in_string:
                in_string = is_escaped or character != '"'
                is_escaped = not is_escaped and character == "\\"
            elif _NOT_JSON.match(character) or (not depth and character in ",:]}"):
                break
            else:
                in_string = character == '"'
                depth += (character in "[{") - (character in "]}")
            text.append(source.advance(1))
            if is_arguments:
                self._emit(Part("call", character, self.calls - 1))
            if not (depth or in_string) and character in '"]}':
                break
        self.is_cut_off |= is_arguments and not character
        return "".join(text)

    def _begin(self, name: str, arguments: str = "") -> Literal[True]:
        self._emit(Part("call", arguments, self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += 1
        return True

    def _emit(self, part: Part) -> None:
        part.text = part.text.translate(self._stray_markers)
        if part.text or part.name:
            self._parts.append(part)


def _decoded(text: str) -> Any:
    """A JSON value. What is not JSON comes in a list, so that it passes for no key or name."""
    try:
        return from_json(text.encode())
    except ValueError:
        return [text]
