import json
import random
import re
from fractions import Fraction
from typing import Literal

import jsonschema
import pydantic
import pytest

from serve.errors import InvalidArgument
from serve.grammars import check, from_json_schema
from serve.grammars.limits import MAX_NUMBER, MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES, MAX_WHITESPACE
from serve.grammars.schemas import REFUSED, reduce_schema
from tests.serve.grammars.helpers import END, allowed, fits, matcher

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
NUMBERS = [0, 1, -1, 7, 10, -2.5, 0.125, 99.99, 1e-12, -1e-12, 1e15, MAX_NUMBER, 2**63, -1e308]


def random_schema(rng, depth=2):
    def some(count=2):
        return [random_schema(rng, depth - 1) for _ in range(count)]

    pool = {
        "type": lambda: rng.choice(["string", "integer", "number", "array", "object", "null"]),
        "enum": lambda: rng.sample([*NUMBERS[:10], "a", 'é"\n', None, True, [1], {"a": 1}], 4),
        "pattern": lambda: rng.choice(["^a+$", r"\d", "b$", "^[^a]"]),
        "required": lambda: rng.sample("abc", 2),
        "multipleOf": lambda: rng.choice([2, 7, 0.25]),
    }
    for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        pool[bound] = lambda: rng.choice(NUMBERS)
    for count in ("Length", "Items", "Properties"):
        pool[f"min{count}"] = pool[f"max{count}"] = lambda: rng.randrange(4)
    if depth:
        pool |= dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], some)
        pool |= dict.fromkeys(["items", "additionalProperties"], lambda: some(1)[0])
        pool["properties"] = lambda: dict(zip("ab", some(), strict=True))
        pool["patternProperties"] = lambda: {"^[bc]": some(1)[0]}
    keywords = rng.sample(sorted(pool), rng.randint(1, 7))
    return {each: pool[each]() for each in keywords} if rng.random() < 0.95 else False


def random_text(rng, state):
    """None if it does not end soon. It leans towards a few letters, and towards ending."""
    text = bytearray()
    while len(text) < 80 and (tokens := allowed(state)) and not state.is_error():
        liked = [each for each in tokens if each == END or each in b'abc019-.,:"""[]{}']
        token = rng.choice(liked if liked and rng.random() < 0.95 else tokens)
        if token == END:
            return text.decode()
        text.append(token)
        state.consume_token(token)


def test_whatever_a_random_schema_lets_a_model_write_is_valid():
    rng, valid = random.Random(0), 0
    for _ in range(400):
        schema = random_schema(rng) or {}
        try:
            start = matcher(from_json_schema(schema))
        except InvalidArgument:
            continue
        oracle = jsonschema.Draft202012Validator(exactly(json.dumps(schema)))
        for text in filter(None, (random_text(rng, start.deep_copy()) for _ in range(8))):
            if not re.search(r"\d[eE][+-]?\d{2}", text):  # Too large for the oracle.
                assert oracle.is_valid(exactly(text)), (schema, text)
                valid += 1
    assert valid > 1000


def exactly(text):
    def number(text):
        value = Fraction(text)
        return int(value) if value == int(value) else value

    return json.loads(text, parse_float=number)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DRAFT_4 | {"const": 1}, "1", "2"),
        (DRAFT_4 | {"exclusiveMinimum": True, "anyOf": [True], "minimum": 1}, "2", "1"),
        ({"items": [{"const": 1}], "anyOf": [True], "additionalItems": False}, "[1]", "[1,2]"),
        ({"properties": {"a": {"type": "null"}}}, '{"a":null}', r'{"\u0061":1}'),
        ({"properties": {"title": {"type": "null"}}}, '{"title":null}', '{"title":1}'),
        ({"const": {"description": "é"}}, '{"description":"é"}', "{}"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-5", str(2**63)),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2024-13-01"'),
        ({"type": "array", "items": {"$ref": "#"}}, "[[],[[]]]", "[[1]]"),
        ({"anyOf": [{"not": {}}, {"type": "array", "uniqueItems": False}]}, "[1,1]", "1"),
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"a":1}', "[]"),
        ({"type": "array"}, f"[{' ' * MAX_WHITESPACE}]", f"[{' ' * MAX_WHITESPACE} ]"),
        ({"type": "array"}, "[]", "[] "),
        ({"oneOf": [{"const": 1, "title": "One"}, {"enum": [2, 3]}]}, "3", "4"),
        ({"$id": "a.json", "items": {"$id": "#/items", "type": "null"}}, "[null]", "[1]"),
    ],
)
def test_what_is_enforced(schema, good, bad):
    grammar = from_json_schema(schema)
    assert fits(grammar, good)
    assert not fits(grammar, bad)


def test_a_recursive_tagged_union_of_pydantics():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        friend: "Cat | Dog" = pydantic.Field(discriminator="kind", description="Its best.")

    schema = Dog.model_json_schema()
    grammar = from_json_schema(schema)
    assert fits(grammar, '{"kind": "dog", "friend": {"kind": "dog", "friend": {"kind": "cat"}}}')
    assert not fits(grammar, '{"kind": "dog", "friend": {"kind": "dog"}}')

    schema["$defs"]["Cat"]["required"] = schema["$defs"]["Dog"]["required"] = []  # {} is both.
    with pytest.raises(InvalidArgument, match="oneOf"):
        check(from_json_schema(schema))


def test_no_keyword_that_any_draft_checks_is_dropped():
    drafts = [each for name, each in vars(jsonschema).items() if name.startswith("Draft")]
    keywords = {keyword for draft in drafts for keyword in draft.VALIDATORS}
    assert len(keywords) > 40
    for keyword in keywords:
        try:
            assert keyword in reduce_schema({keyword: 1})
        except InvalidArgument as error:
            assert keyword in str(error)


def test_annotations_make_no_difference():
    plain = {"type": "string"}
    noted = plain | {"description": "x" * 10**6, "examples": [{"not": 1}], "x-mine": 1}
    assert from_json_schema({"items": noted}) == from_json_schema({"items": plain})


@pytest.mark.parametrize("keyword", sorted(REFUSED))
def test_a_refusal_says_where_the_keyword_is(keyword):
    where = re.escape(f"'{keyword}' at #/properties/a/anyOf/0 ")
    with pytest.raises(InvalidArgument, match=where):
        from_json_schema(DRAFT_4 | {"properties": {"a": {"anyOf": [{keyword: True}]}}})


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "(?=a)"},
        {"pattern": r"\ba"},
        {"pattern": "(" * 10**5},
        {"format": "colour"},
        {"$ref": "#/missing"},
        {"$ref": "#missing"},
        {"$ref": "other.json"},
        {"oneOf": [{"type": "number"}, {"minimum": 1}]},
        {"oneOf": [{"enum": [1, 2]}, {"const": 2.0}]},
        {"patternProperties": {"a": {}, "b": {}}},
        {"maxProperties": 1, "properties": {"a": {}, "b": {}, "c": {}}},
        {"minProperties": 2},
        {"const": [2**53 + 1]},
        {"const": float("nan")},
        {"enum": []},
        {"enum": ["\x01"]},
        {"minimum": 2**63},
        {"maximum": 1e-30},
        {"maximum": "1"},
        {"multipleOf": 0},
        {"multipleOf": 10**9},
        {"multipleOf": 1e-12},
        {"minLength": 10**12},
        {"maxItems": -1},
        {"required": True},
        {"properties": []},
        {"items": 3},
        {"anyOf": {}},
        {"type": "text"},
    ],
    ids=lambda schema: str(schema)[:40],
)
def test_a_value_that_cannot_be_enforced_is_refused_by_its_keyword(schema):
    keyword = next(iter(schema)).removesuffix("ies")  # llguidance speaks of a patternProperty.
    with pytest.raises(InvalidArgument, match=re.escape(keyword)) as refusal:
        check(from_json_schema(schema))
    assert len(str(refusal.value)) < 500
    assert "x-guidance" not in str(refusal.value)


def test_the_limits_of_depth_and_size():
    def nested(depth):
        return json.loads('{"items":' * (depth - 1) + "{}" + "}" * (depth - 1))

    check(from_json_schema(nested(MAX_SCHEMA_DEPTH)))
    for schema, cause in [
        (nested(MAX_SCHEMA_DEPTH + 1), f"over {MAX_SCHEMA_DEPTH} deep"),
        ({"enum": [0] * MAX_SCHEMA_VALUES}, f"over {MAX_SCHEMA_VALUES} values"),
        ({"const": "a" * 10**6}, "characters"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            from_json_schema(schema)


def test_a_thousand_optional_properties():
    properties = {f"p{index}": {"type": "null"} for index in range(1000)}
    grammar = from_json_schema({"properties": properties, "additionalProperties": False})
    assert fits(grammar, '{"p0":null,"p999":null}')
