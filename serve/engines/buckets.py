"""Which compiled sizes a model has, and which of them serve a given number of rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

Warm = Literal["all", "none"] | tuple[int, ...]


def powers_of_two(largest: int) -> tuple[int, ...]:
    """1, 2, 4 and so on below `largest`, then `largest` itself."""
    return (*(1 << power for power in range((largest - 1).bit_length())), largest)


def covering(buckets: Sequence[int], size: int) -> int:
    """The smallest of the ascending `buckets` that holds `size`, or else the largest."""
    return buckets[min(bisect_left(buckets, size), len(buckets) - 1)]


def fill(weights: Sequence[int], capacity: int) -> Iterator[tuple[slice, int]]:
    """Consecutive rows that together weigh at most `capacity`, or a single one, and that weight."""
    start = total = 0
    for index, weight in enumerate(weights):
        if total and total + weight > capacity:
            yield slice(start, index), total
            start, total = index, 0
        total += weight
    if total:
        yield slice(start, len(weights)), total


def plan_splits(buckets: Sequence[int], max_rows: int, *, pad: bool) -> list[tuple[int, ...]]:
    """For each row count up to `max_rows`, the buckets to run in turn.

    A CPU pays for every row, so it takes the fewest rows and then the fewest calls: 5 = 4 + 1.
    A GPU pays for calls, and `pad` reverses the order: 5 rows run as 8.
    """

    def cost(split: tuple[int, ...]) -> tuple[int, int]:
        return (len(split), sum(split)) if pad else (sum(split), len(split))

    splits: list[tuple[int, ...]] = [()]
    for rows in range(1, max_rows + 1):
        options = ((bucket, *splits[max(rows - bucket, 0)]) for bucket in reversed(buckets))
        splits.append(min(options, key=cost))
    return splits


def to_warm(
    warm: Warm, buckets: Sequence[int], serving: Callable[[int], Iterable[int]] | None = None
) -> list[int]:
    """The buckets that the `warm` setting names.

    One setting applies to every model, so a size need not be a bucket of this one. It stands
    for the buckets `serving` that size: by default, the one that covers it.
    """
    if isinstance(warm, str):
        return list(buckets) if warm == "all" else []
    if serving is None:
        return sorted({covering(buckets, size) for size in warm})
    return sorted({bucket for size in warm for bucket in serving(size)})
