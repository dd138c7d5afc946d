"""The local socket between a frontend and a replica, both ends in this process."""

import asyncio
import os
import socket
import sys
import threading
from dataclasses import replace

import pytest

from serve.cluster.transport.unix_socket import MAX_IDLE, Endpoint, Shortcut, _frame, listen
from tests.servers import wait_for

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere all calls go through Ray"
)


class Target:
    def __init__(self):
        self.gate = threading.Event()

    def echo(self, value):
        return value

    def wait(self):
        return self.gate.wait(60)

    def open(self):
        self.gate.set()


def with_shortcut(scenario):
    async def run():
        shortcut = await Shortcut.open(listen(Target()))
        try:
            await asyncio.wait_for(scenario(shortcut), 60)
        finally:
            shortcut.close()

    asyncio.run(run())


def test_calls_of_any_size_get_their_own_answers():
    async def scenario(shortcut):
        values = [os.urandom(size) for size in (0, 1, 8, 65_536, 20 << 20)]
        for _ in range(2):
            assert await asyncio.gather(*(shortcut.call("echo", v) for v in values)) == values

    with_shortcut(scenario)


def test_a_call_that_waits_holds_up_no_other():
    async def scenario(shortcut):
        waiting = shortcut.call("wait")
        await shortcut.call("open")
        assert await waiting

    with_shortcut(scenario)


def test_a_burst_leaves_few_threads_behind():
    async def scenario(shortcut):
        before = threading.active_count()
        await asyncio.gather(*(shortcut.call("echo", n) for n in range(100)))
        await asyncio.to_thread(
            wait_for, lambda: threading.active_count() <= before + MAX_IDLE + 1, "them"
        )

    with_shortcut(scenario)


def test_a_failure_at_either_end_fails_the_call(caplog):
    async def scenario(shortcut):
        with pytest.raises(ConnectionError):
            await shortcut.call("echo")
        assert "TypeError" in caplog.text
        calls = [shortcut.call("wait") for _ in range(3)]
        await asyncio.sleep(0)
        shortcut.close()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(outcome, ConnectionError) for outcome in outcomes)

    with_shortcut(scenario)


def test_another_machines_address_gives_no_shortcut():
    assert asyncio.run(Shortcut.open(Endpoint("\0warmserve-elsewhere", b"", b""))) is None


def test_each_end_refuses_another_user(monkeypatch):
    target = Target()
    endpoint, own = listen(target), os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: own + 1)
    assert asyncio.run(Shortcut.open(endpoint)) is None
    with socket.socket(socket.AF_UNIX) as stranger, pytest.raises(ConnectionError):
        stranger.connect(endpoint.address)
        stranger.sendall(endpoint.caller_secret + _frame(("open", ())))
        stranger.recv(1)
        stranger.sendall(b"more")
    assert not target.gate.is_set()


@pytest.mark.parametrize("greeting", [b"", bytes(32)])
def test_the_same_user_cannot_call_without_the_secret(greeting):
    target = Target()
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(listen(target).address)
        stranger.sendall(greeting + _frame(("open", ())) * 2)
        assert stranger.recv(1) == b""
    assert not target.gate.is_set()


def test_a_caller_takes_nothing_from_a_listener_without_the_secret():
    assert asyncio.run(Shortcut.open(replace(listen(Target()), listener_secret=bytes(32)))) is None
