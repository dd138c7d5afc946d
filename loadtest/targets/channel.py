"""What the two gRPC protocols share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import grpc

from loadtest.errors import RequestFailed
from loadtest.targets.base import Address, Credentials

_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # A name with several addresses, such as a headless Service, gets load on all of them.
    ("grpc.lb_policy_name", "round_robin"),
    # By default a channel would go on failing for minutes after its server has come back.
    ("grpc.max_reconnect_backoff_ms", 1000),
)


def open_channel(address: Address, credentials: Credentials) -> grpc.aio.Channel:
    authority = f"{address.host}:{address.port}"
    if not address.tls:
        return grpc.aio.insecure_channel(authority, _OPTIONS)
    credentials.ssl_context()  # gRPC would report a bad file only as a failed handshake.
    tls = grpc.ssl_channel_credentials(
        _read(credentials.ca),
        _read(credentials.private_key or credentials.certificate),
        _read(credentials.certificate),
    )
    return grpc.aio.secure_channel(authority, tls, _OPTIONS)


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


@contextlib.contextmanager
def status_as_failure() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise RequestFailed(error.code().name, error.details() or "") from None
