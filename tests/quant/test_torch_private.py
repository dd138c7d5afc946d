"""Fails when a private API that we rely on moves, or when one is used in a second module."""

import importlib.util
import re
from pathlib import Path

import torch

from quant import torch_private
from serve.cluster.replica import watchdog

ROOT = Path(__file__).parents[2]


def test_only_one_module_reaches_into_torch():
    private = re.compile(r"(import|from) torch\._|[^`\"]torch\._(dynamo|inductor|C)\b")
    files = [
        path
        for package in ("quant", "serve", "loadtest")
        for path in (ROOT / package).rglob("*.py")
    ]
    assert [path.name for path in files if private.search(path.read_text())] == ["torch_private.py"]


def test_inductor_knows_our_options():
    assert set(torch_private.INDUCTOR_OPTIONS) <= set(torch._inductor.list_options())


def test_records_and_guards_are_where_we_look():
    kept = []

    def scaled_for_this_test(factor, inputs):
        return inputs[0] * factor

    def keep(entries):
        answers = torch_private.guards_on("inputs", entries)
        kept.extend(entry.name for entry, answer in zip(entries, answers, strict=True) if answer)
        return answers

    options = {"guard_filter_fn": keep}
    compiled = torch.compile(scaled_for_this_test, backend="eager", dynamic=False, options=options)
    code = scaled_for_this_test.__code__
    compiled(2, (torch.ones(1),))
    assert torch_private.last_compile(code).failed_guard is None
    compiled(2, (torch.ones(3),))
    record = torch_private.last_compile(code)
    assert record.seconds > 0
    assert "size mismatch" in record.failed_guard
    assert "inputs[0]" in kept
    assert "factor" not in kept
    assert torch_private.guard_seconds(code, {"factor": 2, "inputs": (torch.ones(1),)}) > 0


def test_the_modules_by_which_the_watchdog_knows_a_compile_exist():
    assert all(importlib.util.find_spec(name) for name in watchdog._COMPILERS)
