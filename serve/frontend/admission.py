"""The bound on what one model's requests may hold in a frontend."""

import asyncio

from serve.errors import ResourceExhausted
from serve.metrics.requests import ModelSeries


class Admission:
    """Counts the requests that wait or run, and their bytes. All versions of a model share one."""

    def __init__(self, model: str, max_bytes: int, series: ModelSeries) -> None:
        self.max_requests = 0
        self.max_bytes = max_bytes
        self.requests = 0
        self._model = model
        self._bytes = 0
        self._scratch = 0  # The part of `_bytes` that decoders hold, and will soon give back.
        self._scratch_returned = asyncio.Event()
        series.admitted_requests.set_function(lambda: self.requests)
        series.admitted_requests_limit.set_function(lambda: self.max_requests)
        series.admitted_bytes.set_function(lambda: self._bytes)
        series.admitted_bytes_limit.set(max_bytes)

    def take(self, requests: int, size: int) -> None:
        """Raises ResourceExhausted, and takes nothing, if there is no room."""
        if requests and self.requests + requests > self.max_requests:
            raise ResourceExhausted(
                f"{self._model} is overloaded: its requests take {self.requests} places in the "
                f"queue, and the limit is {self.max_requests} (max_queue). Try again later"
            )
        if self._bytes + size > self.max_bytes:
            raise ResourceExhausted(
                f"{self._model} has no room for {size} more bytes: its requests hold "
                f"{self._bytes}, and the limit is {self.max_bytes} (max_queue_bytes). "
                "Try again later"
            )
        self.requests += requests
        self._bytes += size

    def release(self, requests: int, size: int) -> None:
        self.requests -= requests
        self._bytes -= size

    async def take_scratch(self, size: int) -> None:
        """Waits for other decoders. Together they take half the bytes at most, so others get in."""
        while self._scratch and (
            self._scratch + size > self.max_bytes // 2 or self._bytes + size > self.max_bytes
        ):
            await self._scratch_returned.wait()
        self.take(0, size)
        self._scratch += size

    def release_scratch(self, size: int) -> None:
        self.release(0, size)
        self._scratch -= size
        self._scratch_returned.set()
        self._scratch_returned = asyncio.Event()
