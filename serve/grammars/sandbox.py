"""Tries each constraint in a process of its own, before a replica sees it.

llguidance's own limits have gaps: a long chain of rules overflows its stack, and a few lines of
schema can take it minutes and gigabytes. A thread could be neither stopped nor survived.
"""

import atexit
import json
import queue
import signal
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache

from serve.errors import ServeError
from serve.grammars.limits import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS, check_size
from serve.grammars.refusals import refusal

CACHED_TRIALS = 128

_DEATHS = {
    -signal.SIGPROF: f"compiling it takes over {MAX_COMPILE_SECONDS:g} s, the limit",
    -signal.SIGABRT: f"compiling it takes over {MAX_COMPILE_BYTES >> 20} MiB, the limit",
    -signal.SIGSEGV: "it has too long a chain of rules, references ($ref) or properties",
}
# As many as have been in use at once. Each ends when its input is closed.
_idle: queue.SimpleQueue[subprocess.Popen[str]] = queue.SimpleQueue()


def check(grammar: str) -> None:
    """Raises InvalidArgument, with the cause, unless this constraint can be enforced.

    It blocks, without the GIL, and remembers its verdicts. It needs no tokenizer.
    """
    check_size("constraint", len(grammar))
    _result("compile", grammar)


def to_lark(grammar: str) -> str:
    return _result("to_lark", grammar)


def _result(job: str, text: str) -> str:
    result, cause = _trial(job, text)
    if cause:
        raise refusal(cause)
    return result


@lru_cache(CACHED_TRIALS)
def _trial(job: str, text: str) -> tuple[str, str]:
    """A job of `serve.grammars.trial`: its result, or else why it failed."""
    process = _take_process()
    assert process.stdin
    assert process.stdout
    with suppress(BrokenPipeError):
        print(json.dumps([job, text]), file=process.stdin, flush=True)
    if answer := process.stdout.readline():
        _idle.put(process)
        result, cause = json.loads(answer)
        return result, cause
    process.communicate()
    if process.returncode not in _DEATHS:
        raise ServeError(f"the process that checks constraints ended with {process.returncode}")
    return "", _DEATHS[process.returncode]


def _take_process() -> subprocess.Popen[str]:
    with suppress(queue.Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            process.communicate()
        return process
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "serve.grammars.trial"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A panic may quote the user's text.
        text=True,
        start_new_session=True,  # Ctrl-C is the frontend's business.
    )


@atexit.register
def _stop_idle() -> None:
    while not _idle.empty():
        _idle.get().communicate()
