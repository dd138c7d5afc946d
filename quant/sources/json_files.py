"""A model's JSON files."""

import json
from pathlib import Path
from typing import Any

from quant.errors import ModelError


def parse_json(path: Path, kind: type[dict] | type[list]) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read ({error}). Correct or replace it.") from error
    if not isinstance(content, kind):
        what = "object" if kind is dict else "array"
        raise ModelError(f"{path} holds no JSON {what}. Correct or replace it.")
    return content


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a model's file, or None if there is no such file."""
    return parse_json(path, dict) if path.is_file() else None
