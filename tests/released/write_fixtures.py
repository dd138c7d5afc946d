"""Writes what users store, as the release that is on PYTHONPATH writes it.

    PYTHONPATH=CHECKOUT python tests/released/write_fixtures.py tests/released/COMMIT

The files of a release are never written again: test_released.py holds that they still open.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TRITON_INTERPRET", "1")

import torch
from torch import nn

from quant.backends.choose import open_backend
from quant.backends.native.backend import NativeBackend
from quant.backends.onednn import OnednnBackend, operands_for
from quant.modules.convert import convert
from quant.options import default_cache_dir
from quant.sources.source import Source
from quant.tools.quantize import write_checkpoint
from serve.config import read_config
from tests import tiny
from tests.quant.helpers import logits_of

SCHEMES = ("w8a8", "w4a8", "w8")
BACKENDS = ("plain", "avx2", "onednn", "reference", "triton")


def quantized(name, seed=0):
    """A module that has each scheme, and each kind of part that `quant.quantize` changes."""
    if name in ("plain", "avx2"):
        backend = NativeBackend(default_cache_dir(), name)
    elif name == "onednn":
        backend = OnednnBackend(operands_for("x86_64", frozenset({"avx2"})))
    else:
        backend = open_backend(name, default_cache_dir())
    torch.manual_seed(seed)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    module = nn.Sequential(nn.TransformerEncoder(layer, 1), nn.Linear(8, 8), nn.Linear(8, 4))
    for part, scheme in zip(module, SCHEMES, strict=True):
        convert(part, scheme, (), backend)
    return module.eval()


def settings_of(config):
    """Those that the file sets."""
    read = read_config(file=config, environment={})
    return [
        each.model_dump(mode="json", exclude_unset=True) for each in (read.server, *read.models)
    ]


def main(out):
    x = torch.arange(24.0).sin().view(1, 3, 8)
    for name in BACKENDS:
        module = quantized(name)
        torch.save(module, out / f"{name}.module.pt")
        torch.save({"state": module.state_dict(), "x": x, "y": module(x)}, out / f"{name}.state.pt")
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"hidden_size": 32, "intermediate_size": 40, "head_dim": 8}
        source = Source.open(tiny.decoder(scratch, tie_word_embeddings=True, **sizes))
        write_checkpoint(source, out / "checkpoint", "w4a8", skip=["blocks.1.out"])
    manifest = out / "checkpoint" / "warmserve.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"original": "llama"}))
    expected = {
        "logits": logits_of(out / "checkpoint", "reference")[0, :16].tolist(),
        "settings": settings_of(out / "config.yaml"),
    }
    (out / "expected.json").write_text(json.dumps(expected).replace(str(out), "FOLDER") + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
