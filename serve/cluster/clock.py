"""The clock of the cluster's time-outs. It counts only the time for which this process has run.

The wall clock can be stepped. The monotonic one goes on through a SIGSTOP or a VM's migration, and
a process that then wakes would take its own pause for the silence of all the others.
"""

import threading
import time

# Whoever watches a time-out reads the clock each second, so a longer gap than this is a pause.
LONGEST_GAP_SECONDS = 3.0


class Clock:
    """Thread-safe. Seconds that never go back, and that stand still during a pause."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._now = time.time()
        self._read_at = time.monotonic()

    def now(self) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            if (gap := self._read_at - before) < LONGEST_GAP_SECONDS:
                self._now += gap
            return self._now

    def since(self, moment: float) -> float:
        return self.now() - moment

    def resume(self, moment: float) -> None:
        """Go on from another process's reading, so that the times that it saved stay true."""
        with self._lock:
            self._now, self._read_at = moment, time.monotonic()


clock = Clock()
