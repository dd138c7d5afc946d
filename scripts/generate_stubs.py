"""Generates serve/stubs/ from proto/. With --check, only says whether they are current."""

import argparse
import sys
import sysconfig
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "serve/stubs"


def generate() -> dict[str, str]:
    """The text of each stub, by file name."""
    plugins = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as out:
        arguments = [
            # Mapping proto/ onto the package makes the generated imports right.
            f"--proto_path={PACKAGE}={ROOT / 'proto'}",
            f"--plugin={plugins / 'protoc-gen-mypy'}",
            f"--plugin={plugins / 'protoc-gen-mypy_grpc'}",
            f"--python_out={out}",
            f"--grpc_python_out={out}",
            f"--mypy_out=quiet:{out}",
            f"--mypy_grpc_out=quiet:{out}",
            *(f"{PACKAGE}/{source.name}" for source in sorted(ROOT.glob("proto/*.proto"))),
        ]
        if protoc.main(["protoc", *arguments]) != 0:
            sys.exit("protoc failed")
        return {stub.name: _adapted(stub) for stub in Path(out, PACKAGE).iterdir()}


def _adapted(stub: Path) -> str:
    if stub.suffix == ".pyi":  # Their `type: ignore` comments cover several versions of gRPC.
        return f"# mypy: no-warn-unused-ignores\n{stub.read_text()}"
    return stub.read_text().replace(
        "DESCRIPTOR = _descriptor_pool.Default().",
        "from serve.stubs import POOL as _POOL\nDESCRIPTOR = _POOL.",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check

    wanted = generate()
    present = {stub.name: stub.read_text() for stub in (ROOT / PACKAGE).glob("*_pb2*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"Out of date in {PACKAGE}: {', '.join(stale)}. Run scripts/generate_stubs.py.")
    for name in stale:
        if name in wanted:
            (ROOT / PACKAGE / name).write_text(wanted[name])
        else:
            (ROOT / PACKAGE / name).unlink()


if __name__ == "__main__":
    main()
