"""What users stored with each release still opens, and means the same."""

import json
from pathlib import Path

import pytest
import torch

from quant import system
from quant.backends.native import build
from tests.quant.helpers import logits_of
from tests.released.write_fixtures import BACKENDS, quantized, settings_of

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def expected(release, key):
    return json.loads((release / "expected.json").read_text().replace("FOLDER", str(release)))[key]


@pytest.mark.parametrize("backend", BACKENDS)
def test_saved_modules_and_state_dicts_give_their_answers(release, backend):
    has_avx2 = "avx2" in build.runnable(system.architecture(), system.cpu_features())
    if backend in ("avx2", "onednn") and not has_avx2:
        pytest.skip("they were packed for AVX2")
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("they were packed for Triton's interpreter")
    saved = torch.load(release / f"{backend}.state.pt", weights_only=True)
    fresh = quantized(backend, seed=1)
    assert not fresh(saved["x"]).allclose(saved["y"], atol=0.01)
    fresh.load_state_dict(saved["state"])
    whole = torch.load(release / f"{backend}.module.pt", weights_only=False)
    for module in (fresh, whole):
        torch.testing.assert_close(module(saved["x"]), saved["y"], atol=1e-3, rtol=0)
    assert whole.state_dict().keys() == saved["state"].keys()


def test_a_checkpoint_gives_its_answers(release):
    logits = logits_of(release / "checkpoint", "reference")[0, :16]
    assert logits.tolist() == pytest.approx(expected(release, "logits"), abs=0.02)


def test_a_config_file_gives_its_settings(release):
    assert settings_of(release / "config.yaml") == expected(release, "settings")
