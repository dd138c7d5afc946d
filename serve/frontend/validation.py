"""Reading what clients send, with errors that name the field, the value and the limit."""

import difflib
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import pydantic
import pydantic_core

from quant.errors import InputError
from serve.errors import InvalidArgument

# Parsing holds the event loop. This is several times a prompt of a million tokens.
MAX_JSON_BYTES = 32 << 20

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 2


def brief(value: object) -> str:
    """A client's value, quoted and short enough for an error message."""
    return _brief.repr(value)


class InvalidField(InvalidArgument):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class ContextLengthExceeded(InvalidField):
    """A prompt, or a prompt and its answer, that the context cannot hold."""


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Turns quant's InputError into an error about `field`."""
    try:
        yield
    except InputError as error:
        raise InvalidField(field, str(error)) from None


def json_object(field: str, text: str | bytes) -> dict[str, Any]:
    if len(text) > MAX_JSON_BYTES:
        raise InvalidField(field, f"has {len(text)} bytes, and the limit is {MAX_JSON_BYTES}")
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidField(field, f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidField(field, f"must be a JSON object, not {brief(value)}")
    return value


class Fields(pydantic.BaseModel):
    """A request's fields. One that is unknown is refused, and null means the default."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """Raises InvalidField about the first field that is wrong."""
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as failure:
            error = failure.errors(include_url=False)[0]
        field = ".".join(map(str, error["loc"]))[:200]
        if error["type"] == "missing":
            raise InvalidField(field, "is required")
        if error["type"] == "extra_forbidden":
            close = difflib.get_close_matches(field, cls.model_fields, n=1, cutoff=0.8)
            hint = f". Did you mean {close[0]}?" if close else ""
            raise InvalidField(field, f"is not supported{hint}")
        problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise InvalidField(field, f"{problem} (got {brief(error['input'])})")
