"""Decoding with speculation beside decoding without, each on a server of its own."""

import asyncio
import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from loadtest.compare import served
from loadtest.compare.scoreboard import Scoreboard, in_turn
from loadtest.errors import LoadTestError
from loadtest.processes import ServerProcess
from serve.client import AsyncClient, Client, Prompt

OFF = "off"
STREAMS = 16
BATCHES = 3  # In each round. One batch takes too little time to show a loss of a few percent.
COUNTERS = ("warmserve_draft_tokens_total", "warmserve_accepted_draft_tokens_total")

PASSAGE = (
    "The ferry leaves the north pier at ten past seven, weather allowing, and calls at three "
    "islands before noon. Bicycles travel free, but must be tied to the rail on the lower deck. "
    "Passengers for the lighthouse should tell the purser early, because the boat stops there "
    "only on request, and never at low tide. Soup and coffee are sold behind the wheelhouse until "
    "the second landing. In winter the last crossing is moved forward by an hour, so that the "
    "crew can be home before dark. Lost gloves, hats and umbrellas are kept for a month in the "
    "harbour office, next to the fish market, and are then given to the school for its spring fair."
)
# It is continued, not answered: small models do not reliably obey an order to repeat a text.
COPY_PROMPT = f"Notice:\n{PASSAGE}\n\nThe same notice again:\n{PASSAGE[:31]}"


@dataclass
class Decoding:
    """What one server decoded, from each batch's first token to its last."""

    tokens: int = 0
    seconds: float = 0
    drafted: float = 0
    accepted: float = 0
    answers: list[list[int]] = field(default_factory=list)

    def __add__(self, other: "Decoding") -> "Decoding":
        return Decoding(*(own + vars(other)[name] for name, own in vars(self).items()))


# For each way to speculate, each round's decoding.
Rounds = dict[str, list[Decoding]]


def compare(
    board: Scoreboard,
    model: str,
    scheme: str,
    *,
    ways: Sequence[str],
    jobs: Collection[str],
    categories: Mapping[str, Sequence[str]],
    sample: int,
    new_tokens: int,
) -> None:
    """Each of `ways` is a value of --speculate."""
    chats = {name: [_chat(text) for text in texts] for name, texts in categories.items()}
    with ExitStack() as stack:
        servers = {
            way: stack.enter_context(
                served.serving(model, f"--scheme={scheme}", f"--speculate={way}")
            )
            for way in dict.fromkeys([OFF, *ways])
        }

        def race(work: str, batches: Sequence[Sequence[Prompt]], rounds: int) -> Rounds:
            board.announce(work)
            results = _take_turns(servers, batches, new_tokens, rounds)
            _record(board, work, results)
            return results

        if "stream" in jobs:
            each = [
                race(f"One stream, {name}", [[chat] for chat in own[:sample]], board.rounds)
                for name, own in chats.items()
            ]
            _record(board, "One stream, over all", _together(each))
        if "batch" in jobs:
            mixed = filter(None, itertools.chain(*itertools.zip_longest(*chats.values())))
            batch = list(itertools.islice(itertools.cycle(mixed), STREAMS))
            race(f"{STREAMS} streams", [batch], board.rounds * BATCHES)
        if "copy" in jobs:
            work = "An answer that copies its prompt"
            race(work, [[COPY_PROMPT]], board.rounds)
            board.note(work, "%", {"its share that is a copy": _copied(servers[OFF], new_tokens)})


def _together(races: Sequence[Rounds]) -> Rounds:
    """Round by round, so that each category weighs as much as its time."""
    return {
        way: [sum(parts, Decoding()) for parts in zip(*(race[way] for race in races), strict=True)]
        for way in races[0]
    }


def _copied(server: ServerProcess, new_tokens: int) -> float:
    """How many percent of the answer to COPY_PROMPT are one stretch of the passage."""
    with Client(server.address) as client:
        answer = client.generate(COPY_PROMPT, max_tokens=new_tokens, temperature=0).text
    match = SequenceMatcher(a=PASSAGE, b=answer, autojunk=False).find_longest_match()
    return 100 * match.size / max(len(answer), 1)


def _chat(text: str) -> Prompt:
    return [{"role": "user", "content": text}]


def _take_turns(
    servers: Mapping[str, ServerProcess],
    batches: Sequence[Sequence[Prompt]],
    new_tokens: int,
    rounds: int,
) -> Rounds:
    results = {way: [Decoding() for _ in range(rounds)] for way in servers}
    for turn, (round, batch) in enumerate(itertools.product(range(rounds), batches)):
        if len(batch) > 1 and round == 0:
            # Fills the prefix caches, so that no stream waits for another's prefill.
            for server in servers.values():
                decode(server, batch, 1)
        for way in in_turn(servers, turn):
            results[way][round] += decode(servers[way], batch, new_tokens)
    return results


def decode(server: ServerProcess, prompts: Sequence[Prompt], new_tokens: int) -> Decoding:
    """Answers end where the model ends them: past that it repeats itself, which flatters drafts."""

    async def run() -> Decoding:
        before = await served.counters(server, COUNTERS)
        async with AsyncClient(server.address) as client:
            streams = await asyncio.gather(
                *(served.arrivals(client, prompt, max_tokens=new_tokens) for prompt in prompts)
            )
        after = await served.counters(server, COUNTERS)
        times = [at for stream in streams for at, _ in stream]
        return Decoding(
            tokens=sum(len(tokens) for stream in streams for _, tokens in stream[1:]),
            seconds=max(times) - min(times),
            drafted=after[0] - before[0],
            accepted=after[1] - before[1],
            answers=[[token for _, tokens in stream for token in tokens] for stream in streams],
        )

    return asyncio.run(run())


def _record(board: Scoreboard, work: str, results: Rounds) -> None:
    if not all(each.tokens for rounds in results.values() for each in rounds):
        raise LoadTestError(f"{work}: the answers were too short to time. Raise --sample.")
    rates = {
        f"--speculate {way}": [each.tokens / each.seconds for each in rounds]
        for way, rounds in results.items()
    }
    board.record(work, "tokens/s", rates)
    totals = {way: sum(rounds, Decoding()) for way, rounds in results.items()}
    plain = totals.pop(OFF).answers
    for way, total in totals.items():
        same = sum(a == b for a, b in zip(plain, total.answers, strict=True))
        shares = {f"{way}: identical answers, of {len(plain)}": 100 * same / len(plain)}
        accepted = 100 * total.accepted / max(total.drafted, 1)
        shares[f"{way}: accepted drafts, of {total.drafted:.0f}"] = accepted
        board.note(work, "%", shares)
