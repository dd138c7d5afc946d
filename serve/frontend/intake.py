"""Requests whose model is not known yet: the bytes that they hold, and their parsing."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from serve.errors import ResourceExhausted

# A request this small is never refused here, so that stalled uploads cannot shut it out.
_FREE_BYTES = 64 << 10

T = TypeVar("T")


class Intake:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        # One thread: parsers hold the GIL, and only one half-built request then takes memory.
        self._parser = ThreadPoolExecutor(1, thread_name_prefix="parse")

    @contextmanager
    def upload(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts each further piece, or raises ResourceExhausted."""
        held = 0

        def count(size: int) -> None:
            nonlocal held
            if held + size > _FREE_BYTES and self._bytes + size > self._max_bytes:
                raise ResourceExhausted(
                    f"The server has no room for {size} more bytes: the requests that are "
                    f"arriving hold {self._bytes}, and the limit is {self._max_bytes} "
                    "(max_queue_bytes). Try again later"
                )
            held += size
            self._bytes += size

        try:
            yield count
        finally:
            self._bytes -= held

    async def parse(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._parser, work)
