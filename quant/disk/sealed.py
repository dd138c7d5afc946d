"""A cache folder that processes share, and that notices damage."""

import hashlib
import json
import logging
import mmap
import os
import shutil
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from quant.errors import QuantError
from quant.options import private_temp_dir

log = logging.getLogger(__name__)

_LINKED_BYTES = 1 << 20  # An overlay links files of this size, and copies smaller ones.
_CHECKSUM_SHARE = 0.01  # Of its time, the most that a process spends on doubts about a mapped file.


class SealedFolder:
    """Files, and a manifest of their checksums. Hold `locked()` to verify, write or seal.

    Files are only ever added or unlinked, so a process that has mapped one keeps it whole.

    A folder that cannot be written, such as an image's, is used through an overlay in TMPDIR,
    because Inductor takes locks even to read. `path` is then the overlay's.
    """

    def __init__(self, path: Path) -> None:
        self._lower: Path | None = None
        if os.path.isdir(path) and not os.access(path, os.W_OK):  # noqa: PTH112
            self._lower, path = path, _overlay_of(path)
        self.path = path
        self._manifest = _manifest_of(path)
        self._lock = FileLock(path.with_name(f"{path.name}.lock"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            raise _unwritable(self.path, error) from error
        try:
            if self._lower and not self._manifest.exists():
                self._fill_from(self._lower)
            yield
        finally:
            self._lock.release()

    def verify(self) -> None:
        """Drops what an interrupted writer left, and everything if a sealed file has changed."""
        sealed, present = _sealed(self.path), self._files()
        for name, checksum in sealed.items():
            if name not in present or _checksum(self.path / name) != checksum:
                log.warning("%s is damaged or gone, so its cache is rebuilt", self.path / name)
                self._manifest.unlink()
                shutil.rmtree(self.path)
                self.path.mkdir()
                return
        for name in present - sealed.keys():
            (self.path / name).unlink()

    def seal(self, changing: bool = False) -> None:
        """Records the new files. With `changing`, the writer may have replaced old ones too."""
        before = _sealed(self.path)
        kept = {} if changing else before
        now = {name: kept.get(name) or _checksum(self.path / name) for name in self._files()}
        if now != before:
            draft = self._manifest.with_suffix(".draft")
            write(draft, json.dumps(now).encode())
            draft.replace(self._manifest)

    def map(self, name: str) -> "MappedFile":
        """A sealed file, after `verify` or `seal`."""
        return MappedFile(self.path / name, _sealed(self.path)[name])

    def _fill_from(self, lower: Path) -> None:
        """Takes over what `lower` has sealed. `verify` then finds any file that is missing."""
        sealed = _sealed(lower)
        for name in sealed:
            original, copy = lower.absolute() / name, self.path / name
            with suppress(OSError):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                if original.stat().st_size >= _LINKED_BYTES:
                    copy.symlink_to(original)
                else:
                    shutil.copyfile(original, copy)
        write(self._manifest, json.dumps(sealed).encode())

    def _files(self) -> set[str]:
        files = (path for path in self.path.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {str(path.relative_to(self.path)) for path in files}


class MappedFile:
    """Whoever writes to the file in place changes `content` too, under the feet of its users."""

    def __init__(self, path: Path, checksum: int) -> None:
        self.path = path
        self.content = mapped(path)
        self._checksum = checksum
        self._descriptor = os.open(path, os.O_RDONLY)  # The path may come to name another file.
        weakref.finalize(self, os.close, self._descriptor)
        self._written_at = os.fstat(self._descriptor).st_mtime_ns
        self._doubt_after = 0.0

    def is_intact(self, in_doubt: bool = False) -> bool:
        """Costs one fstat, unless the file was written to. With `in_doubt` it is read now and
        then even so, as a failing disk leaves the time stamp alone."""
        status, start = os.fstat(self._descriptor), time.monotonic()
        if status.st_size != len(self.content):
            return False
        if status.st_mtime_ns == self._written_at and not (in_doubt and start > self._doubt_after):
            return True
        if zlib.crc32(self.content) != self._checksum:
            return False
        self._written_at = status.st_mtime_ns
        self._doubt_after = start + (time.monotonic() - start) / _CHECKSUM_SHARE
        return True


def _manifest_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.json")


def _sealed(folder: Path) -> dict[str, int]:
    try:
        return dict(json.loads(_manifest_of(folder).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _overlay_of(folder: Path) -> Path:
    """Named for the folder's content too, so that a new image does not meet an old overlay."""
    key = hashlib.sha256(repr((folder.absolute(), _sealed(folder))).encode()).hexdigest()[:16]
    return private_temp_dir() / "overlays" / key


def write(path: Path, content: bytes | memoryview) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise _unwritable(path.parent, error) from error


def write_for_mapping(path: Path, pieces: Iterable[memoryview]) -> None:
    """Leaves none of the file in the page cache, so that `mapped` reads it into huge pages."""
    try:
        with path.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        raise _unwritable(path.parent, error) from error


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        # Copy-on-write, because torch has no read-only tensors. Nothing writes to it.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _unwritable(path: Path, error: OSError) -> QuantError:
    return QuantError(
        f"The cache at {path} cannot be written ({error.strerror}). "
        "Point --cache-dir at a writable folder with room."
    )


def _checksum(path: Path) -> int:
    if not path.stat().st_size:
        return 0
    with mapped(path) as content:
        return zlib.crc32(content)
