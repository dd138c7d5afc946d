"""Which layers share a block table, and which share a cache tensor.

A layer with a sliding window needs fewer blocks than one that sees the whole context. So that one
pool of equal blocks serves both, layers with the same window form groups of one size. Each group
has a block table of its own, and the i-th layers of all groups share a cache tensor:

    layer        0  1  2  3  4  5
    window       9  9  -  9  9  -
    group        1  2  0  1  2  0
    cache        0  0  0  1  1  1

A block is then one row of every cache tensor, and belongs to one group at a time.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

# Layers that do not fill their groups leave memory unused: at most this share of their own.
_MOST_PADDING = 1 / 6


class Place(NamedTuple):
    group: int
    cache: int


@dataclass(frozen=True)
class KvLayout:
    windows: tuple[int, ...]  # Of each group; 0 is none.
    group_size: int  # Which is also the number of cache tensors.
    places: tuple[Place, ...]  # Of each layer.

    @classmethod
    def of(cls, layer_windows: Sequence[int], max_context: int) -> Self:
        own = [window if window < max_context else 0 for window in layer_windows]
        counts = Counter(own)
        size = _group_size(counts.values())
        windows: list[int] = []
        places: dict[int, Place] = {}
        for window, count in sorted(counts.items()):
            num_groups = -(-count // size)
            # Dealt in turn, so that layer ranges which are alike stay so, and share their graphs.
            layers = (layer for layer, each in enumerate(own) if each == window)
            for rank, layer in enumerate(layers):
                places[layer] = Place(len(windows) + rank % num_groups, rank // num_groups)
            windows += [window] * num_groups
        return cls(tuple(windows), size, tuple(places[layer] for layer in range(len(own))))


def _group_size(counts: Collection[int]) -> int:
    """The largest that wastes little, since each group is one more table in every step."""
    divisors = {size for count in counts for size in range(1, count + 1) if count % size == 0}
    return max(
        size for size in divisors if all(-each % size <= each * _MOST_PADDING for each in counts)
    )
