import asyncio
import itertools
import time

import numpy as np
import pytest

from loadtest import loops
from loadtest.errors import RequestFailed
from loadtest.loops import Recording, Sample, closed_loop, open_loop
from loadtest.requests import Reply, TextRequest
from loadtest.summary import Percentiles, falls_behind, summarize
from loadtest.targets import open_target
from tests.loadtest.stub import Stub

REQUEST = TextRequest("0", max_tokens=3)


def against(stub, loop, *args):
    async def main():
        async with open_target(stub.url) as target:
            return await loop(target.sender(await target.describe(stub.model)), *args)

    with stub.running():
        return asyncio.run(main())


def three(percentiles):
    return np.array([percentiles.p50, percentiles.p95, percentiles.p99])


def expected(values):
    return np.percentile(values, [50, 95, 99], method="inverted_cdf")


def test_percentiles_are_by_nearest_rank():
    assert Percentiles.of(range(200, 0, -1)) == Percentiles(100.5, 100, 190, 198, 200, 200)
    assert Percentiles.of([]) is None


@pytest.mark.parametrize(("count", "known"), [(3, 1), (19, 1), (20, 2), (99, 2), (100, 3)])
def test_a_percentile_is_known_once_it_is_not_the_maximum(count, known):
    percentiles = Percentiles.of(range(count))
    assert list(percentiles.known()) == ["p50", "p95", "p99"][:known]
    assert percentiles.max not in percentiles.known().values()


@pytest.mark.parametrize("piece_tokens", [[1, 5, 5, 5], []], ids=["counted", "only a total"])
def test_tokens_that_come_together_share_their_wait(piece_tokens):
    reply = Reply([0.1, 0.15, 0.2, 0.7], output_tokens=16, piece_tokens=piece_tokens)
    summary = summarize(Recording([Sample(0.0, 0.7, reply)]))
    between = summary.time_between_tokens
    assert (between.p50, between.mean, between.count) == pytest.approx((0.01, 0.6 / 15, 3))
    assert summary.time_between_pieces.max == pytest.approx(0.5)


def test_percentiles_are_right_with_known_delays_and_a_stall():
    """100 requests 20 ms apart take 150 ms each, and the server freezes for 1 s at the 80th."""
    stub = Stub(first_token=0.05, per_token=0.05)
    stub.before = lambda number: time.sleep(1) if number == 80 else None
    recording = against(stub, open_loop, [(index * 0.02, REQUEST) for index in range(100)])
    summary = summarize(recording)

    # The plan alone bounds the figures from below, however busy the machine is. Each request
    # that was due in the stall waited out the rest of it.
    planned = [0.15] * 79 + [1.15 - 0.02 * index for index in range(21)]
    assert (three(summary.latency) >= expected(planned) - 0.005).all()
    assert summary.requests == 100 and not summary.errors
    assert summary.output_tokens_per_second == pytest.approx(300 / summary.seconds)

    # And they agree with the stub's own clock, but for the time that answers took to be read.
    due = recording.started + 0.02 * np.arange(100)
    sent = np.array([tokens for _, tokens in sorted(stub.served)])
    slack = 0.03 + 3 * max(recording.lags)
    for reported, seen in (
        (summary.latency, sent[:, -1] - due),
        (summary.time_to_first_token, sent[:, 0] - due),
        (summary.time_between_tokens, np.diff(sent)),
    ):
        assert three(reported) == pytest.approx(expected(seen), abs=slack)


def test_a_late_generator_is_counted_and_warned_of():
    async def send(request):
        time.sleep(0.02)  # noqa: ASYNC251
        return Reply()

    summary = summarize(asyncio.run(open_loop(send, [(0, REQUEST)] * 10)))
    assert summary.latency.max >= 0.2
    assert any("generator ran" in warning for warning in summary.warnings)


def test_a_busy_generator_is_warned_of():
    assert "95% of a core" in summarize(Recording(seconds=10, cpu_seconds=9.5)).warnings[0]
    assert not summarize(Recording(seconds=10, cpu_seconds=2)).warnings


def test_a_closed_loop_holds_its_concurrency_and_counts_errors_by_code():
    recording, seen = Recording(), []

    async def send(number):
        seen.append(recording.in_flight)
        await asyncio.sleep(0.001)
        if number % 10 == 0:
            raise RequestFailed("RESOURCE_EXHAUSTED", f"Full at {number}.")
        return Reply()

    summary = summarize(asyncio.run(closed_loop(send, range(1, 41), 4, recording=recording)))
    assert len(seen) == summary.requests == 40 and max(seen) == 4
    assert summary.errors == {"RESOURCE_EXHAUSTED": 4}
    assert summary.error_examples == {"RESOURCE_EXHAUSTED": "Full at 10."}
    assert summary.throughput == pytest.approx(36 / summary.seconds)


async def hang(request):
    await asyncio.Event().wait()


def test_a_hung_server_ends_the_run_and_shows_in_the_percentiles():
    loop = closed_loop(hang, itertools.repeat(REQUEST), 2, seconds=0.3, patience=0.1)
    summary = summarize(asyncio.run(loop))
    assert summary.errors == {"DEADLINE_EXCEEDED": summary.requests}
    assert summary.latency.p50 >= 0.099 and summary.throughput == 0


def test_an_open_loop_bounds_what_is_in_flight(monkeypatch):
    monkeypatch.setattr(loops, "MAX_IN_FLIGHT", 3)
    summary = summarize(asyncio.run(open_loop(hang, [(0, REQUEST)] * 5, patience=0.5)))
    assert summary.errors == {"DEADLINE_EXCEEDED": 3, "NOT_SENT": 2}


def test_growing_latency_is_told_from_a_stall():
    def samples(latency):
        return [Sample(due / 10, due / 10 + latency(due / 10), Reply()) for due in range(100)]

    assert falls_behind(samples(lambda due: 0.1 + 0.2 * due))
    assert not falls_behind(samples(lambda due: 0.1 + (9 - due) * (8 < due < 9)))
