"""The replica actor: one engine on a compute thread of its own.

Ray calls its methods on a pool of threads, which costs less for each call than an event loop. A
frontend on the same machine calls them through `shortcut`. Large arguments and replies are bytes,
which Ray passes as they are.
"""

import gc
import logging
import os
import pickle
import sys
import threading
import time
import traceback
from dataclasses import replace

import ray

from quant.errors import QuantError
from quant.options import default_cache_dir
from quant.system import throttled_seconds
from serve.cluster import shortcut
from serve.cluster.hosting import host_engine
from serve.cluster.journal import Journal, drain
from serve.cluster.messages import Description, ReplicaSpec, Reply, Report
from serve.cluster.status import KINDS, ReplicaStatus
from serve.cluster.workers import BatchWorker, TextWorker
from serve.errors import ServeError

log = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
# A frontend has at most two calls waiting in a replica, and a few more that return at once.
MAX_CALLS = 192

_COMPILERS = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch._inductor.codecache",
    "triton.compiler.compiler",
    "quant.sealed",  # Waiting for another replica's compile.
)


class Replica:
    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec = spec
        self._journal = Journal(
            spec.settings.name,
            ReplicaStatus(
                spec.id,
                spec.version,
                state="loading",
                pid=os.getpid(),
                node=ray.util.get_node_ip_address(),
                node_id=ray.get_runtime_context().get_node_id(),
            ),
        )
        logging.getLogger().addHandler(self._journal)
        for package in ("quant", "serve"):
            logging.getLogger(package).setLevel(logging.INFO)
        self._description: Description | None = None
        self._worker: BatchWorker | TextWorker | None = None
        self._replied_at = 0.0
        self._compiling_at = 0.0
        self._socket_address = shortcut.listen(self)
        self._thread = threading.Thread(target=self._compute, name="compute", daemon=True)
        self._thread.start()

    # Called by frontends, once the replica is ready.

    def ping(self) -> str | None:
        """Answers with the address for `Shortcut.open`."""
        return self._socket_address

    def run(self, key: str, rows: bytes) -> bytes:
        assert isinstance(self._worker, BatchWorker)
        return self._reply(self._worker.run(key, pickle.loads(rows)))

    def drop(self, key: str, rows: range) -> None:
        assert isinstance(self._worker, BatchWorker)
        self._worker.drop(key, rows)

    def submit(self, session: str, changes: bytes) -> None:
        assert isinstance(self._worker, TextWorker)
        self._worker.submit(session, *pickle.loads(changes))

    def poll(self, session: str) -> bytes:
        assert isinstance(self._worker, TextWorker)
        return self._reply(self._worker.poll(session))

    # Called by the controller.

    def describe(self) -> Description | None:
        return self._description

    def report(self, seen: int) -> Report:
        """Returns when there is news after the report numbered `seen`, or else after a second."""
        journal = self._journal
        serial = journal.wait(seen, REPORT_SECONDS)
        error = journal.error or self._hang()
        status = replace(journal.status, throttled_seconds=throttled_seconds())
        worker = self._worker
        if isinstance(worker, TextWorker):
            worker.expire()
            status = replace(status, load=worker.load)
        # Under load, events leave with the replies. So a client that has its answer finds the
        # recompile that delayed it in the metrics of the same frontend.
        idle = worker is None or (
            worker.busy_since is None
            and not worker.backlog
            and time.monotonic() - self._replied_at > REPORT_SECONDS / 2
        )
        events = drain(journal.events) if idle or error else []
        return Report(serial, status, events, journal.take_lines(), error)

    def _reply(self, body: object) -> bytes:
        assert self._worker is not None
        self._replied_at = time.monotonic()
        reply = Reply(body, drain(self._journal.events), self._worker.backlog)
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)

    def _compute(self) -> None:
        try:
            self._worker = self._start()
            self._journal.update(state="ready")
            self._worker.serve()
        except (QuantError, ServeError) as error:
            self._journal.fail(str(error))
        except BaseException as error:  # A user's module may even call sys.exit.
            log.exception("the engine failed")
            self._journal.fail(f"{type(error).__name__}: {error}".splitlines()[0])

    def _start(self) -> BatchWorker | TextWorker:
        spec, journal = self._spec, self._journal
        cache_dir = spec.cache_dir or default_cache_dir()
        engine = host_engine(spec.settings, cache_dir, spec.neighbours, journal.record)
        kind = KINDS[type(engine.card)]
        self._description = Description(kind, engine.info.scheme, pickle.dumps(engine.card))
        journal.update(state="warming", info=engine.info)
        engine.warm()
        # A full collection would walk all that torch and the compiler keep, in some request's time.
        gc.collect()
        gc.freeze()
        if kind == "text":
            return TextWorker(engine, journal, spec.settings.stream_interval)  # type: ignore[arg-type]
        return BatchWorker(engine, journal)  # type: ignore[arg-type]

    def _hang(self) -> str:
        """Says so if one batch or step has taken too long. Time spent compiling is allowed for."""
        settings, now = self._spec.settings, time.monotonic()
        since = self._worker.busy_since if self._worker else None
        if since is None or now - since < REPORT_SECONDS:
            return ""
        frame = sys._current_frames().get(self._thread.ident or 0)
        frames = list(traceback.walk_stack(frame)) if frame else []
        compiling = any(frame.f_globals.get("__name__") in _COMPILERS for frame, _ in frames)
        if compiling and now - since < settings.start_timeout:
            self._compiling_at = now
        if now - max(since, self._compiling_at) < settings.hang_timeout:
            return ""
        stack = traceback.StackSummary.extract(reversed(frames[:12]))
        log.error("hung at:\n%s", "".join(stack.format()).rstrip())
        return f"it hung: one batch or step passed hang_timeout ({settings.hang_timeout:g} s)"
