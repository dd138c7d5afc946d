"""A frontend's connection to Ray: joining, finding the controller, and noticing a lost head."""

import asyncio
import atexit
import logging
import os
import socket
import threading
from contextlib import suppress
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import AuthenticationError, RayError, RayTaskError

from serve.cluster.clock import clock
from serve.cluster.control.controller import Controller
from serve.cluster.messages import NAMESPACE
from serve.cluster.ray_private import HEAD_RESOURCE
from serve.cluster.threads import in_thread
from serve.errors import FailedPrecondition, ServeError, Unavailable

CONTROLLER_NAME = "controller"
PROBE_SECONDS = 2.0


class Connection:
    """Made by `Connection.open`."""

    def __init__(self, controller: ActorHandle) -> None:
        self._controller = controller
        self._heard_at = clock.now()
        self._closed = threading.Event()
        threading.Thread(target=self._probe_head, name="head-probe", daemon=True).start()

    @classmethod
    async def open(cls, address: str, embedded: bool) -> "Connection":
        """Join a cluster, and start its controller unless it has one."""
        return cls(await in_thread(_join, address, embedded))

    @property
    def head_silence(self) -> float:
        """Seconds that this process has run since Ray's head last answered."""
        return clock.since(self._heard_at)

    async def call(self, method: str, *args: object) -> Any:
        """Call the controller. The call waits for, and is sent again after, a restart."""
        try:
            return await getattr(self._controller, method).remote(*args)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, ServeError):
                raise error.cause from None
            raise Unavailable(f"the controller is lost: {' '.join(str(error).split())}") from None

    async def close(self) -> None:
        self._closed.set()
        try:
            await asyncio.wait_for(in_thread(ray.shutdown), 5)
        except TimeoutError:
            atexit.register(os._exit, 1)  # The head is lost, and Ray's own hook would wait for it.

    def _probe_head(self) -> None:
        while not self._closed.wait(PROBE_SECONDS):
            with suppress(Exception):  # Ray raises several kinds, and any of them is silence.
                ray.nodes()
                self._heard_at = clock.now()


def _join(address: str, embedded: bool) -> ActorHandle:
    _check_reachable(address)
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError:
        raise FailedPrecondition(
            f"Ray at {address} needs its token: set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH"
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise FailedPrecondition(
            f"cannot join Ray at {address}: {' '.join(str(error.__cause__ or error).split())} "
            f"(this machine needs a node of that cluster: ray start --address={address})"
        ) from None
    controller = ray.remote(Controller).options(
        name=CONTROLLER_NAME,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        resources={HEAD_RESOURCE: 0.001},  # Losing the head loses all else anyway.
        max_restarts=-1,
        max_task_retries=-1,
        enable_task_events=False,
    )
    return controller.remote(embedded)  # type: ignore[return-value]


def _check_reachable(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise FailedPrecondition(
            f"ray_address is {address!r}: give the head's HOST:PORT, or auto. "
            "Ray Client addresses (ray://) do not work"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise FailedPrecondition(
            f"no Ray head answers at {address} ({error.strerror or error}): "
            "check ray_address, or leave it out to run on this machine alone"
        ) from None
