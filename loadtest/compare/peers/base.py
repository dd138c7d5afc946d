"""What a peer of `compare text` is."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Protocol

from loadtest.compare.scoreboard import Measure
from loadtest.errors import LoadTestError

# A value for each knob. "weights" is always one of them.
Settings = Mapping[str, str]
# The values that each knob can take, the likeliest best first.
Knobs = Mapping[str, Sequence[str]]


class Job(NamedTuple):
    """Every stream reads a prompt of its own, and then chooses `new_tokens`."""

    prompt: int
    new_tokens: int
    streams: int = 1

    def __str__(self) -> str:
        return f"{self.prompt:,} + {self.new_tokens} tokens × {self.streams}"

    def shortened(self) -> "Job":
        """For a trial. Prefill keeps its share of the work, and a prompt stays long or short."""
        times = 4 if self.new_tokens > self.prompt else max(self.prompt // 2048, 1)
        return Job(max(self.prompt // times, 1), max(self.new_tokens // times, 1), self.streams)


class Peer(Protocol):
    name: str

    def knobs(self, bits: int, job: Job) -> Knobs:
        """Those that can matter to the job, the weightiest first."""

    def weights(self, kind: str) -> Path:
        """The file of a value of the knob "weights". It is made unless it is there."""

    def timer(self, settings: Settings, job: Job) -> AbstractContextManager[Measure]:
        """Each call does the job, and returns its seconds without those of loading the model.

        Between calls, the peer leaves the cores alone.
        """


def run(command: Sequence[object], advice: str, env: Mapping[str, str] | None = None) -> str:
    """All that a peer's program prints. `advice` says how to get a program that is missing."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise LoadTestError(f"Cannot run {words[0]}: {error.strerror}. {advice}") from None
    if result.returncode:
        raise LoadTestError(f"{words[0]} failed: {last_words(result.stdout)}")
    return result.stdout


def last_words(output: str) -> str:
    return " ".join(output.strip().splitlines()[-2:])


@contextmanager
def making(path: Path) -> Iterator[Path]:
    """Where to write `path`, so that a later run never takes half a file for a whole one."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        draft.replace(path)
