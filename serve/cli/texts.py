"""The texts of a file or of the standard input, for the commands that take many."""

import csv
import io
import json
import sys
from pathlib import Path
from typing import Any

from quant.inputs.files import decode_text
from serve.errors import InvalidArgument

_STDIN = Path("-")


def read_texts(path: Path) -> list[str]:
    """By its ending: JSON, JSON lines, a table, or else a text on each line that is not blank."""
    try:
        content = decode_text(
            sys.stdin.buffer.read() if path == _STDIN else path.read_bytes(), path
        )
        read = _READERS.get(path.suffix.lower(), _lines)
        if "\0" in content:
            raise ValueError("it is not a text file")
        if not (texts := [text for text in read(content) if text.strip()]):
            raise ValueError("it holds no text")
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        name = "the input" if path == _STDIN else repr(str(path))
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidArgument(f"Cannot read {name}: {cause}") from None
    return texts


def _lines(content: str) -> list[str]:
    return [line.rstrip() for line in content.split("\n")]


def _json(content: str) -> list[str]:
    """An array, or a value on each line, whichever ending it was saved with."""
    if content.lstrip().startswith("["):
        return [_text(f"item {n}", each) for n, each in enumerate(json.loads(content), 1)]
    texts = []
    for n, line in enumerate(_lines(content), 1):
        try:
            texts.append(_text(f"line {n}", json.loads(line)) if line.strip() else "")
        except json.JSONDecodeError as error:
            raise ValueError(f"line {n} is not JSON ({error.msg})") from None
    return texts


def _text(where: str, record: Any) -> str:
    match record:
        # Left out, a blank one would shift the indices of all that follow.
        case str(text) | {"text": str(text)} if text.strip():
            return text
    raise ValueError(f'{where} must be a string, or an object with a "text", and not blank')


def _table(content: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    content = content.lstrip("\n")
    # In a table of one column, no character parts cells.
    delimiter = max("\0,;\t", key=content.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, strict=True)
    header = [name.strip().casefold() for name in next(reader, [])]
    if "text" not in header:
        raise ValueError("its first row names no column text")
    column, texts = header.index("text"), []
    for row in reader:
        if any(row[len(header) :]):
            raise ValueError(
                f"line {reader.line_num} has more cells than the first. Quote its text"
            )
        text = "".join(row[column : column + 1])
        if not text.strip() and "".join(row).strip():
            raise ValueError(f"line {reader.line_num} has a blank text")
        texts.append(text)
    return texts


_READERS = {".json": _json, ".jsonl": _json, ".csv": _table, ".tsv": _table}
