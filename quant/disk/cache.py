"""One model's place in the disk cache.

models/<weights and settings>/<machine and code>/
    stamp.json   what the second name stands for
    layers/      packed layers, which `native` replicas map and so share
    graphs/      Inductor's cache
"""

import hashlib
import json
import logging
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant import system
from quant.disk.sealed import MappedFile, SealedFolder, write, write_for_mapping
from quant.errors import QuantError

log = logging.getLogger(__name__)


class ModelCache:
    def __init__(self, cache_dir: Path, identity: Any) -> None:
        """`identity` is JSON that changes whenever the model's packed weights would."""
        stamp = _stamp()
        folder = cache_dir / "models" / _digest(identity) / _digest(stamp)
        self.layers, self.graphs = SealedFolder(folder / "layers"), SealedFolder(folder / "graphs")
        self.mapped_layers: MappedFile | None = None
        # Said first, as a read-only cache that lacks the entry ends at the lock.
        if not os.path.exists(folder):  # noqa: PTH110
            _explain_misfits(folder.parent, stamp)
        with self.graphs.locked():
            self.graphs.verify()
            if not (folder / "stamp.json").exists():
                write(folder / "stamp.json", json.dumps(stamp).encode())

    def packed_layers(self, make: Callable[[], Iterable[tuple[str, Tensor]]]) -> dict[str, Tensor]:
        """Each layer's bytes, mapped from the cache. `make` gives them if they are not there.

        They share one file, so that huge pages can map even small layers. That is worth a quarter
        of the speed of decoding.
        """
        data, index = self.layers.path / "data", self.layers.path / "sizes.json"
        with self.layers.locked():
            self.layers.verify()
            if not index.exists():
                sizes = {}

                def pieces() -> Iterator[memoryview]:
                    for name, packed in make():
                        sizes[name] = len(packed)
                        yield packed.numpy().data

                write_for_mapping(data, pieces())
                write(index, json.dumps(sizes).encode())
                self.layers.seal()
            sizes = json.loads(index.read_bytes())
            self.mapped_layers = self.layers.map(data.name)
        whole = torch.frombuffer(self.mapped_layers.content, dtype=torch.uint8)
        return dict(zip(sizes, whole.split(list(sizes.values())), strict=True))


def content_digests(files: Iterable[Path], cache_dir: Path) -> list[str]:
    """A digest of each file's bytes, so that a model is known wherever it is copied. It is
    remembered while the file stays as it is, because hashing a large model takes a while."""
    digests = []
    for file in files:
        status = file.stat()
        seen_as = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        note = cache_dir / "digests" / _digest([str(file), seen_as])
        # A note holds a digest and its checksum, or a damaged one would condemn a sound file.
        noted = note.read_bytes() if note.exists() else b""
        digest = noted[:32]
        if noted[32:] != hashlib.sha256(digest).digest():
            with file.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").digest()
            with suppress(QuantError):  # A read-only cache does without the note.
                write(note, digest + hashlib.sha256(digest).digest())
        digests.append(digest.hex())
    return digests


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


@cache
def _stamp() -> dict[str, str]:
    code = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.suffix in (".py", ".cpp", ".h"):
            code.update(file.read_bytes())
    return {
        "CPU": " ".join([system.architecture(), *sorted(system.cpu_features())]),
        "torch": str(torch.__version__),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "warmserve code": code.hexdigest()[:12],
    }


def _explain_misfits(folder: Path, stamp: dict[str, str]) -> None:
    """Says why none of this model's existing entries is used."""
    reasons = []
    for path in folder.glob("*/stamp.json"):
        try:
            other = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            continue
        differences = []
        for key, value in stamp.items():
            here, there = set(value.split()), set(str(other.get(key)).split())
            if here != there:
                only = [
                    " ".join(sorted(side)) or "nothing" for side in (there - here, here - there)
                ]
                differences.append(f"another {key} (only there: {only[0]}; only here: {only[1]})")
        reasons.append(differences)
    if reasons:
        closest = min(reasons, key=len)
        log.warning(
            "This model's cache was made for %s, so it is built anew", " and ".join(closest)
        )
