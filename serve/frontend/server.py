"""The two ports of a frontend, from binding them to draining them."""

import asyncio
import errno
import ipaddress
import logging
import resource
import socket
from contextlib import suppress

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry

from serve.errors import FailedPrecondition
from serve.frontend.access import Certificates, Keys
from serve.frontend.http.app import application
from serve.frontend.http.connections import Connections
from serve.frontend.rpc.admin import Admin
from serve.frontend.rpc.health import Health, Reflection
from serve.frontend.rpc.inference import Inference
from serve.frontend.rpc.oip import OpenInference
from serve.frontend.rpc.router import Router
from serve.frontend.service import Service
from serve.settings import ServerSettings

_BACKLOG = 2048
# After the last request has ended, its reply gets this long to leave.
_FLUSH_SECONDS = 3.0
_INT32_MAX = 2**31 - 1
# File descriptors that are kept for Ray, the replicas' sockets and the process itself, at least.
_OWN_FILES = 128
_HANDSHAKE_SECONDS = 10

log = logging.getLogger(__name__)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with the bad line in it, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("aiohttp.server.warmserve")
_http_log.addFilter(_is_our_fault)


class Listeners:
    def __init__(
        self, service: Service, settings: ServerSettings, registry: CollectorRegistry
    ) -> None:
        self._service = service
        self._settings = settings
        self._registry = registry
        self._grpc: grpc.aio.Server | None = None
        self._http: web.AppRunner | None = None
        self._accepting: asyncio.Task[None] | None = None
        self._max_connections = _connections_for_each_port()
        self.grpc_port = settings.port
        self.http_port = settings.http_port

    def bind(self) -> None:
        """Takes the ports and checks keys and certificates, so that a bad start fails early."""
        settings = self._settings
        self._certificates = Certificates.of(settings)
        self._grpc_socket = _listen(settings.host, settings.port, "--port")
        self._http_socket = _listen(settings.host, settings.http_port, "--http-port")
        self._host, self.grpc_port = self._grpc_socket.getsockname()[:2]
        self.http_port = self._http_socket.getsockname()[1]
        on_loopback = ipaddress.ip_address(self._host).is_loopback
        self._keys = Keys(settings, on_loopback)
        if not (on_loopback or settings.api_keys or settings.tls_client_ca):
            log.warning("Anyone who can reach %s may use the models. Set api_keys.", self._host)

    async def start(self) -> None:
        service, certificates = self._service, self._certificates
        router = Router(service, self._keys)
        for servicer in (
            Inference(service),
            Admin(service, self.http_port),
            OpenInference(service),
            Health(service, router),
        ):
            router.add(servicer)
        for reflection in Reflection.versions(router):
            router.add(reflection)
        server = grpc.aio.server(handlers=[router], options=self._grpc_options())
        host = f"[{self._host}]" if ":" in self._host else self._host
        self._grpc_socket.close()  # gRPC cannot adopt a socket, so ours only kept its place.
        if certificates:
            server.add_secure_port(f"{host}:{self.grpc_port}", certificates.grpc)
        else:
            server.add_insecure_port(f"{host}:{self.grpc_port}")
        await server.start()
        self._grpc = server

        self._http = web.AppRunner(
            application(service, self._keys, self._settings, self._registry),
            handler_cancellation=True,
            keepalive_timeout=self._settings.idle_timeout,
            auto_decompress=False,  # It would inflate on the event loop, even a refused body.
            access_log=None,
            logger=_http_log,
            shutdown_timeout=_FLUSH_SECONDS / 2,  # aiohttp waits for it twice.
        )
        await self._http.setup()
        context = certificates.http if certificates else None
        connections = Connections(self._max_connections, self._settings.idle_timeout)
        assert self._http.server is not None
        self._accepting = asyncio.create_task(
            connections.serve(self._http_socket, self._http.server, context)
        )

    async def drain(self, grace: float) -> None:
        """Goes unready, gives admitted requests `grace` seconds to finish, and closes."""
        self._service.draining = True
        # gRPC tells its clients to go elsewhere now. HTTP stays up, for probes and scrapes.
        closing = [asyncio.ensure_future(self._grpc.stop(grace))] if self._grpc else []
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await self._service.until_idle()
        if self._grpc:  # An idle stream would keep it open for the whole grace period.
            closing.append(asyncio.ensure_future(self._grpc.stop(_FLUSH_SECONDS)))
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
            self._http_socket.close()
        if self._http:
            closing.append(asyncio.ensure_future(self._http.cleanup()))
        self._grpc = self._http = None
        await asyncio.gather(*closing)
        await self._service.image_fetcher.close()

    def _grpc_options(self) -> list[tuple[str, int]]:
        settings = self._settings
        idle = min(int(settings.idle_timeout * 1000), _INT32_MAX - 1)
        options = {
            "grpc.max_allowed_incoming_connections": self._max_connections,
            "grpc.max_connection_idle_ms": idle,
            "grpc.server_handshake_timeout_ms": min(idle, _HANDSHAKE_SECONDS * 1000),
            "grpc.so_reuseport": 0,  # Or a second server would silently share the port.
            "grpc.max_receive_message_length": min(settings.max_message, _INT32_MAX),
            # Past these gRPC cancels calls unseen. A burst should reach admission instead.
            "grpc.server.max_pending_requests": 20_000,
            "grpc.server.max_pending_requests_hard_limit": 30_000,
            # Find the clients that vanished, and let clients look for us in the same way.
            "grpc.keepalive_time_ms": 60_000,
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 5_000,
        }
        if settings.max_connection_age:
            age = int(settings.max_connection_age * 1000)
            options["grpc.max_connection_age_ms"] = min(age, _INT32_MAX)
        return list(options.items())


def _connections_for_each_port() -> int:
    """Raises the limit of open files as far as it goes, and shares it out between the ports."""
    files, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own unlimited ceiling.
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
        files = ceiling
    files = _INT32_MAX if files == resource.RLIM_INFINITY else files
    return max((files - max(_OWN_FILES, files // 8)) // 2, 16)


def _listen(host: str, port: int, flag: str) -> socket.socket:
    host = host.strip("[]")
    try:
        # IPv4 first, which is where clients look for "localhost".
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(
            address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            problem = f"Port {port} is in use. Stop what listens there, or choose another"
            raise FailedPrecondition(f"{problem} with {flag}.") from None
        raise FailedPrecondition(
            f"Cannot listen on {host}:{port} ({error}). Check --host and {flag}."
        ) from None
