"""oneDNN's own log of primitive creation, as events.

oneDNN offers no callback: it prints each look-up in its primitive cache with `printf`. So C's
`stdout` stream is pointed at an unnamed file, which is read and parsed later. Unlike a pipe, a
file never fills, so oneDNN never waits for a reader that is itself waiting for the GIL. File
descriptor 1 is left alone, and with it Python's output and that of child processes. Whatever
else native code prints is passed on.
"""

import atexit
import ctypes
import logging
import os
import re
import sys
import tempfile
import threading
from dataclasses import dataclass

import torch

from quant.events import Emit, OnednnHits, OnednnMiss, Phase, SlowFallback

logger = logging.getLogger(__name__)

# The cache's capacity is only a bound, so it is generous: a transformer needs about a dozen
# primitives a bucket, and a large convolutional network a few hundred.
PRIMITIVES_PER_BUCKET = 1024
_POLL_SECONDS = 0.5
_MAX_SPOOL_BYTES = 4 << 20

_LINE = re.compile(rb"onednn_verbose,([^\n]*)\n")
_HIT = b"\nonednn_verbose,v1,primitive,create:cache_hit,"


class OnednnLog:
    """Emits the `Onednn*` and `SlowFallback` events of this process. Make at most one.

    Make it before oneDNN first runs, which is when oneDNN reads its settings. Events begin with
    `start`, and belong to warm-up until `mark_ready`.
    """

    def __init__(self, emit: Emit, num_buckets: int) -> None:
        self._emit = emit
        self._phase: Phase = "warmup"
        self._fallbacks = FallbackDetector()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._spool = _StdoutSpool()
        chosen = os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "")
        capacity = max(num_buckets * PRIMITIVES_PER_BUCKET, int(chosen) if chosen.isdigit() else 0)
        os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = str(capacity)
        os.environ["ONEDNN_VERBOSE"] = "profile_create"
        atexit.register(self._close)

    def start(self) -> None:
        """Skip the log so far, which is no model's doing, and check that oneDNN writes one."""
        if torch.backends.mkldnn.is_available():
            torch.ones(2, 2).to_mkldnn().to_dense()
            if not self._split(self._spool.read()):
                logger.warning("oneDNN ran before its log was on, so its misses are not counted")
        # oneDNN has read this by now. A child process would print its log on the terminal.
        os.environ.pop("ONEDNN_VERBOSE", None)
        threading.Thread(target=self._poll, name="onednn-log", daemon=True).start()

    def mark_ready(self) -> None:
        """All that oneDNN has logged so far was warm-up, and all that follows is serving."""
        with self._lock:
            self._drain()
            self._phase = "serving"

    def drain(self) -> None:
        """Emit all that has been logged, now. A thread also does so twice a second."""
        with self._lock:
            self._drain()

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self.drain()

    def _close(self) -> None:
        self._closed.set()
        with self._lock:
            self._split(self._spool.read() + self._spool.read())

    def _drain(self) -> None:
        if not (text := self._spool.read()):
            return
        # A warm model logs nothing but hits, hundreds a step: count them without parsing.
        hits = (b"\n" + text).count(_HIT)
        if hits != text.count(b"\n") or not text.endswith(b"\n"):
            creations = [each for line in self._split(text) if (each := Creation.parse(line))]
            hits = sum(creation.hit for creation in creations)
            for creation in creations:
                self._report(creation)
        if hits:
            self._emit(OnednnHits(hits))

    def _report(self, creation: "Creation") -> None:
        if creation.hit:
            return
        primitive, impl, phase = creation.primitive, creation.impl, self._phase
        self._emit(OnednnMiss(phase, primitive, impl, creation.seconds, creation.shape))
        if fallback := self._fallbacks.judge(creation, phase):
            self._emit(fallback)

    def _split(self, text: bytes) -> list[str]:
        """Return oneDNN's lines, and pass the rest on to the real standard output."""
        pieces = _LINE.split(text)
        self._spool.pass_on(b"".join(pieces[::2]))
        return [line.decode(errors="replace") for line in pieces[1::2]]


@dataclass(frozen=True)
class Creation:
    """One look-up in the primitive cache."""

    hit: bool
    primitive: str
    impl: str
    tensors: str
    shape: str
    seconds: float

    @classmethod
    def parse(cls, line: str) -> "Creation | None":
        """None for the log's other lines, such as its header."""
        rest = line.partition("primitive,create:")[2]
        try:
            result, _, primitive, impl, _, tensors, *_, shape, milliseconds = rest.split(",")
            seconds = float(milliseconds) / 1000
        except ValueError:
            return None
        # A kernel_cache_hit or persistent_cache_hit still had to build the primitive.
        return cls(result == "cache_hit", primitive, impl, tensors, shape, seconds)

    @property
    def layer(self) -> tuple[str, ...]:
        """What stays the same when one layer runs at another batch size."""
        weight_type = re.search(r"wei\w*:(\w+)", self.tensors)
        # A matmul reads "16x64:64x32", and a convolution "mb16_ic3oc8_...".
        sizes = re.sub(r"^[\dx]+|mb\d+", "", self.shape)
        return self.primitive, weight_type[1] if weight_type else "", sizes


class FallbackDetector:
    """Judges kernels by their names, since the log times their creation but not their runs."""

    _INSTRUCTION_SETS = ("sse41", "avx", "avx2", "avx512", "amx")  # Slowest first.

    def __init__(self) -> None:
        self._slowest_warmed: dict[tuple[str, ...], str] = {}
        self._reported: set[tuple[str, str]] = set()

    def judge(self, miss: Creation, phase: Phase) -> SlowFallback | None:
        """The warning that a miss deserves. Each kernel gets one at most."""
        primitive, impl = miss.primitive, miss.impl
        if primitive == "reorder":  # A copy between layouts, mostly of weights and done once.
            return None
        warmed = self._slowest_warmed.get(miss.layer)
        slower = warmed is not None and self._slower(impl, warmed)
        if phase == "warmup" and (warmed is None or slower):
            self._slowest_warmed[miss.layer] = impl
        if self._family(impl) == 0:
            cause = f"its reference kernel {impl}"
            remedy = "try another --backend or --scheme"
        elif phase == "serving" and slower:
            cause = f"{impl}, which is slower than warm-up's {warmed},"
            remedy = "change the buckets, or try another --backend"
        else:
            return None
        if (primitive, impl) in self._reported:
            return None
        self._reported.add((primitive, impl))
        message = f"oneDNN chose {cause} for the {primitive} {miss.shape}; {remedy}"
        return SlowFallback(primitive, impl, message)

    @staticmethod
    def _family(impl: str) -> int:
        """0 for plain loops, 1 for a generic GEMM, 2 for a kernel made for the problem."""
        words = re.split(r"[:_+]", impl)
        if "ref" in words:
            return 0
        return 1 if "acl" not in words and ("gemm" in words or "simple" in words) else 2

    @classmethod
    def _slower(cls, impl: str, other: str) -> bool:
        if cls._family(impl) != cls._family(other):
            return cls._family(impl) < cls._family(other)
        ours, theirs = (
            [rank for rank, name in enumerate(cls._INSTRUCTION_SETS) if name in each]
            for each in (impl.replace("avx10", "avx512"), other.replace("avx10", "avx512"))
        )
        return bool(ours and theirs) and ours[-1] < theirs[-1]


class _StdoutSpool:
    """Diverts C's `stdout` to an unnamed file for the rest of the process's life."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.fdopen.restype = ctypes.c_void_p
        self._descriptor = self._new_file()
        self._offset = 0
        self._unfinished = b""
        self._stream = ctypes.c_void_p(self._libc.fdopen(self._descriptor, b"a"))
        # glibc and macOS both document `stdout` as a variable that a program may assign.
        name = "__stdoutp" if sys.platform == "darwin" else "stdout"
        stdout = ctypes.c_void_p.in_dll(self._libc, name)
        self._original = ctypes.c_void_p(stdout.value)
        self._libc.fflush(self._original)
        stdout.value = self._stream.value

    def read(self) -> bytes:
        """What was printed since the last call. An unfinished line waits one call for its end."""
        new = self._read_from(self._descriptor)
        if self._offset > _MAX_SPOOL_BYTES:
            new += self._replace_file()
        text = self._unfinished + new
        end = text.rfind(b"\n") + 1 if new else len(text)
        self._unfinished = text[end:]
        return text[:end]

    def pass_on(self, text: bytes) -> None:
        if text:
            size = ctypes.c_size_t
            self._libc.fwrite(text, size(1), size(len(text)), self._original)
            self._libc.fflush(self._original)

    def _read_from(self, descriptor: int) -> bytes:
        self._libc.fflush(self._stream)  # This also waits for any `printf` that is under way.
        size = os.fstat(descriptor).st_size - self._offset
        text = os.pread(descriptor, size, self._offset) if size else b""
        self._offset += len(text)
        return text

    def _replace_file(self) -> bytes:
        """Start an empty file, and return the old one's last bytes. Truncating could lose some."""
        old, new = os.dup(self._descriptor), self._new_file()
        os.dup2(new, self._descriptor, inheritable=False)
        rest = self._read_from(old)
        self._offset = 0
        os.close(old)
        os.close(new)
        return rest

    @staticmethod
    def _new_file() -> int:
        if hasattr(os, "memfd_create"):
            return os.memfd_create("onednn-log")
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
