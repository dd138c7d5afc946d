"""Finds a peer's best settings for a job."""

import json
import math
import time
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from loadtest.compare.peers.base import Job, Peer, Settings, making
from loadtest.errors import LoadTestError
from loadtest.output.terminal import plain_console
from quant import system

# A timing shorter than this is mostly noise, and is taken again.
_STEADY_SECONDS, _MOST_TIMINGS = 0.6, 3


class Trials:
    """Turns one knob at a time on a shortened job, and keeps what is faster.

    Every timing is kept in `file`, so a later run takes only those that are still missing.
    """

    def __init__(self, file: Path, seconds: float) -> None:
        """A peer begins no further timing for a job once it has spent `seconds` on it."""
        self._file, self._seconds = file, seconds
        try:
            text = file.read_bytes() if file.exists() else b"{}"
            self._timings = TypeAdapter(dict[str, dict[str, float]]).validate_json(text)
        except ValidationError:
            raise LoadTestError(f"{file} is damaged. Delete it to try settings anew.") from None

    def best(self, peer: Peer, bits: int, job: Job) -> Settings:
        knobs = peer.knobs(bits, job)
        case = f"{peer.name}, {job}, {system.cpu_name()}, {system.usable_cpus()} threads"
        timings = self._timings.setdefault(case, {})
        left = self._seconds

        best = {knob: values[0] for knob, values in knobs.items()}
        untried = 0
        for knob, values in knobs.items():
            candidates = [best | {knob: value} for value in values]
            for settings in candidates:
                if describe(settings) not in timings and left > 0:
                    peer.weights(settings["weights"])  # Making them is no part of the trial.
                    start = time.monotonic()
                    timings[describe(settings)] = self._time(peer, settings, job.shortened())
                    left -= time.monotonic() - start
                    self._save()
            untried += sum(describe(settings) not in timings for settings in candidates[1:])
            best = min(candidates, key=lambda each: timings.get(describe(each), math.inf))
        if untried:
            _say(f"{peer.name}, {job}: --trial-seconds left {untried} of its settings untried.")
        return best

    def _save(self) -> None:
        """Without failures: their cause may pass, and should be told again if it has not."""
        timings = {
            case: {settings: seconds for settings, seconds in own.items() if seconds < math.inf}
            for case, own in self._timings.items()
        }
        with making(self._file) as draft:
            draft.write_text(json.dumps(timings, indent=1))

    @staticmethod
    def _time(peer: Peer, settings: Settings, job: Job) -> float:
        """A peer's version or the model's shape may rule a setting out. That one is never best."""
        trial = f"Trial of {job} for {peer.name}, {describe(settings)}"
        try:
            with peer.timer(settings, job) as measure:
                timings = [measure()]
                while len(timings) < _MOST_TIMINGS and sum(timings) < _STEADY_SECONDS:
                    timings.append(measure())
        except LoadTestError as error:
            _say(f"{trial}: {error}")
            return math.inf
        _say(f"{trial}: {min(timings):.3f} s")
        return min(timings)


def describe(settings: Settings) -> str:
    return ", ".join(filter(None, settings.values()))


def _say(line: str) -> None:
    plain_console(stderr=True).print(line, soft_wrap=True)
