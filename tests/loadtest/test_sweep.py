import asyncio

import pytest

from loadtest.sweep import MAX_TRIALS, highest_rate


def search(capacity, start):
    tried = []

    async def meets(rate):
        tried.append(rate)
        return rate <= capacity

    return asyncio.run(highest_rate(meets, start, lowest=0.1)), tried


@pytest.mark.parametrize("capacity", [0.3, 9.99, 10, 37, 900])
def test_the_answer_is_within_five_percent_below_the_capacity(capacity):
    rate, tried = search(capacity, start=10)
    assert capacity / 1.05 <= rate <= capacity
    assert len(tried) == len(set(tried))


def test_the_search_ends_when_nothing_passes_or_nothing_fails():
    assert search(0, start=1) == (None, [1, 0.5, 0.25, 0.125, 0.1])
    assert len(search(float("inf"), start=1)[1]) == MAX_TRIALS
