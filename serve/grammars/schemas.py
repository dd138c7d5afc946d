"""Reduces a JSON schema to the keywords that constrain, so that each is enforced or refused.

Left to itself, llguidance would skip the keywords that the schema's draft lacks, and round large
numbers. Annotations are dropped, and with them the names that no draft knows, as the standard has
it. So schemas that differ only in their descriptions are compiled once.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from serve.errors import InvalidArgument
from serve.grammars.limits import (
    MAX_COUNT,
    MAX_MULTIPLE,
    MAX_NUMBER,
    MAX_SCHEMA_DEPTH,
    MAX_SCHEMA_VALUES,
    MIN_NUMBER,
)
from serve.grammars.unions import are_exclusive

_SUBSCHEMA = {"items", "additionalItems", "additionalProperties"}
_SUBSCHEMA_LISTS = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}
_SUBSCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_APPLICATORS = _SUBSCHEMA | _SUBSCHEMA_LISTS | _SUBSCHEMA_MAPS
_LOWER_BOUNDS = {"minimum", "exclusiveMinimum"}
_UPPER_BOUNDS = {"maximum", "exclusiveMaximum"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_VERBATIM = {"type", "required", "pattern", "format", "$ref", "$anchor", "discriminator"}
# llguidance reads the keywords before an `anyOf` or a `$ref` apart from those after it. These
# depend on one another, so they go last, together.
_INSEPARABLE = {
    *_LOWER_BOUNDS,
    *_UPPER_BOUNDS,
    *("items", "prefixItems", "additionalItems", "patternProperties", "additionalProperties"),
}
_NEEDS_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")  # A \u, which no answer has.

REFUSED = frozenset(
    {
        *("not", "if", "then", "else"),
        *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
        *("propertyNames", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
        *("$dynamicRef", "$recursiveRef", "dependencies", "divisibleBy", "extends", "disallow"),
        "x-guidance",  # llguidance's own options, with which it would skip keywords.
    }
)
# With these values they rule out nothing. Zod writes them.
_HARMLESS = (("uniqueItems", False), ("propertyNames", {"type": "string"}))


def reduce_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever fits the result fits `schema`. Raises InvalidArgument, which names the keyword."""
    _check_extent(schema)
    reduced = _reduce(schema, "#")
    root = reduced if isinstance(reduced, dict) else {"allOf": [reduced]}
    _relax_unions(root)
    return root


def _check_extent(schema: Any) -> None:
    """Level by level, so that it stops early and needs no stack."""
    level, values = [schema], 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        parents = [each for each in level if isinstance(each, dict | list | tuple)]
        if not parents:
            return
        values += sum(map(len, parents))
        if values > MAX_SCHEMA_VALUES:
            raise InvalidArgument(f"the schema has over {MAX_SCHEMA_VALUES} values, the limit")
        level = [value for each in parents for value in _children(each)]
    raise InvalidArgument(f"the schema is nested over {MAX_SCHEMA_DEPTH} deep, the limit")


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def _reduce(schema: Any, at: str) -> dict[str, Any] | bool:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise InvalidArgument(f"the schema at {at:.200} is neither an object nor a boolean")
    if schema.get("not") == {}:  # Zod's way to say false.
        return False
    reduced: dict[str, Any] = {}
    for keyword, value in sorted(schema.items(), key=lambda item: item[0] in _INSEPARABLE):
        if keyword in REFUSED and (keyword, value) not in _HARMLESS:
            _refuse(keyword, at, "is not supported")
        elif keyword in _APPLICATORS:
            reduced[keyword] = _subschemas(keyword, value, at)
        elif keyword in _LOWER_BOUNDS | _UPPER_BOUNDS:
            reduced[keyword] = _bound(keyword, value, at)
        elif keyword in _COUNTS:
            reduced[keyword] = _count(keyword, value, at)
        elif keyword in ("const", "enum"):
            reduced[keyword] = _constants(keyword, value, at)
        elif keyword == "multipleOf":
            reduced[keyword] = _multiple(value, at)
        elif keyword in _VERBATIM or (keyword == "$id" and _is_base(value)):
            reduced[keyword] = value
    _check_min_properties(reduced, at)
    return reduced


def _is_base(id: Any) -> bool:
    """Older drafts also take an `$id` of "#name", as a label."""
    return not str(id).startswith("#")


def _subschemas(keyword: str, value: Any, at: str) -> Any:
    # Only the start of a path is ever shown, and whole ones would take quadratic memory.
    inside = f"{at:.200}/{keyword}"
    if keyword in _SUBSCHEMA_MAPS:
        if not isinstance(value, dict):
            _refuse(keyword, at, "must be an object")
        return {name: _reduce(each, f"{inside}/{name}") for name, each in value.items()}
    if keyword in _SUBSCHEMA_LISTS and isinstance(value, list | tuple):
        return [_reduce(each, f"{inside}/{index}") for index, each in enumerate(value)]
    if keyword not in _SUBSCHEMA:
        _refuse(keyword, at, "must be an array")
    return _reduce(value, inside)


def _bound(keyword: str, value: Any, at: str) -> float:
    """One that is wider than the limit, as those of int64 are, is narrowed to it."""
    if keyword.startswith("exclusive") and isinstance(value, bool):  # Draft 4.
        return value
    number = _number(keyword, value, at)
    number = max(number, -MAX_NUMBER) if keyword in _LOWER_BOUNDS else min(number, MAX_NUMBER)
    _check_magnitude(keyword, number, at)
    return number


def _count(keyword: str, value: Any, at: str) -> int:
    count = _number(keyword, value, at)
    if count < 0 or count % 1:
        _refuse(keyword, at, "must be a whole number, 0 or more")
    if count > MAX_COUNT and keyword.startswith("min"):
        _refuse(keyword, at, f"is over {MAX_COUNT}, the limit")
    return min(int(count), MAX_COUNT)


def _multiple(value: Any, at: str) -> float:
    number = _number("multipleOf", value, at)
    if not 0 < number <= MAX_MULTIPLE:
        _refuse("multipleOf", at, f"must be above 0 and at most {MAX_MULTIPLE}")
    return number


def _constants(keyword: str, value: Any, at: str) -> Any:
    if keyword == "enum" and not (isinstance(value, list | tuple) and value):
        _refuse(keyword, at, "must be an array of at least 1 value")
    pending = [value]
    for each in pending:
        pending += _children(each)
        if isinstance(each, int | float):
            _check_magnitude(keyword, each, at)
        elif isinstance(each, str) and _NEEDS_ESCAPE.search(each):
            _refuse(keyword, at, "has a control character that only \\u can spell")
    return value


def _check_magnitude(keyword: str, number: float, at: str) -> None:
    if number and not MIN_NUMBER <= abs(number) <= MAX_NUMBER:
        _refuse(keyword, at, f"needs numbers of a size from {MIN_NUMBER} to {MAX_NUMBER}, or 0")


def _number(keyword: str, value: Any, at: str) -> float:
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return value
    _refuse(keyword, at, "must be a number")


def _check_min_properties(schema: Mapping[str, Any], at: str) -> None:
    """A grammar cannot keep the names that the model chooses from repeating."""
    required = schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list | tuple) else 0
    if schema.get("minProperties", 0) > named + 1:
        _refuse("minProperties", at, "can be at most 1 more than the properties that are required")


def _relax_unions(root: dict[str, Any]) -> None:
    schemas = list(_walk(root))
    has_one_base = not any("$id" in each for each in schemas[1:])  # For every `$ref`.
    for each in schemas:
        discriminator = each.pop("discriminator", None)  # OpenAPI's annotation.
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        can_move = has_one_base and "oneOf" in each and "anyOf" not in each
        if can_move and are_exclusive(each["oneOf"], tag, root):
            each["anyOf"] = each.pop("oneOf")


def _walk(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A reduced schema, and then all that are in it."""
    pending = [root]
    for schema in pending:
        yield schema
        for keyword in schema.keys() & _APPLICATORS:
            value = schema[keyword]
            is_group = keyword in _SUBSCHEMA_MAPS or isinstance(value, list)
            inside = _children(value) if is_group else [value]
            pending += [each for each in inside if isinstance(each, dict)]


def _refuse(keyword: str, at: str, why: str) -> NoReturn:
    raise InvalidArgument(f"the schema's keyword {keyword!r} at {at:.200} {why}")
