"""A request's inputs to the encode engine. Each form checks itself and becomes rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from serve.engines.cards import ImageInput
from serve.engines.messages import Array, Row
from serve.tasks.context import Context
from serve.tasks.validation import InvalidField

MAX_ROWS = 1024


class Inputs(Protocol):
    @property
    def num_rows(self) -> int: ...

    async def rows(self, call: Context) -> list[Row]: ...


@dataclass(frozen=True, slots=True)
class Images:
    field: str  # What errors call them.
    files: Sequence[bytes]

    def __post_init__(self) -> None:
        check_row_count(self.field, len(self.files))

    @property
    def num_rows(self) -> int:
        return len(self.files)

    async def rows(self, call: Context) -> list[Row]:
        preprocessing = call.card[ImageInput].preprocessing
        # A file of a hundred bytes decodes to as many pixels as any other.
        pixels = len(self.files) * preprocessing.height * preprocessing.width
        call.reserve(size=3 * pixels, what="its resized pictures")
        return await call.decode_images(self.field, self.files, preprocessing)


@dataclass(frozen=True, slots=True)
class Tensors:
    names: Sequence[str]  # In the model's order.
    num_rows: int
    read: Callable[[str], Array]  # Called off the event loop, if the request is large.

    async def rows(self, call: Context) -> list[Row]:
        with call.decoding():
            return await call.offload(self._split, call.size)

    def _split(self) -> list[Row]:
        arrays = [self.read(name) for name in self.names]
        count = len(arrays[0])
        for name, array in zip(self.names, arrays, strict=True):
            if len(array) != count:
                raise InvalidField(name, f"has {len(array)} rows, and {self.names[0]} has {count}")
        # The ellipsis keeps a row of one number an array.
        return [tuple(array[n, ...] for array in arrays) for n in range(count)]


def check_row_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_ROWS:
        raise InvalidField(field, f"has {count} items, and needs from 1 to {MAX_ROWS}")
