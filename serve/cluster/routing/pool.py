"""A frontend's links to the replicas of one version of a model, and the choice among them."""

import asyncio
import logging
import pickle
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from serve.cluster.clock import clock
from serve.cluster.control.connection import in_thread
from serve.cluster.messages import NAMESPACE, ReplicaEvent, ReplicaLost, Reply, actor_name
from serve.cluster.status import ReplicaStatus
from serve.cluster.transport.unix_socket import Shortcut
from serve.errors import Unavailable
from serve.settings import ModelSettings

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 1.0
BACKLOG_SECONDS = 2.0  # How long a replica's word on other frontends' work is believed.

OnEvents = Callable[[list[ReplicaEvent]], None]


class Link:
    """Calls to one replica. When one fails, all fail with ReplicaLost, and the link reconnects."""

    def __init__(
        self, id: str, on_change: Callable[[], None], on_events: OnEvents, local_sockets: bool
    ) -> None:
        self.id = id
        self.connected = False
        self.draining = False
        self.active = 0  # Rows or streams that this frontend has there. Its user counts them.
        self._on_change = on_change
        self._on_events = on_events
        self._local_sockets = local_sockets
        self._others = 0
        self._replied_at = 0.0
        self._actor: ActorHandle | None = None
        self._shortcut: Shortcut | None = None
        self._calls: set[asyncio.Future[Any]] = set()
        self._loop = asyncio.get_running_loop()
        self._lost = asyncio.Event()
        self._connecting = asyncio.create_task(self._stay_connected())

    @property
    def load(self) -> int:
        fresh = time.monotonic() - self._replied_at < BACKLOG_SECONDS
        return self.active + (self._others if fresh else 0)

    def call(self, method: str, *args: object) -> asyncio.Future[Any]:
        """Sends the call at once."""
        call = self._loop.create_future()
        if self._actor is None:
            call.set_exception(ReplicaLost(self.id))
            return call
        self._calls.add(call)
        if self._shortcut is not None:
            self._shortcut.call(method, *args).add_done_callback(partial(self._settle, call))
            return call

        def done(result: Future[Any]) -> None:  # On a thread of Ray's.
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._settle, call, result)

        getattr(self._actor, method).remote(*args).future().add_done_callback(done)
        return call

    def tell(self, method: str, *args: object) -> None:
        """A call whose outcome does not matter."""
        self.call(method, *args).add_done_callback(asyncio.Future.exception)

    def unpack(self, message: bytes) -> Any:
        """The body of a reply. What came along with it is put to use here."""
        reply: Reply[Any] = pickle.loads(message)
        self._others = max(0, reply.backlog - self.active)
        self._replied_at = time.monotonic()
        self._on_events(reply.events)
        return reply.body

    def close(self) -> None:
        self._connecting.cancel()
        self._lose()

    async def _stay_connected(self) -> None:
        while True:
            self._lost.clear()
            with suppress(ValueError, RayError, ReplicaLost):
                self._actor = await in_thread(ray.get_actor, actor_name(self.id), NAMESPACE)
                await self.call("ping")
                endpoint = await self.call("listen") if self._local_sockets else None
                shortcut = await Shortcut.open(endpoint)
                self._shortcut, self.connected = shortcut, True
                if self._lost.is_set():  # Meanwhile.
                    self._lose()
                log.info("calling %s through %s", self.id, "a local socket" if shortcut else "Ray")
                self._on_change()
                await self._lost.wait()
            await asyncio.sleep(RECONNECT_SECONDS)

    def _settle(self, call: asyncio.Future[Any], result: Future[Any] | asyncio.Future[Any]) -> None:
        error = ReplicaLost(self.id) if result.cancelled() else result.exception()
        if call not in self._calls:
            return
        if error:
            log.debug("a call to %s failed: %s", self.id, error)
            self._lose()
            return
        self._calls.remove(call)
        if not call.done():
            call.set_result(result.result())

    def _lose(self) -> None:
        self.connected, self._actor = False, None
        if self._shortcut is not None:
            self._shortcut.close()
            self._shortcut = None
        self._lost.set()
        calls, self._calls = self._calls, set()
        for call in calls:
            if not call.done():
                call.set_exception(ReplicaLost(self.id))
        self._on_change()


class Pool:
    """Work waits while no replica is there, for up to `failover_timeout`. Then `error` is set."""

    def __init__(self, settings: ModelSettings, on_events: OnEvents, local_sockets: bool) -> None:
        self.links: dict[str, Link] = {}
        self.error: str | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._settings = settings
        self._on_events = on_events
        self._local_sockets = local_sockets
        self._changed = asyncio.Event()
        self._give_up: asyncio.Task[None] | None = None
        self._closed = False

    def usable(self) -> list[Link]:
        """The links that take new work, least loaded first."""
        links = [link for link in self.links.values() if link.connected and not link.draining]
        if len(links) > 1:
            random.shuffle(links)  # Or all frontends would pick the same one of equals.
            links.sort(key=lambda link: link.load)
        return links

    async def pick(self) -> Link:
        while not (links := self.usable()):
            if self.error:
                raise Unavailable(self.error)
            await self._changed.wait()
        return links[0]

    def update(self, settings: ModelSettings, replicas: Iterable[ReplicaStatus]) -> None:
        if settings.replicas and not self._settings.replicas and not self._closed:
            self.error = None  # Work waits for a scale-up as for any replacement.
        self._settings = settings
        states = {r.id: r.state for r in replicas if r.state in ("ready", "draining")}
        for id in self.links.keys() - states.keys():
            self.links.pop(id).close()
        for id, state in states.items():
            if id in self.links:
                self.links[id].draining = state == "draining"
            elif state == "ready":
                self.links[id] = Link(id, self._review, self._on_events, self._local_sockets)
                self.error = None
        self._review()

    def close(self, reason: str) -> None:
        """Fail all work, now and to come."""
        self._closed = True
        self._fail(reason)
        while self.links:
            self.links.popitem()[1].close()

    def _review(self) -> None:
        if self._closed:
            return
        if self.usable():
            self._fail(None)
        elif self._settings.replicas == 0:
            self._fail(f"{self._settings.name} is scaled to 0 replicas: use `warmserve scale`")
        elif self._give_up is None and self.error is None:
            self._give_up = asyncio.create_task(self._wait_for_replica())

    async def _wait_for_replica(self) -> None:
        name, timeout, lost_at = self._settings.name, self._settings.failover_timeout, clock.now()
        while (left := timeout - clock.since(lost_at)) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left, 1))
        self._fail(f"{name} has had no replica for {timeout:g} s: see `warmserve status`")

    def _fail(self, reason: str | None) -> None:
        if self._give_up is not None:
            self._give_up.cancel()
        self.error, self._give_up = reason, None
        self._changed.set()
        self._changed = asyncio.Event()
        self.on_change()
