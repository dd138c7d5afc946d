"""Constraints in an engine. The tiny model's tokens are bytes, and its weights are random."""

import json
import re
import threading
from dataclasses import replace

import jsonschema
import pytest

from quant.events import Recompiled
from quant.inputs.tokenizer import Tokenizer
from quant.runners.decoder import BLOCK_SIZE
from serve import grammars
from serve.engines.cards import TextInput
from serve.engines.generate import executor
from serve.engines.generate.device_sampler import sample_on_device
from serve.engines.messages import TextLoad
from serve.errors import InvalidArgument
from serve.grammars.compiler import Compiler
from tests.serve.engines.helpers import generate, of_type, request, warmed

SETTINGS = {"max_batch": 4, "max_step_tokens": 8, "max_context": 6 * BLOCK_SIZE}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["é", None]}, "b": {"type": "string", "maxLength": 4}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
LONG = r"(\d{3}-[a-f]{3};){8}"


@pytest.fixture(scope="module")
def llama(tiny_llama, cache_dir):
    return warmed(cache_dir, source=str(tiny_llama), backend="native", **SETTINGS)


@pytest.fixture
def engine(llama):
    return llama[0]


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer(llama[0].card[TextInput].tokenizer)


@pytest.fixture(params=["host", "device"])
def either_sampler(request, monkeypatch):
    if request.param == "device":  # The path of a GPU's logits works on any device.
        monkeypatch.setattr(executor, "_sample", sample_on_device)


def constrained(id, grammar, max_tokens=90, temperature=1, **options):
    options = {"ignore_eos": False, "temperature": temperature, "grammar": grammar, **options}
    return request(id, [5, 6], max_tokens=max_tokens, **options)


def test_answers_fit_their_constraints_and_leave_others_alone(llama, tokenizer, either_sampler):
    engine, events = llama
    free = request("free", [1, 2], temperature=1)
    results, steps = generate(
        engine,
        free,
        constrained("schema", grammars.from_json_schema(SCHEMA)),
        constrained("regex", grammars.from_regex(LONG), temperature=0),
        constrained("choice", grammars.from_choices(["yes", "nö"]), top_k=2, top_p=0.5),
    )
    assert results.pop("free") == generate(engine, free)[0]["free"]
    texts = {id: tokenizer.decode(each.tokens) for id, each in results.items()}
    jsonschema.validate(json.loads(texts["schema"]), SCHEMA)
    assert re.fullmatch(LONG, texts["regex"])
    assert texts["choice"] in ("yes", "nö")
    assert {each.finish_reason for each in results.values()} == {"stop"}
    stats = [step.constraints for step in steps if step.constraints]
    assert sum(each.tokens for each in stats) == sum(len(each.tokens) for each in results.values())
    assert sum(len(each.grammar_seconds) for each in stats) == 3
    assert not of_type(events, Recompiled)


def test_a_stream_resumes_at_any_token(engine):
    first = constrained("a", grammars.from_json_schema(SCHEMA))
    whole = generate(engine, first)[0]["a"].tokens
    resumed = [replace(first, id=str(n), generated=whole[:n]) for n in range(len(whole) + 1)]
    for id, result in generate(engine, *resumed)[0].items():
        assert (result.tokens, result.finish_reason) == (whole[int(id) :], "stop")


def test_other_streams_go_on_while_a_grammar_compiles(engine, monkeypatch):
    release, matcher = threading.Event(), Compiler.matcher
    monkeypatch.setattr(Compiler, "matcher", lambda *args: release.wait(30) and matcher(*args))
    for id in ("slow", "cancelled"):
        engine.add(constrained(id, grammars.from_choices(["yes"])))
    engine.add(request("free", [1], max_tokens=3))
    assert [update.id for _ in range(3) for update in engine.step()[0]] == ["free"] * 3
    assert engine.blocked
    assert engine.load == TextLoad(0, 2, 0.0)
    engine.cancel("cancelled")
    release.set()
    assert list(generate(engine)[0]) == ["slow"]


def test_a_constraint_that_fails_ends_only_its_own_stream(engine, tokenizer, either_sampler):
    stop = tuple(tokenizer.encode("b"))
    results, steps = generate(
        engine,
        constrained("missing", "start: missing"),
        constrained("would end the text", grammars.from_choices(["abc"]), stop_tokens=stop),
        constrained("good", grammars.from_choices(["abc"])),
    )
    assert tokenizer.decode(results.pop("good").tokens) == "abc"
    for cause, result in results.items():
        assert isinstance(result.error, InvalidArgument)
        assert cause in str(result.error)
    assert sum(step.constraints.failures for step in steps if step.constraints) == 2
