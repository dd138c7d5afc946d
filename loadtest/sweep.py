"""The search for the highest rate that meets an objective."""

import math
from collections.abc import Awaitable, Callable

MAX_TRIALS = 12
PRECISION = 0.05


async def highest_rate(
    meets: Callable[[float], Awaitable[bool]], start: float, lowest: float
) -> float | None:
    """The highest rate that was tried and met the objective, or None if `lowest` failed too.

    Doubles or halves from `start` until the answer is enclosed, then bisects to `PRECISION`.
    """
    good, bad, rate = 0.0, math.inf, start
    for _ in range(MAX_TRIALS):
        if await meets(rate):
            good = rate
        else:
            bad = rate
        if bad <= max(lowest, good * (1 + PRECISION)):
            break
        if not good:
            rate = max(lowest, bad / 2)
        else:
            rate = good * 2 if math.isinf(bad) else math.sqrt(good * bad)
    return good or None
