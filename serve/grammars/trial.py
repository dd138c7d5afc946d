"""The process that `sandbox` starts. A job that passes a limit ends it, with a signal.

It reads a line of JSON, `[job, text]`, and writes one, `[result, why it failed]`.
"""

import json
import os
import re
import resource
import signal
import sys
import threading
from functools import partial

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from serve.grammars.limits import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS
from serve.grammars.matchers import index_tokens, new_matcher
from serve.grammars.refusals import explain

# Less than any thread of a replica has, so what fits here fits there.
_STACK_BYTES = 1 << 20
# More than any model has, as a grammar may name any of them by its id.
_NUM_TOKENS = 300_000
# Options of a rule that need llguidance to drive the sampler, or to take tokens back.
_UNSUPPORTED = re.compile(r"^[ \t]*[!?\w.-]+[ \t]*\[[^\]\n]*?\b(stop|temperature)[ \t]*=", re.M)


def _compile(tokens: LLTokenizer, grammar: str) -> tuple[str, str]:
    matcher = new_matcher(tokens, grammar)
    matcher.compute_bitmask()
    return "", explain(matcher.get_error())


def _to_lark(grammar: str) -> tuple[str, str]:
    if is_lark_syntax(grammar):
        option = _UNSUPPORTED.search(grammar)
        return grammar, f"a rule's option {option[1]!r} is not supported" if option else ""
    try:
        return gbnf_to_lark(grammar), ""
    except Exception as error:  # It raises plain Exception.
        return "", explain(f"the grammar is neither Lark nor GBNF: {error}")


def _serve() -> None:
    tokens = index_tokens([bytes([id]) if id < 256 else b"" for id in range(_NUM_TOKENS)])
    for line in sys.stdin:
        job, text = json.loads(line)
        run = partial(_compile, tokens) if job == "compile" else _to_lark
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
        answer = run(text)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    os.nice(10)  # Streams come first.
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_COMPILE_BYTES, MAX_COMPILE_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
