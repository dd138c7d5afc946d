"""classify: the likeliest classes of each input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from quant.options import ClassScores
from serve.engines.cards import Classify
from serve.engines.messages import Array
from serve.tasks.context import Context
from serve.tasks.inputs import Inputs
from serve.tasks.labels import zero_shot_head
from serve.tasks.validation import InvalidField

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
    labels: Sequence[str] = (),
    hypothesis_template: str | None = None,
) -> Reply:
    """`write` gets each input's predictions, best first. It runs in a thread if they are many.

    A zero-shot model chooses among `labels`, each of which it reads within the template.
    """
    task = call.card[Classify]
    if not task.zero_shot and (labels or hypothesis_template is not None):
        raise InvalidField(
            "labels" if labels else "hypothesis_template",
            f"is for zero-shot models, and {call.model_name!r} has classes of its own",
        )
    names = labels or task.labels
    top_k = min(top_k or DEFAULT_TOP_K, len(names))
    size = inputs.num_rows * top_k * PREDICTION_BYTES
    call.reserve(size=size, what="its predictions")
    rows = await inputs.rows(call)
    if task.zero_shot:
        head = await zero_shot_head(call, labels, hypothesis_template)
        size += inputs.num_rows * len(labels) * PREDICTION_BYTES  # Each is scored and sorted.
        logits = (head(row[task.position]) for row in await call.encode(rows))
    else:
        logits = (row[task.position] for row in await call.encode(rows))
    results = (_predictions(each, names, task.scores, top_k) for each in logits)
    return await call.offload(partial(write, results), size)


def _predictions(
    logits: Array, names: Sequence[str], function: ClassScores, top_k: int
) -> list[Prediction]:
    scores = class_scores(logits, function)
    return [
        Prediction(n, names[n], scores.item(n), logits.item(n))
        for n in np.argsort(-logits, kind="stable")[:top_k].tolist()
    ]


def class_scores(logits: Array, function: ClassScores) -> Array:
    if function == "none":
        return logits
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))  # The plain formula overflows.
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
