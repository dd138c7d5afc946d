"""Clients that connect and then say nothing, against a server with few file descriptors."""

import asyncio
import os
import socket
import ssl
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import Mock

import aiohttp
import grpc
import psutil
import pytest
import trustme
import uvloop
from aiohttp import web
from grpc_health.v1 import health_pb2, health_pb2_grpc

from serve.errors import ResourceExhausted
from serve.frontend.http.body import read_json
from serve.frontend.http.connections import Connection, Connections
from serve.frontend.intake import Intake
from tests.serve.frontend.helpers import TIMEOUT, http
from tests.servers import start_server

FILES = 256
POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n"
OPENINGS = [b"", b"GET /healthz HT", POST + b"{", b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"]


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, tiny_vit):
    folder = tmp_path_factory.mktemp("cramped")
    (folder / "sitecustomize.py").write_text(
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))"
    )
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with start_server(
        tiny_vit, "--warm=none", "--idle-timeout=4", env={"PYTHONPATH": path}
    ) as server:
        yield server


def connect(stack, address, opening=b""):
    host, port = address.removeprefix("http://").split(":")
    connection = stack.enter_context(socket.create_connection((host, int(port)), timeout=60))
    connection.sendall(opening)
    return connection


def wait_until_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def grpc_answers(server):
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT, wait_for_ready=True)
    return reply.status == reply.SERVING


def test_idle_and_half_sent_connections_shut_nobody_out_and_are_closed(cramped):
    with ExitStack() as stack:
        silent = [connect(stack, cramped.http_url, OPENINGS[n % 4]) for n in range(300)]
        assert http(f"{cramped.http_url}/readyz")[0] == 200
        assert psutil.Process(cramped.process.pid).num_fds() < FILES - 64
        assert grpc_answers(cramped)
        for connection in silent:
            wait_until_closed(connection)
    assert "Cannot accept" not in cramped.log()


def test_silent_grpc_connections_leave_the_probes_their_descriptors(cramped):
    with ExitStack() as stack:
        silent = [connect(stack, cramped.address) for _ in range(300)]
        assert http(f"{cramped.http_url}/healthz")[0] == 200
        assert psutil.Process(cramped.process.pid).num_fds() < FILES - 64
        for connection in silent:
            wait_until_closed(connection)
        assert grpc_answers(cramped)


def test_requests_at_work_are_never_closed_and_leave_room_for_probes():
    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)
    arrived, finish = asyncio.Semaphore(0), asyncio.Event()

    async def handle(request):
        with Connection.of(request).busy():
            if request.method == "POST":
                try:
                    await read_json(request, SimpleNamespace(intake=Intake(1000), metrics=Mock()))
                except ResourceExhausted:
                    return web.Response(status=429)
                arrived.release()
                await finish.wait()
            return web.Response()

    async def check(listener, session):
        async def ask(method):
            url = f"https://127.0.0.1:{listener.getsockname()[1]}"
            async with session.request(method, url, json={}, ssl=theirs) as reply:
                return reply.status

        working = [asyncio.create_task(ask("POST")) for _ in range(4)]
        for _ in working:
            await arrived.acquire()
        assert (await ask("POST"), await ask("GET")) == (429, 200)
        # These never begin their TLS handshake. The oldest give way, and the rest expire.
        for reader, writer in [
            await asyncio.open_connection(*listener.getsockname()) for _ in range(30)
        ]:
            assert await reader.read() == b""
            writer.close()
        finish.set()
        assert await asyncio.gather(*working) == [200] * 4

    async def run():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            connections = Connections(limit=12, idle_timeout=2)
            serving = asyncio.create_task(connections.serve(listener, web.Server(handle), ours))
            async with asyncio.timeout(50), aiohttp.ClientSession() as session:
                await check(listener, session)
            serving.cancel()
            await asyncio.wait([serving])

    uvloop.run(run())
