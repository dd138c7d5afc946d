"""What a text must fit: a JSON schema, a regular expression, a choice or a grammar."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from serve import grammars
from serve.tasks.validation import Fields, InvalidField, blaming, json_object, only

# By vLLM's names.
_KINDS: dict[str, Callable[[Any], str]] = {
    "json": grammars.from_json_schema,
    "json_object": lambda _: grammars.any_json_object(),
    "regex": grammars.from_regex,
    "choice": grammars.from_choices,
    "grammar": grammars.from_grammar,
}


@dataclass(frozen=True)
class Constraint:
    field: str  # Of the request, for errors.
    kind: str
    value: Any = True  # A schema can be an object, or the text of one.

    def grammar(self) -> str:
        """Raises InvalidField. It can take a while, so call it off the event loop."""
        value = self.value
        if self.kind == "json" and isinstance(value, str):
            value = json_object(self.field, value)
        with blaming(self.field):
            grammars.check(grammar := _KINDS[self.kind](value))
        return grammar


def at_most_one(constraints: Iterable[Constraint | None]) -> Constraint | None:
    given = [each for each in constraints if each]
    if len(given) > 1:
        raise InvalidField(given[1].field, f"cannot be combined with {given[0].field}")
    return given[0] if given else None


def _parsed(value: Any) -> Any:
    return json_object("structured_outputs", value) if isinstance(value, str) else value


def _schema(value: Any) -> Any:
    if not isinstance(value, dict | str):
        raise ValueError("must be a JSON schema, as an object or a string")
    return value


Schema = Annotated[Any, BeforeValidator(_schema)]
Choices = Annotated[list[str], Field(fail_fast=True)]


class _StructuredOutputs(Fields):
    json_: Schema = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_any_whitespace: Annotated[bool, only(False)] = False
    disable_additional_properties: Annotated[bool, only(False)] = False
    disable_fallback: Any = None  # There is one back end, so this cannot change an answer.


class ConstraintFields(Fields):
    """vLLM's two spellings. Triton's vLLM back end takes `structured_outputs` as a string."""

    structured_outputs: Annotated[_StructuredOutputs, BeforeValidator(_parsed)] | None = None
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: Any = None

    def constraint(self) -> Constraint | None:
        nested = self.structured_outputs or _StructuredOutputs()
        values = {
            "structured_outputs.": (nested.json_, nested.regex, nested.choice, nested.grammar),
            "guided_": (
                self.guided_json,
                self.guided_regex,
                self.guided_choice,
                self.guided_grammar,
            ),
        }
        given = [
            Constraint(prefix + kind, kind, value)
            for prefix, each in values.items()
            for kind, value in zip(("json", "regex", "choice", "grammar"), each, strict=True)
            if value is not None
        ]
        if nested.json_object:
            given.append(Constraint("structured_outputs.json_object", "json_object"))
        return at_most_one(given)
