import pytest

from serve import grammars
from serve.errors import InvalidArgument
from tests.serve.grammars.helpers import MARKER, OTHER_MARKER, allowed, fits, matcher

AWKWARD = ["", 'a "b"', "\\", "/", "\n\t\x00\x7f", "é😀", "}", "<[256]>", "// no comment"]


def test_choices_are_taken_as_they_are_written():
    grammar = grammars.from_choices(AWKWARD)
    assert all(fits(grammar, each) for each in AWKWARD)
    assert not any(fits(grammar, each) for each in ["a", "//", MARKER])


def test_a_regular_expression_matches_the_whole_text():
    grammar = grammars.from_regex("^\\d+/\n?é$")
    assert fits(grammar, "12/\né")
    assert not any(fits(grammar, each) for each in ["٣/é", "1/éx", "x1/é", "1/"])


@pytest.mark.parametrize("text", ['start: "(" start ")" | "x"', 'root ::= "(" root ")" | "x"'])
def test_lark_and_gbnf(text):
    grammar = grammars.from_grammar(text)
    for each in (grammar, grammars.compose("start: inner", inner=grammar)):
        assert fits(each, "((x))")
        assert not fits(each, "((x)")


def test_a_token_is_named_by_its_id_and_is_no_part_of_a_text():
    assert allowed(matcher(f"start: {grammars.literal(MARKER)}")) == [MARKER]
    anything = grammars.from_regex("(?s:.*)")
    assert fits(anything, "<marker>")
    assert not fits(anything, MARKER)


def test_composed_schemas_keep_their_own_references():
    def schema(type):
        return grammars.from_json_schema({"$ref": "#/$defs/a", "$defs": {"a": {"type": type}}})

    grammar = grammars.compose('start: a ";" b', a=schema("null"), b=schema("boolean"))
    assert fits(grammar, "null;true")
    assert not fits(grammar, "null;null")


@pytest.mark.parametrize(("start", "end"), [("<think>", "</think>"), (OTHER_MARKER, MARKER)])
def test_a_constraint_begins_after_the_thinking(start, end):
    answer = grammars.any_json_object()
    opened, free = (grammars.after_thinking(answer, end, each) for each in (None, start))
    assert fits(opened, "Hm.\n{", end, "\n\n{}")
    assert not fits(opened, "{}")
    assert not fits(opened, end, "Hm.", end, "{}")
    assert fits(free, start, "Hm.", end, "{}")
    assert fits(free, "{}")
    assert not fits(free, "Hm.", end, "{}")


@pytest.mark.parametrize(
    ("make", "value", "cause"),
    [
        (grammars.from_choices, [], "empty"),
        (grammars.from_choices, ["a"] * 10**6, "the limit is"),
        (grammars.from_choices, ["\ud800"], "escape"),
        (grammars.from_regex, "\ud800", "surrogate"),
        (grammars.from_regex, r"(a)\1", "backreferences"),
        (grammars.from_grammar, "hello", "neither Lark nor GBNF"),
        (grammars.from_grammar, "start: missing", "missing"),
        (grammars.from_grammar, "start: start", "no next token"),
        (grammars.from_grammar, "start: <think>", "its id"),
        (grammars.from_grammar, 'start: a\na[stop="x"]: /.*/', "'stop'"),
        (grammars.from_grammar, "start: a\na[lazy, temperature=2]: /a/", "'temperature'"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isalpha() else "",
)
def test_refusals(make, value, cause):
    with pytest.raises(InvalidArgument, match=cause):
        grammars.check(make(value))
