import pytest

from quant import system
from serve.cluster.messages import ReplicaSpec
from serve.cluster.replica.actor import settings_of
from serve.settings import ModelSettings


@pytest.mark.parametrize(
    ("reserved", "options", "device", "warns"),
    [
        (True, {}, "auto", False),
        (False, {}, "cpu", True),
        (False, {"backend": "native"}, "cpu", False),
        (False, {"gpus": 0}, "cpu", False),
        (False, {"gpus": 0, "device": "cuda"}, "cuda", False),
    ],
)
def test_a_replica_beside_a_gpu_never_takes_the_cpu_unasked_and_in_silence(
    tmp_path, monkeypatch, caplog, reserved, options, device, warns
):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(system, "_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    settings = ModelSettings(name="m", source="m", **options)
    assert settings_of(ReplicaSpec("m-1", 1, settings, None, 1, reserved)).device == device
    assert ("Ray lists none" in caplog.text) == warns
