"""A fixed sample of prompts from files in Spec-Bench's format."""

import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from loadtest.errors import LoadTestError
from loadtest.inputs.text import LineError, read_text

# Spec-Bench counts MT-Bench's eight small categories as one of its six tasks.
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}


class _Question(BaseModel):
    category: str = Field(min_length=1)
    turns: list[str] = Field(min_length=1)


def read_categories(path: Path) -> dict[str, list[str]]:
    """Each category's first turns, always shuffled alike, so that its first few are a sample."""
    categories = defaultdict(list)
    for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        for question in _questions(file):
            category = "conversation" if question.category in _MT_BENCH else question.category
            categories[category].append(question.turns[0])
    if not categories:
        raise LoadTestError(f"{path} holds no prompts. They are read from .jsonl files.")
    for prompts in categories.values():
        random.Random(0).shuffle(prompts)
    return dict(categories)


def _questions(file: Path) -> Iterator[_Question]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield _Question.model_validate_json(line)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
            expected = 'Each line must be like {"category": "qa", "turns": ["Why?"]}.'
            raise LineError(file, number, f"{cause}. {expected}") from None
