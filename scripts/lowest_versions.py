"""Prints pip constraints that hold each direct dependency at the lowest version that we allow."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# These stay at the versions of constraints.txt: an older torch comes as gigabytes of CUDA
# libraries, and triton goes with it.
PINNED = ("torch", "triton")


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    for requirement in project["dependencies"] + project["optional-dependencies"]["tracing"]:
        floor = re.match(r"([\w-]+)>=([\d.]+)", requirement)
        if floor is None:
            sys.exit(f"{requirement} needs a lowest version, as NAME>=VERSION")
        name, version = floor.groups()
        if name in PINNED:
            print(next(pin for pin in pins if pin.startswith(f"{name}==")))
        else:
            print(f"{name}=={version}")


if __name__ == "__main__":
    main()
