"""An embedded Ray's folder, put back when a cleaner of TMPDIR takes it.

Ray's running processes do not miss it. But a new worker needs the sockets and the files there, so
without them no replica could be replaced.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from serve.errors import Unavailable

_ATTEMPTS = 3  # The cleaner may still be at work.


class NodeFolder:
    """Remembers what `root` holds now, but for Ray's logs."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._failures = 0
        self._makers: dict[Path, Callable[[], object]] = {root: partial(root.mkdir, 0o700)}
        for path in sorted(root.rglob("*")):  # Folders come before what they hold.
            # Each Ray worker that starts deletes `session_latest`, and links it again.
            with suppress(FileNotFoundError):
                self._remember(path)

    def _remember(self, path: Path) -> None:
        if path.is_symlink():
            self._makers[path] = partial(path.symlink_to, path.readlink())
        elif path.is_dir():
            self._makers[path] = path.mkdir
        elif path.is_socket():
            self._makers[path] = partial(_relink, path, _hold(path))
        elif path.is_file() and "logs" not in path.relative_to(self._root).parts:
            self._makers[path] = partial(path.write_bytes, path.read_bytes())

    def restore(self) -> None:
        """Put back whatever is missing. Raises Unavailable if that goes on failing."""
        try:
            for path, make in self._makers.items():
                if not os.path.lexists(path):
                    make()
                # Once it was gone, anyone could take its name.
                if path == self._root and path.lstat().st_uid != os.geteuid():
                    raise PermissionError("another user has taken its name")
            self._failures = 0
        except OSError as error:
            self._failures += 1
            if self._failures >= _ATTEMPTS or isinstance(error, PermissionError):
                raise Unavailable(
                    f"its folder {self._root} was deleted, and cannot be put back ({error})"
                ) from error


def _hold(socket: Path) -> Path | None:
    """A path that leads to this socket even after its own is unlinked. Only Linux has one."""
    if sys.platform != "linux":
        return None
    return Path(f"/proc/{os.getpid()}/fd/{os.open(socket, os.O_PATH)}")


def _relink(socket: Path, held: Path | None) -> None:
    if held is None:
        raise FileNotFoundError(f"{socket} was deleted")
    socket.symlink_to(held)
