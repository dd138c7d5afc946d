"""What a user installs holds all that the checkout runs on."""

import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_source_file_and_the_protos_but_no_proto_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = (
        path for package in ("quant", "serve", "loadtest") for path in (ROOT / package).rglob("*")
    )
    sources = {str(p.relative_to(ROOT)) for p in files if p.is_file() and p.suffix != ".pyc"}
    protos = {"serve/stubs/warmserve.proto", "serve/stubs/open_inference.proto"}
    assert packed == sources | protos
    assert "quant/backends/native/csrc/simd/avx2.h" in packed
