"""How long jobs tell their callers how far they are."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Progress = Callable[[int, int], None]  # (done, total)

T = TypeVar("T")


def silent(done: int, total: int) -> None:
    """The `Progress` of callers that do not listen."""


def counted(items: Iterable[T], total: int, progress: Progress) -> Iterator[T]:
    progress(0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(done, total)
