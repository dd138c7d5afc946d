import numpy as np
import pytest
import torch

from quant.errors import ModelError
from quant.events import Padded, Recompiled
from serve.engines.cards import Card, Infer, TensorInput, TensorSpec
from serve.engines.encode.module import ModuleModel
from serve.errors import InvalidArgument, ServeError
from tests.serve.engines.helpers import Scorer, of_type, warmed

SCORER = {
    "factory": "tests.serve.engines.helpers:Scorer",
    "factory_args": {"width": 64},
    "inputs": [{"shape": [], "dtype": "int64"}, {"shape": [64]}],
    "buckets": [4],
    "backend": "native",
}


@pytest.fixture(scope="module")
def scorer(cache_dir):
    return warmed(cache_dir, **SCORER, max_batch=6)


def rows(*ids):
    return [(np.array(each), np.full(64, each / 10, np.float32)) for each in ids]


def test_a_hosted_module_answers_as_the_float_one_does(scorer):
    engine, events = scorer
    assert engine.card == Card(
        inputs=(TensorInput((TensorSpec((), "int64"), TensorSpec((64,), "float32"))),),
        tasks=(Infer((TensorSpec((3,), "float32"), TensorSpec((), "int64"))),),
        max_batch=6,
    )
    events.clear()
    batch = rows(*range(6))
    scores, best = map(np.stack, zip(*engine.run(batch), strict=True))
    assert of_type(events, Padded, Recompiled) == [Padded(2)]

    torch.manual_seed(0)
    expected, _ = Scorer(64)(*(torch.tensor(np.stack(each)) for each in zip(*batch, strict=True)))
    np.testing.assert_allclose(scores, expected.detach(), atol=0.05)
    assert np.array_equal(best, scores.argmax(1))


def test_a_row_that_breaks_the_module_fails_alone_and_leaves_no_trace(scorer):
    engine, events = scorer
    good = engine.run(rows(1, 2, 3))
    first, bad, second, third = engine.run(rows(1, 99, 2, 3))
    assert isinstance(bad, InvalidArgument)
    assert "failed on this input" in str(bad)
    np.testing.assert_equal([first, second, third], good)
    engine.run(rows(99, 99, 99, 99))
    np.testing.assert_equal(engine.run(rows(1)), good[:1])
    assert not of_type(events, Recompiled)


def test_no_row_is_blamed_when_the_module_fails_on_anything(scorer, monkeypatch):
    engine, _ = scorer
    monkeypatch.setattr(ModuleModel, "forward", lambda *inputs: 1 / 0)
    results = engine.run(rows(1, 2))
    assert [type(result) for result in results] == [ServeError] * 2
    assert "ZeroDivisionError" in str(results[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"factory": "nowhere.at.all:make"}, "cannot import the factory.*PYTHONPATH"),
        ({"factory": "builtins:dict"}, "returned a dict"),
        ({"factory_args": {"depth": 1}}, "depth.*factory_args"),
        ({"inputs": []}, "needs its inputs"),
        ({"inputs": [{"shape": [4], "dtype": "FP32"}]}, "'FP32'; use one of"),
        ({"inputs": [{"shape": [4]}]}, r"failed on zeros of float32 \[4, 4\]"),
        (
            {
                "factory": "tests.serve.engines.helpers:Total",
                "factory_args": {},
                "inputs": [{"shape": [5]}],
            },
            "batch as its first dimension",
        ),
    ],
)
def test_a_wrong_setting_is_refused_in_one_line(cache_dir, change, message):
    with pytest.raises(ModelError, match=message) as raised:
        warmed(cache_dir, **SCORER | {"backend": "reference"} | change)
    assert "\n" not in str(raised.value)
