"""Tells when a `oneOf` means `anyOf`, which is all that a grammar can enforce.

llguidance proves that for choices of different types and for tagged objects, but it does not look
behind a `$ref`, where Pydantic puts each member of a union, nor compare numbers.
"""

from typing import Any

_MOST_VALUES = 64  # Of a tag. A definition is read once for each reference to it.


def are_exclusive(choices: list[Any], tag: Any, root: dict[str, Any]) -> bool:
    """Whether the choices, or else their required property `tag`, have different constants."""
    choices = [_resolve(each, root) for each in choices]
    if isinstance(tag, str):
        choices = [_resolve(_required_property(each, tag), root) for each in choices]
    seen: set[str | float] = set()
    for each in choices:
        values = [each["const"]] if "const" in each else each.get("enum", [None])
        if len(values) > _MOST_VALUES or not all(isinstance(v, str | int | float) for v in values):
            return False
        if not seen.isdisjoint(values):
            return False
        seen.update(values)
    return True


def _resolve(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A schema that allows all that this one does."""
    match schema:
        case {"$ref": str(path)} if not {"%", "~"} & set(path):
            match path.split("/"):
                case ["#", "$defs" | "definitions" as group, name]:
                    schema = root.get(group, {}).get(name)
    return schema if isinstance(schema, dict) else {}


def _required_property(schema: dict[str, Any], name: str) -> Any:
    match schema:
        case {"type": "object", "required": list(required), "properties": properties}:
            return properties.get(name) if name in required[:_MOST_VALUES] else None
    return None
