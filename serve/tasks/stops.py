"""Stop strings in a text that arrives piece by piece."""

from collections.abc import Sequence
from itertools import compress


class StopScanner:
    """Passes on all the text before the first stop string, and that string only if asked to."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self._visible: list[bool] = []  # For each held character.
        self.stopped = False

    def add(self, piece: str, hidden: bool = False) -> str:
        """The text that is now safe to send. An ending that may begin a stop string is held.

        A hidden piece is a special token. It is never passed on, and only a stop string that
        spells it out in full can match it.
        """
        if hidden and not any(piece in stop for stop in self._stops):
            return ""
        if not self._stops:
            return piece
        text = self._held = self._held + piece
        self._visible += [not hidden] * len(piece)
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            start, stop = min(found)
            last = self._release(start + len(stop) if self._include_stop else start)
            self._held, self._visible = "", []
            return last
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        return self._release(safe)

    def finish(self) -> str:
        """What was held, once the text has ended."""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held, self._visible = self._held[count:], self._visible[count:]
        return text

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
