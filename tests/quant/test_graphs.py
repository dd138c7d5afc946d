"""Warm compilation: what is compiled when, what is reported, and what stays guarded."""

import pytest
import torch
from torch import nn

from quant import events
from quant.errors import ModelError, UnwarmedShapeError
from quant.execute.graphs import GUARD_SAMPLE_PERIOD
from quant.execute.runtime import Runtime
from quant.options import LoadOptions


class Scale(nn.Module):
    def __init__(self, factor, shift):
        super().__init__()
        self.factor = factor
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, x):
        return x * self.factor + self.shift


def compiled(*modules, **options):
    seen = []
    runtime = Runtime(LoadOptions(backend="reference", **options), seen.append)
    return runtime.compile(modules, runtime.cache_for("test"), buckets=(1, 2)), runtime, seen


def of(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


def test_modules_of_one_class_with_different_constants_stay_right():
    x = torch.ones(2)
    first, second = compiled(Scale(2, 0.0))[0], compiled(Scale(3, 0.0))[0]
    chain = compiled(Scale(2, 1.0), Scale(2, 5.0), Scale(10, 0.0))[0]
    for _ in range(2):
        assert [first(x)[0], second(x)[0], chain(x)[0]] == [2, 3, 110]


class Hidden(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self._factor = factor

    def forward(self, x):
        return x * self._factor


def test_modules_that_differ_in_a_private_attribute_or_a_hook_share_no_graph():
    hooked = Hidden(2)
    hooked.register_forward_hook(lambda module, inputs, output: output + 1)
    assert compiled(Hidden(2), Hidden(3), hooked)[0](torch.ones(2)).tolist() == [13, 13]


def test_modules_that_share_their_tensors_differently_share_no_graph():
    same, apart = (nn.Sequential(Scale(1, 1.0), Scale(1, 10.0)) for _ in range(2))
    same[1].shift = same[0].shift
    assert compiled(same, apart)[0](torch.zeros(1)).tolist() == [13]


def test_a_new_shape_is_reported_once_with_its_failed_guard():
    graphs, runtime, seen = compiled(Scale(2, 0.0), Scale(3, 0.0))
    graphs(torch.ones(1))
    runtime.mark_ready()
    for _ in range(2):
        graphs(torch.ones(1))
        assert graphs(torch.ones(4)).tolist() == [6] * 4
    [event] = of(events.Recompiled, seen)
    assert (event.reason, event.shape) == ("new_shape", "float32[4]")
    assert "expected 1, actual 4" in event.guard
    assert event.seconds > 0
    assert of(events.Unwarmed, seen) == [events.Unwarmed("compile", "float32[4]")]


@pytest.mark.parametrize(
    ("x", "reason"), [(torch.ones(2).double(), "dtype"), (torch.ones(4)[::2], "stride")]
)
def test_guards_on_inputs_are_kept(x, reason):
    graphs, runtime, seen = compiled(Scale(2, 0.0))
    graphs(torch.ones(2))
    runtime.mark_ready()
    assert graphs(x).dtype == x.dtype
    assert [event.reason for event in of(events.Recompiled, seen)] == [reason]


def test_a_change_of_torchs_state_is_reported():
    graphs, runtime, seen = compiled(Scale(2, 0.0))
    graphs(torch.ones(2))
    runtime.mark_ready()
    with torch.autocast("cpu"):
        graphs(torch.ones(2))
    assert [event.reason for event in of(events.Recompiled, seen)] == ["global_state"]


def test_more_shapes_than_torchs_own_limit_compile():
    graphs, runtime, seen = compiled(Scale(2, 0.0))
    runtime.mark_ready()
    for size in range(1, 41):
        graphs(torch.ones(size))
    assert [event.reason for event in of(events.Recompiled, seen)] == ["first_call"] + 39 * [
        "new_shape"
    ]


def test_an_unwarmed_shape_can_run_eagerly_or_be_refused():
    graphs, runtime, seen = compiled(Scale(2, 1.0), on_unwarmed="eager")
    runtime.mark_ready()
    assert graphs(torch.ones(1)).tolist() == [3]
    assert seen == [events.Unwarmed("eager", "float32[1]")]

    graphs, runtime, seen = compiled(Scale(2, 1.0), on_unwarmed="refuse")
    runtime.mark_ready()
    with pytest.raises(UnwarmedShapeError, match=r"float32\[1\]"):
        graphs(torch.ones(1))
    assert seen == [events.Unwarmed("refuse", "float32[1]")]


def test_guard_time_is_sampled():
    graphs, _, seen = compiled(Scale(2, 0.0))
    for _ in range(1 + 2 * GUARD_SAMPLE_PERIOD):
        graphs(torch.ones(1))
    assert [event.seconds > 0 for event in of(events.GuardsTimed, seen)] == [True, True]


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_graph_break_names_the_line():
    with pytest.raises(ModelError, match=r"test_graphs.py:\d+ \(return x if x.sum\(\) > 0"):
        compiled(Branching())[0](torch.ones(2))
