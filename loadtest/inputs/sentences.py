"""Sentences for an encoder: scored pairs as in the STS benchmark, or any file of prompts."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path

from loadtest.errors import LoadTestError
from loadtest.inputs.prompts import names_prompts, read_prompts
from loadtest.inputs.text import LineError, read_text


@dataclass(frozen=True)
class Sentences:
    texts: list[str]
    scores: list[float] | None = None  # Then texts 2n and 2n + 1 are a pair, this similar.

    def first(self, count: int | None) -> "Sentences":
        if count is None:
            return self
        if self.scores is None:
            return Sentences(self.texts[:count])
        return Sentences(self.texts[: count // 2 * 2], self.scores[: count // 2])


def read_sentences(path: Path) -> Sentences:
    """A folder stands for its only table."""
    if path.is_dir():
        if len(tables := sorted(path.glob("*.[ct]sv"))) != 1:
            raise LoadTestError(f"{path} holds {len(tables)} tables. Name a file.")
        [path] = tables
    if pairs := read_pairs(path):
        return pairs
    texts = [prompt.content for prompt in read_prompts(path)]
    if not all(isinstance(text, str) for text in texts):
        raise LoadTestError(f"{path} holds chats, and an encoder takes plain texts.")
    return Sentences([str(text) for text in texts])


def read_pairs(path: Path) -> Sentences | None:
    """None unless it is a table of two texts and a score, with or without a header."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        return None
    text = read_text(path)
    readings = (_rows(text, delimiter) for delimiter in ",;\t")
    rows = max(readings, key=lambda rows: sum(_score(row) is not None for _, row in rows))
    header = rows.pop(0)[1] if rows and _score(rows[0][1]) is None else []
    if names_prompts(header) or not rows or _score(rows[0][1]) is None:
        return None
    return _pairs(path, rows)


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    try:
        return [(reader.line_num, row) for row in reader if any(row)]
    except csv.Error:
        return []


def _pairs(path: Path, rows: list[tuple[int, list[str]]]) -> Sentences:
    texts, scores = [], []
    for line, row in rows:
        if (score := _score(row)) is None:
            raise LineError(path, line, "expected two sentences and a score.")
        texts += row[:2]
        scores.append(score)
    return Sentences(texts, scores)


def _score(row: list[str]) -> float | None:
    try:
        first, second, cell = row
        score = float(cell.replace(",", "."))
    except ValueError:
        return None
    return score if first.strip() and second.strip() and math.isfinite(score) else None
