import threading
import time

import pytest

from serve.cluster.clock import clock
from serve.cluster.replica.watchdog import Watchdog
from serve.settings import ModelSettings


def compute(done):
    while not done.is_set():
        sum(range(1000))


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="no clocks of threads")
@pytest.mark.parametrize(
    ("step", "on_cpu", "options", "hangs"),
    [
        (compute, True, {"source": "ours"}, False),
        (threading.Event.wait, True, {"source": "ours"}, True),
        (compute, True, {"source": "ours", "start_timeout": 60}, True),
        (compute, False, {"source": "ours"}, True),
        (compute, True, {"factory": "users:module"}, True),
    ],
)
def test_a_long_step_hangs_unless_it_makes_progress(monkeypatch, step, on_cpu, options, hangs):
    done = threading.Event()
    thread = threading.Thread(target=step, args=(done,))
    thread.start()
    try:
        watchdog = Watchdog(thread, ModelSettings(name="m", **options), on_cpu)
        began = clock.now()
        for seconds in (1, 50, 200):
            time.sleep(0.2)
            monkeypatch.setattr(clock, "now", lambda seconds=seconds: began + seconds)
            verdict = watchdog.hang(began)
        assert ("hang_timeout" in verdict) == hangs
    finally:
        done.set()
        thread.join()
