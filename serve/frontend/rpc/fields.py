"""What the readers of typed requests share."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.frontend.image_urls import read_images
from serve.tasks.validation import InvalidField, brief, check_count


def optional(message: Message, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def one_of(field: str, value: str, allowed: tuple[str, ...]) -> str | None:
    if value and value not in allowed:
        raise InvalidField(field, f"must be one of {', '.join(allowed)} (got {brief(value)})")
    return value or None


def only_given(message: Message, *fields: str) -> str | None:
    """The one of these fields that is not empty."""
    given = [name for name in fields if getattr(message, name)]
    if len(given) > 1:
        raise InvalidArgument(f"Give only one of {' and '.join(given)}")
    return given[0] if given else None


async def read_values(
    call: Call, whole: str, messages: Iterable[tuple[str, Message]], max_pictures: int
) -> dict[str, Any]:
    """What is set in each, by what errors call it. A picture's URL becomes its file."""

    def read() -> tuple[dict[str, Any], dict[str, str]]:
        values, urls = {}, {}
        for field, message in messages:
            values[field] = _value(field, message)
            if message.HasField("image_url"):
                urls[field] = values[field]
        return values, urls

    values, urls = await call.offload(read, call.size)
    check_count(whole, len(urls), "pictures", max_pictures)
    files = await read_images(call, urls)
    return values | {field: files[url] for field, url in urls.items()}


def _value(field: str, message: Message) -> Any:
    if (name := message.WhichOneof("value")) is None:
        names = ", ".join(each.name for each in message.DESCRIPTOR.fields)
        raise InvalidField(field, f"needs one of {names}")
    return getattr(message, name)
