from array import array

import pytest

from loadtest.loops import TIMED_OUT, Recording, Sample
from loadtest.requests import Reply
from loadtest.summary import summarize
from loadtest.thresholds import Thresholds


@pytest.mark.parametrize("limit", ["max_first_token", "max_between_tokens"])
def test_streams_that_time_out_cannot_hide_from_a_limit_on_tokens(limit):
    def breaches(timed_out):
        quick = Sample(0.0, 0.2, Reply(array("d", [0.1, 0.2])))
        stalled = Sample(0.0, 60.0, None, TIMED_OUT)
        recording = Recording([quick] * (100 - timed_out) + [stalled] * timed_out)
        return list(Thresholds(**{limit: "1s"}).breaches(summarize(recording), text=True))

    assert breaches(1) == []
    [breach] = breaches(2)
    assert "2 of 100 timed out" in breach
