"""A request's inputs to the encode engine. Each form checks itself and becomes rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from quant.inputs.texts import Pair, Text
from serve.engines.cards import EncoderInput, ImageInput
from serve.engines.messages import Array, Row
from serve.tasks.context import Context
from serve.tasks.texts import TextOptions, text_rows
from serve.tasks.validation import InvalidField

__all__ = ["Inputs", "Item", "Items", "Pair", "Tensors", "TextOptions", "check_row_count"]

MAX_ROWS = 1024  # Of pictures or tensors.
MAX_TEXTS = 2048

Item = Text | bytes  # Bytes are a picture's file.


class Inputs(Protocol):
    @property
    def num_rows(self) -> int: ...

    async def rows(self, call: Context) -> list[Row]: ...


class Items:
    """Texts, pairs of texts, token ids and pictures, in any mix that the model takes."""

    def __init__(
        self, field: str, items: Sequence[Item], options: TextOptions | None = None
    ) -> None:
        """Errors call them `field`."""
        pictures = sum(isinstance(item, bytes) for item in items)
        check_row_count(field, len(items), MAX_TEXTS if pictures < len(items) else MAX_ROWS)
        if pictures:
            check_row_count(field, pictures)
        self.num_rows = len(items)
        self.num_tokens = 0  # Of the texts, once they are rows.
        self._field, self._options = field, options or TextOptions()
        self._pictures = {n: item for n, item in enumerate(items) if isinstance(item, bytes)}
        self._texts = {n: item for n, item in enumerate(items) if not isinstance(item, bytes)}

    async def rows(self, call: Context) -> list[Row]:
        self._require(call, self._pictures, ImageInput in call.card, "a picture", "texts")
        self._require(call, self._texts, EncoderInput in call.card, "a text", "pictures")
        rows: dict[int, Row] = {}
        if self._texts:
            made, self.num_tokens = await text_rows(call, self._field, self._texts, self._options)
            rows.update(zip(self._texts, made, strict=True))
        if self._pictures:
            rows.update(zip(self._pictures, await self._picture_rows(call), strict=True))
        return [rows[n] for n in range(self.num_rows)]

    def _require(
        self, call: Context, items: Mapping[int, object], taken: bool, what: str, instead: str
    ) -> None:
        if items and not taken:
            raise InvalidField(
                f"{self._field}[{min(items)}]",
                f"is {what}, and model {call.model_name!r} takes only {instead}",
            )

    async def _picture_rows(self, call: Context) -> list[Row]:
        preprocessing = call.card[ImageInput].preprocessing
        # A file of a hundred bytes decodes to as many pixels as any other.
        pixels = len(self._pictures) * preprocessing.height * preprocessing.width
        call.reserve(size=3 * pixels, what="its resized pictures")
        files = list(self._pictures.values())
        return await call.decode_images(self._field, files, preprocessing, list(self._pictures))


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


def check_row_count(field: str, count: int, limit: int = MAX_ROWS) -> None:
    if not 1 <= count <= limit:
        raise InvalidField(field, f"has {count} items, and needs from 1 to {limit}")
