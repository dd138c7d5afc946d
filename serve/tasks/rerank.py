"""rerank: documents in the order of their relevance to a query."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from serve.engines.cards import Rerank
from serve.tasks.classify import class_scores
from serve.tasks.context import Context
from serve.tasks.inputs import Items, Pair, TextOptions
from serve.tasks.texts import MAX_CHARACTERS
from serve.tasks.validation import InvalidField, check_count


@dataclass(slots=True)
class Ranked:
    index: int  # Among the request's documents.
    score: float


@dataclass(frozen=True)
class Ranking:
    results: list[Ranked]  # Best first.
    num_tokens: int


async def rerank(
    call: Context,
    query: str,
    documents: Sequence[str],
    top_n: int | None = None,
    options: TextOptions | None = None,
) -> Ranking:
    """A `top_n` of None or 0 keeps all."""
    task = call.card[Rerank]
    if (top_n or 0) < 0:
        raise InvalidField("top_n", f"is {top_n}, and must not be negative")
    check_count("query", len(query), "characters", MAX_CHARACTERS)
    pairs = Items("documents", [Pair(query, document) for document in documents], options)
    logits = np.concatenate(
        [row[task.position] for row in await call.encode(await pairs.rows(call))]
    )
    scores, best = class_scores(logits, task.scores), np.argsort(-logits, kind="stable")
    results = [Ranked(n, scores.item(n)) for n in best[: top_n or None].tolist()]
    return Ranking(results, pairs.num_tokens)
