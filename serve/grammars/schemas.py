"""Reduces a JSON schema to the keywords that constrain, so that each is enforced or refused."""

from typing import Any


def reduce_schema(schema: Any) -> Any:
    return {key: value for key, value in schema.items() if key != "x-guidance"}
