"""Decides which tile of a picture the tower encodes next, and whose features are kept.

Like the scheduler, it touches no tensor. A tile is known by its digest, so requests share its
features wherever it stands in their prompts.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from serve.engines.generate.sequence import Sequence
from serve.engines.messages import Tile

# The oldest prompt gets one tile in this many, however many shorter ones pass it.
OLDEST_PERIOD = 4


class TileScheduler:
    def __init__(self, horizon: int, num_kept: int) -> None:
        """A tile is encoded once it is within `horizon` tokens of being read.

        The features of `num_kept` tiles outlast their use. A prefix hit ends at a block's end, so
        a second question about a picture reads the last few of them again.
        """
        self._horizon, self._num_kept = horizon, num_kept
        self._encoded: OrderedDict[bytes, None] = OrderedDict()  # Least recently used first.
        self._under_way: bytes | None = None
        self._num_begun = 0

    def num_ready(self, sequence: Sequence) -> int:
        """How many of its pending tokens can be computed now."""
        missing = self._first_missing(sequence)
        return max(missing.start - sequence.num_computed, 0) if missing else sequence.num_pending

    def choose(self, prefilling: Iterable[Sequence]) -> tuple[Sequence, Tile] | None:
        """The tile that is under way, unless nobody wants it any more."""
        wanted = [
            (each, tile)
            for each in prefilling
            if (tile := self._first_missing(each))
            and tile.start - each.num_computed < self._horizon
        ]
        chosen = next((each for each in wanted if each[1].digest == self._under_way), None)
        if chosen is None and wanted:
            self._num_begun += 1
            shortest = min(wanted, key=lambda each: each[0].num_pending)
            chosen = shortest if self._num_begun % OLDEST_PERIOD else wanted[0]
            self._under_way = chosen[1].digest
        return chosen

    def finish(self, tile: Tile) -> None:
        self._encoded[tile.digest] = None
        self._under_way = None

    def evict(self, running: Iterable[Sequence]) -> list[bytes]:
        """Forgets the features that are too many, of those that no running sequence will read."""
        if (excess := len(self._encoded) - self._num_kept) <= 0:
            return []
        needed = {tile.digest for each in running for tile in _unread(each)}
        evicted = [digest for digest in self._encoded if digest not in needed][:excess]
        for digest in evicted:
            del self._encoded[digest]
        return evicted

    def _first_missing(self, sequence: Sequence) -> Tile | None:
        for tile in _unread(sequence):
            if tile.digest not in self._encoded:
                return tile
            self._encoded.move_to_end(tile.digest)
        return None


def _unread(sequence: Sequence) -> Iterator[Tile]:
    return (tile for tile in sequence.request.tiles if tile.end > sequence.num_computed)
