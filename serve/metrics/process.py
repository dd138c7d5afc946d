"""What slows a frontend's own process: a busy event loop, and a CPU quota."""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from quant.system import throttled_seconds

SAMPLE_SECONDS = 0.1


class ProcessMetrics(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self._lag = Histogram(
            "warmserve_event_loop_lag_seconds",
            "How late the frontend's event loop ran a timer.",
            registry=registry,
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5),
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    async def sample_lag(self) -> None:
        while True:
            due = time.monotonic() + SAMPLE_SECONDS
            await asyncio.sleep(SAMPLE_SECONDS)
            self._lag.observe(max(0.0, time.monotonic() - due))

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "warmserve_cpu_throttled_seconds",
            "Time for which a CPU quota has stopped the frontend's container.",
            value=throttled_seconds(),
        )
