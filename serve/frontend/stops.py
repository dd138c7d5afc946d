"""Stop strings in a text that arrives piece by piece."""

from collections.abc import Sequence


class StopScanner:
    """Passes on all the text before the first stop string, and no part of that string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, piece: str) -> str:
        """The text that is now safe to send. An ending that may begin a stop string is held."""
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            self._held = ""
            return text[: min(found)]
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held, once the text has ended."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
