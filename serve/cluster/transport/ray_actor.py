"""Calls to a replica on any machine, through Ray."""

from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from serve.cluster.messages import NAMESPACE, ReplicaLost, actor_name
from serve.cluster.threads import in_thread
from serve.cluster.transport.base import PendingAnswer, Transport


class RayTransport(Transport):
    """Each call is one of `Replica.handle`. Ray passes bytes on as they are."""

    name = "Ray"

    def __init__(self, replica_id: str, actor: ActorHandle) -> None:
        super().__init__(replica_id)
        self._actor = actor

    @classmethod
    async def open(cls, replica_id: str) -> Self:
        """Raises ReplicaLost if Ray knows no such replica."""
        try:
            actor = await in_thread(ray.get_actor, actor_name(replica_id), NAMESPACE)
        except (ValueError, RayError) as error:
            raise ReplicaLost(replica_id) from error
        return cls(replica_id, actor)

    def _send(self, message: bytes, answer: PendingAnswer) -> None:
        def done(result: Future[bytes]) -> None:  # On a thread of Ray's.
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._settle, answer, result)

        self._actor.handle.remote(message).future().add_done_callback(done)

    def _settle(self, answer: PendingAnswer, result: Future[bytes]) -> None:
        error = ReplicaLost(self.replica_id) if result.cancelled() else result.exception()
        if error:
            self._fail(error)
        else:
            self._resolve(answer, result.result())
