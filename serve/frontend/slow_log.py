"""The log of one model's slow requests, which stays short when a whole queue is slow."""

import asyncio
import logging
from typing import NamedTuple

log = logging.getLogger(__name__)


class SlowRequest(NamedTuple):
    seconds: float
    id: str
    stages: str


class SlowLog:
    """Warns of the first at once, and then of the slowest in each interval. The rest are debug."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._is_quiet = True
        self._slowest: SlowRequest | None = None
        self._count = 0

    def add(self, request: SlowRequest) -> None:
        self._slowest = max(request, self._slowest or request)
        self._count += 1
        if self._is_quiet:
            self._report()
        else:
            log.debug("Slow request: %s", request.stages, extra={"request_id": request.id})

    def _report(self) -> None:
        slowest, count = self._slowest, self._count
        self._slowest, self._count = None, 0
        self._is_quiet = slowest is None
        if slowest is not None:
            among = f", the slowest of {count} in {self._interval:g} s" if count > 1 else ""
            extra = {"request_id": slowest.id}
            log.warning("Slow request: %s%s", slowest.stages, among, extra=extra)
            asyncio.get_running_loop().call_later(self._interval, self._report)
