"""The labels of zero-shot classification, as vectors that are computed once."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from serve.engines.cards import Classify, Embed
from serve.engines.messages import Array
from serve.tasks.context import Context
from serve.tasks.texts import TextOptions, text_rows
from serve.tasks.validation import ContextLengthExceeded, InvalidField, brief, check_count

MAX_LABELS = 4096
MAX_LABEL_CHARACTERS = 1024
CACHED_LABELS = 16384  # For each model, in each frontend.
DEFAULT_TEMPLATE = "This is a photo of {}."  # That of transformers' pipeline.


async def zero_shot_head(
    call: Context, labels: Sequence[str], template: str | None
) -> Callable[[Array], Array]:
    """What turns one input's embedding into its logits."""
    zero_shot = call.card[Classify].zero_shot
    assert zero_shot is not None
    weights = zero_shot.scale * await _label_vectors(call, labels, template)
    return lambda embedding: weights @ embedding + zero_shot.bias


async def _label_vectors(call: Context, labels: Sequence[str], template: str | None) -> Array:
    """float32 [labels, width], each of length 1."""
    texts = _hypotheses(labels, DEFAULT_TEMPLATE if template is None else template)
    task, cache = call.card[Embed], call.label_cache
    call.reserve(size=8 * len(texts) * task.width, what="its labels")
    # Taken now, since other requests change the cache while this one waits.
    known = {text: cache[text] for text in texts if text in cache}
    places = {text: n for n, text in enumerate(texts) if text not in known}
    call.series.label_cache_hits.inc(len(known))
    call.series.label_cache_misses.inc(len(places))
    if places:
        new = {n: text for text, n in places.items()}
        try:  # Cut, two labels might read the same.
            rows, _ = await text_rows(call, "labels", new, TextOptions(truncate=False))
        except ContextLengthExceeded as error:
            problem = f"has more than {call.card.max_context} tokens with its template"
            raise ContextLengthExceeded(error.field, problem) from None
        vectors = (row[task.position] for row in await call.encode(rows))
        known.update(zip(places, vectors, strict=True))
    _remember(cache, known)
    return np.array([known[text] for text in texts])


def _hypotheses(labels: Sequence[str], template: str) -> list[str]:
    if not labels:
        raise InvalidField("labels", "is required, since the model has no classes of its own")
    check_count("labels", len(labels), "items", MAX_LABELS)
    check_count("hypothesis_template", len(template), "characters", MAX_LABEL_CHARACTERS)
    if template.count("{}") != 1:
        raise InvalidField(
            "hypothesis_template", f"needs one {{}} for the label: {brief(template)}"
        )
    for n, label in enumerate(labels):
        check_count(f"labels[{n}]", len(label), "characters", MAX_LABEL_CHARACTERS)
        if not label.strip():
            raise InvalidField(f"labels[{n}]", "is empty")
    return [template.replace("{}", label) for label in labels]


def _remember(cache: OrderedDict[str, Array], vectors: dict[str, Array]) -> None:
    cache.update(vectors)
    for text in vectors:
        cache.move_to_end(text)
    while len(cache) > CACHED_LABELS:
        cache.popitem(last=False)
