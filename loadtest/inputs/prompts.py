"""Prompts from a JSONL file, a JSON array, or a text file with one on each line."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadtest.errors import LoadTestError
from loadtest.inputs.text import LineError, plain_name, read_text
from loadtest.requests import Message

_PROMPT_KEYS = ("messages", "prompt", "text", "text_input")
_LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "max_new_tokens", "output_tokens")
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]\ufeff]+|(?:#|//|```).*)*")


@dataclass(frozen=True)
class Prompt:
    content: str | tuple[Message, ...]
    max_tokens: int | None = None


def read_prompts(path: Path) -> list[Prompt]:
    """Raises `LoadTestError`, naming the line, for a record that cannot be understood."""
    text = read_text(path)
    if path.suffix.lower() == ".txt" and not text.lstrip().startswith("{"):
        prompts = [Prompt(line) for line in text.split("\n") if line.strip()]
    else:
        prompts = []
        for offset, record in _records(path, text):
            try:
                prompts.append(_prompt(record))
            except ValueError as error:
                raise LineError(path, text.count("\n", 0, offset) + 1, str(error)) from None
    if not prompts:
        raise LoadTestError(f"{path} holds no prompts.")
    return prompts


def _records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its offset, however the values are spread over lines."""
    decoder = json.JSONDecoder()
    offset = _title_length(text)
    while True:
        if gap := _BETWEEN_RECORDS.match(text, offset):
            offset = gap.end()
        if offset == len(text):
            return
        try:
            record, end = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            cause = f"this is not JSON ({error.msg}, column {error.colno})."
            raise LineError(path, error.lineno, f"{cause} Plain text needs a .txt file.") from None
        except RecursionError:
            raise LoadTestError(f"{path} is nested too deeply to be a prompt file.") from None
        yield offset, record
        offset = end


def _title_length(text: str) -> int:
    """The length of a first line that is no record, if records follow it."""
    title, _, rest = text.lstrip().partition("\n")
    is_title = not re.search(r'^["\[]|{', title) and rest.lstrip().startswith(("{", "[", '"'))
    return len(text) - len(rest) if is_title else 0


def _prompt(record: Any) -> Prompt:
    if isinstance(record, str):
        record = {"prompt": record}
    content = _field(record, _PROMPT_KEYS)
    if isinstance(content, list) and content:
        content = tuple(_message(item) for item in content)
    elif not isinstance(content, str) or not content:
        raise ValueError('a record needs "prompt" with some text, or a list of "messages".')
    else:
        _check_unicode(content)
    return Prompt(content, _length(_field(record, _LENGTH_KEYS)))


def _field(record: Any, names: tuple[str, ...]) -> Any:
    """The value under the first of `names` that is there. A near miss is taken for a typo."""
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, not {json.dumps(record)[:40]}.")
    values = {plain_name(key): value for key, value in record.items()}
    present = [values[key] for key in map(plain_name, names) if key in values]
    if not present:
        for key in record:
            if close := difflib.get_close_matches(key.lower(), names, n=1, cutoff=0.82):
                raise ValueError(f"unknown key {key!r}. Did you mean {close[0]!r}?")
    return next((value for value in present if value is not None), None)


def _message(item: Any) -> Message:
    role, content = _field(item, ("role",)), _field(item, ("content",))
    if isinstance(content, list):
        parts = [_field(part, ("text",)) for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError('each message needs a "role", and text as its "content".')
    _check_unicode(role + content)
    return Message(role.strip().lower(), content)


def _check_unicode(text: str) -> None:
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the text holds half of a character, {half[0]!a}.")


def _length(value: Any) -> int | None:
    if value is None:
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}(\.00?)?", str(value).strip()):
        raise ValueError(f"max_tokens is {value!r}, but must be a whole number above 0.")
    return int(float(value))
