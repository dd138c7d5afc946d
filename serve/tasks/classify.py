"""classify: the likeliest classes of each input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from quant.options import ClassScores
from serve.engines.cards import Classify
from serve.engines.messages import Array
from serve.tasks.context import Context
from serve.tasks.inputs import Inputs

DEFAULT_TOP_K = 5
PREDICTION_BYTES = 128  # What one class of one row takes while its reply is written.

Reply = TypeVar("Reply")


@dataclass(slots=True)
class Prediction:
    index: int
    label: str
    score: float
    logit: float


async def classify(
    call: Context,
    inputs: Inputs,
    top_k: int | None,
    write: Callable[[Iterator[list[Prediction]]], Reply],
) -> Reply:
    """`write` gets each input's predictions, best first. It runs in a thread if they are many."""
    task = call.card[Classify]
    top_k = min(top_k or DEFAULT_TOP_K, len(task.labels))
    size = inputs.num_rows * top_k * PREDICTION_BYTES
    call.reserve(size=size, what="its predictions")
    rows = await call.encode(await inputs.rows(call))
    results = (_predictions(row[task.position], task, top_k) for row in rows)
    return await call.offload(partial(write, results), size)


def _predictions(logits: Array, task: Classify, top_k: int) -> list[Prediction]:
    scores = _scores(logits, task.scores)
    return [
        Prediction(n, task.labels[n], scores.item(n), logits.item(n))
        for n in np.argsort(-logits, kind="stable")[:top_k].tolist()
    ]


def _scores(logits: Array, function: ClassScores) -> Array:
    if function == "none":
        return logits
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))  # The plain formula overflows.
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
