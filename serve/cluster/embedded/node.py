"""A Ray node on loopback, kept by a small process of its own.

The keeper is in its own session, so a Ctrl-C or a SIGTERM to the server's process group leaves Ray
up while requests drain. It ends all of Ray when its stdin closes, however the server ended. It
also leaves out the dashboard and its agent, the autoscaler and the log monitor, which `ray.init`
cannot.
"""

import argparse
import ctypes
import logging
import math
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import psutil

from quant.system import usable_cpus
from serve.cluster.embedded.folder import NodeFolder
from serve.errors import FailedPrecondition, Unavailable

if TYPE_CHECKING:
    from ray._private.node import Node

# Ray reads these when it is imported. The user's own values win.
_TUNING = {
    # Pictures travel inside the call, and not through the object store.
    "RAY_max_direct_call_object_size": str(64 << 20),
    "RAY_task_rpc_inlined_bytes_limit": str(64 << 20),
    # Bookkeeping for Ray's dashboard, paid on each call.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_LOCAL_TUNING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "1",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    # Ray would otherwise run Python's full garbage collection in each replica now and then.
    "RAY_local_gc_interval_s": str(365 * 24 * 3600),
}
_RAYLET_FLAGS = {
    # The raylet needs some process here. This one only waits for its input to close.
    "--dashboard_agent_command": 'sh -c "exec cat"',
    # The controller's process and the first replica's start together, and not one for each CPU.
    "--num_prestart_python_workers": "2",
}
_OBJECT_STORE_BYTES = 80 << 20  # About the least that Ray takes. Next to nothing is put there.
_PR_SET_CHILD_SUBREAPER = 36
_INT32_MAX = 2**31 - 1


def client_environment() -> dict[str, str]:
    """The variables to set in a process that will join any Ray cluster."""
    tuning = {name: os.environ.get(name, value) for name, value in _TUNING.items()}
    return tuning | {"RAY_USAGE_STATS_ENABLED": "0"}


def head_environment(head_timeout: float) -> dict[str, str]:
    """Ray ends a process that has lost the head for 60 s. `head_timeout` must run out first."""
    name = "RAY_gcs_rpc_server_reconnect_timeout_s"
    return {name: os.environ.get(name, str(min(math.ceil(head_timeout) + 30, _INT32_MAX)))}


def local_environment() -> dict[str, str]:
    """The variables to set in all processes of a new cluster on loopback, with a new token."""
    return {
        **client_environment(),
        **{name: os.environ.get(name, value) for name, value in _LOCAL_TUNING.items()},
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: bind to loopback only.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


class LocalNode:
    """Starts a head, or a node that joins `head`, without waiting for it."""

    def __init__(
        self, environment: Mapping[str, str], head: str | None = None, cpus: int | None = None
    ) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        command += [f"--cpus={usable_cpus() if cpus is None else cpus}"]
        command += [f"--head={head}"] if head else []
        self.process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._answer = ""

    def address(self) -> str:
        """Wait until the node is up, and return the address of its cluster."""
        assert self.process.stdout is not None
        self._answer = self._answer or self.process.stdout.readline()
        outcome, _, detail = self._answer.strip().partition(" ")
        if outcome != "ready":
            raise FailedPrecondition(
                f"Ray did not start: {detail or 'its process ended'}. "
                "It needs a writable TMPDIR and the loopback interface"
            )
        return detail

    def wait(self) -> NoReturn:
        """After `address`: raises when the node ends, and says why."""
        assert self.process.stdout is not None
        detail = self.process.stdout.readline().strip().partition(" ")[2]
        raise Unavailable(f"the embedded Ray has ended: {detail or 'its keeper was stopped'}")

    def stop(self) -> None:
        """Kill all the node's processes, with no goodbye, and wait until they are gone."""
        self.process.terminate()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe is not None
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _start(folder: Path, head: str | None, cpus: int) -> "Node":
    # Ray offers no public way to leave these processes out.
    from ray import _raylet
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class LeanNode(Node):
        def start_api_server(self, **options: object) -> None:
            self._webui_url = ""

        def start_raylet(self, *args: Any, **options: Any) -> None:
            # The raylet waits for the agent to name its ports. -1 says that there is none.
            for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                name = getattr(_raylet, f"{port}_PORT_NAME")
                session = self.get_session_dir_path()
                _raylet.persist_port(session, self._node_id, name, -1)  # type: ignore[attr-defined]
            super().start_raylet(*args, **options)

    start_process = services.start_ray_process
    services.start_ray_process = lambda command, *args, **options: start_process(
        [_leaner(word) for word in command], *args, **options
    )
    logging.getLogger("ray").setLevel(logging.ERROR)
    parameters = RayParams(
        gcs_address=head,
        node_ip_address="127.0.0.1",
        num_cpus=cpus,
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=str(folder),
        # Ray's own names are so long that a deep TMPDIR passes the limit for a socket's path.
        plasma_store_socket_name=str(folder / "store"),
        raylet_socket_name=str(folder / "raylet"),
        min_worker_port=0,
        max_worker_port=0,
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
    )
    return LeanNode(parameters, head=head is None, shutdown_at_exit=False)


def _leaner(word: str) -> str:
    flag = word.partition("=")[0]
    return f"{flag}={_RAYLET_FLAGS[flag]}" if flag in _RAYLET_FLAGS else word


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()
        _reap()


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _keep(head: str | None, cpus: int) -> None:
    if sys.platform == "linux":  # Adopt orphans, such as a dead replica's compiler.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix="warmserve-ray-"))
        node = _start(folder, head, cpus)
        kept = NodeFolder(folder)
        print("ready", node.gcs_address, file=answer, flush=True)
        while not select.select([sys.stdin], [], [], 1)[0]:
            # The head would go on answering, and no replica could ever start.
            if "raylet" in dict(node.dead_processes()):
                raise Unavailable("its raylet died")
            _reap()
            kept.restore()
    except Exception as error:
        with suppress(OSError):
            print("failed", " ".join(str(error).split()), file=answer, flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Ray's threads would wait for the processes that are gone.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head")
    parser.add_argument("--cpus", type=int, required=True)
    _keep(**vars(parser.parse_args()))
