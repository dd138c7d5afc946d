"""The choice of a transport."""

from serve.cluster.transport.base import Transport
from serve.cluster.transport.calls import Listen, Ping
from serve.cluster.transport.ray_actor import RayTransport
from serve.cluster.transport.unix_socket import UnixSocketTransport


async def connect(replica_id: str, local_sockets: bool) -> Transport:
    """The fastest transport that reaches a replica. Raises ReplicaLost if it does not answer."""
    through_ray = await RayTransport.open(replica_id)
    await through_ray.call(Ping())
    if local_sockets and (endpoint := await through_ray.call(Listen())):
        return await UnixSocketTransport.open(replica_id, endpoint) or through_ray
    return through_ray
