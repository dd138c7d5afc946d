"""The workload that the settings ask for, made to fit one model."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from loadtest import workloads
from loadtest.errors import LoadTestError
from loadtest.inputs.pictures import read_pictures
from loadtest.inputs.prompts import Prompt, read_prompts
from loadtest.inputs.sentences import read_pairs
from loadtest.inputs.trace import read_trace
from loadtest.requests import Kind, Model
from loadtest.settings import Inputs
from loadtest.workloads import Lengths, TextStyle

_DOCUMENTS, _LABELS = 16, 16
_QUERY_TOKENS = Lengths(4, 12)


class Unfit(Exception):
    """Why the workload is not for a model."""


@dataclass(frozen=True)
class Workload:
    description: str
    requests: Iterator[Any]  # Endless, and shared by the stages of a series.
    arrivals: Iterator[tuple[float, Any]] | None = None  # A trace's own.
    notes: tuple[str, ...] = ()


class Sources:
    """Reads the user's files at once, so that a bad one is reported before any load is sent."""

    def __init__(self, settings: Inputs) -> None:
        self._settings = settings
        self._pictures = read_pictures(settings.images) if settings.images else None
        self._prompts = _read_texts(settings.prompts) if settings.prompts else None
        self._trace = read_trace(settings.trace) if settings.trace else None

    @property
    def kinds(self) -> set[Kind]:
        """The kinds of model that the settings describe a load for; all, if they describe none."""
        settings = self._settings
        if settings.chat_images:
            return {"text"}
        given = settings.model_fields_set
        answers = bool(given & {"trace", "output_tokens"}) or self.has_chat
        answers |= settings.task == "generate"
        texts = bool(given & {"prompts", "prompt_tokens"})
        encodes = bool(settings.batch or settings.labels or settings.task not in (None, "generate"))
        described: dict[Kind, bool] = {
            "vision": bool(given & {"images", "image_size"}),
            "text": answers or "chat" in given or (texts and not encodes),
            "encoder": texts and not answers,
            "tensor": "shape" in given,
        }
        if kinds := {kind for kind, is_described in described.items() if is_described}:
            return kinds
        return {"vision", "encoder"} if encodes else set(described)

    def fit(self, model: Model) -> Model:
        """The model with the kind of input and the one task that it gets. Raises `Unfit`."""
        settings = self._settings
        task = settings.task or ("classify" if settings.labels else model.task)
        if model.tasks and task not in model.tasks:
            raise Unfit(f"{model.name} can only {' and '.join(model.tasks)}")
        forms = _forms(model, task)
        if not (kinds := [kind for kind in forms if kind in self.kinds]):
            raise Unfit(f"{model.name} is {a_model(model.kind)}")
        if model.inputs and settings.labels and not model.takes("labels"):
            raise Unfit(f"{model.name} is no zero-shot model")
        if model.inputs and settings.chat_images and not model.takes("image"):
            raise Unfit(f"{model.name} takes no pictures")
        return replace(model, kind=kinds[0], tasks=(task,))

    @property
    def has_chat(self) -> bool:
        given = self._prompts or ()
        return self._settings.chat or any(not isinstance(p.content, str) for p in given)

    @property
    def trace_seconds(self) -> float:
        return self._trace[-1].seconds * self._settings.time_scale if self._trace else 0.0

    def workload(self, model: Model) -> Workload:
        if model.kind == "tensor":
            return self._tensor(model)
        if model.kind == "text":
            return self._with_pictures(self._text(model))
        workload = self._vision() if model.kind == "vision" else self._encoder(model)
        labels = self._settings.labels
        if not (labels or (model.task == "classify" and model.takes("labels"))):
            return workload
        labels = labels or workloads.synthetic_labels(_LABELS)
        return replace(
            workload,
            description=f"{workload.description}, among {len(labels)} labels",
            requests=(replace(each, labels=labels) for each in workload.requests),
        )

    def _vision(self) -> Workload:
        description, pictures = self._files()
        batch = self._settings.batch or 1
        return Workload(description + _in_each(batch), workloads.images(pictures, batch))

    def _files(self) -> tuple[str, list[bytes]]:
        settings = self._settings
        if self._pictures:
            return f"{len(self._pictures)} pictures from {settings.images}", self._pictures
        width, height = settings.image_size
        pictures = workloads.synthetic_pictures(width, height, seed=settings.seed)
        return f"synthetic JPEG pictures of {width}×{height}", pictures

    def _encoder(self, model: Model) -> Workload:
        settings, lengths = self._settings, self._settings.prompt_tokens
        notes: tuple[str, ...] = ()
        if self._prompts:
            description = f"{len(self._prompts)} texts from {settings.prompts}"
            texts = queries = cast(Iterator[str], itertools.cycle(p.content for p in self._prompts))
        else:
            description = f"synthetic texts of {lengths} tokens"
            texts = workloads.sentences(lengths, settings.seed)
            queries = workloads.sentences(_QUERY_TOKENS, settings.seed)
            if model.max_context and lengths.high + 3 * lengths.spread > model.max_context:
                notes = (f"The model reads only {model.max_context} tokens of a text.",)
        reranks = model.task == "rerank"
        batch = settings.batch or (_DOCUMENTS if reranks else 1)
        requests = workloads.texts(texts, batch, queries if reranks else None)
        return Workload(f"{model.task} {description}{_in_each(batch)}", requests, notes=notes)

    def _with_pictures(self, workload: Workload) -> Workload:
        if not (count := self._settings.chat_images):
            return workload
        description, files = self._files()
        pictures = itertools.cycle(files) if self._pictures else workloads.unseen(files)
        add = partial(workloads.with_pictures, pictures=pictures, count=count)
        return Workload(
            f"{workload.description}, with {description}{_in_each(count)}",
            map(add, workload.requests),
            workload.arrivals and ((due, add(request)) for due, request in workload.arrivals),
            workload.notes,
        )

    def _tensor(self, model: Model) -> Workload:
        shapes = dict(self._settings.shape)
        names = [spec.name for spec in model.inputs]
        if unknown := sorted(shapes.keys() - set(names)):
            raise LoadTestError(f"{model.name} has no input {unknown[0]!r}, only {names}.")
        requests = workloads.random_tensors(model.inputs, shapes, self._settings.seed)
        return Workload("random tensors", requests)

    def _text(self, model: Model) -> Workload:
        settings = self._settings
        style = TextStyle(
            max_context=settings.max_context or model.max_context,
            chat=settings.chat,
            ignore_eos=not self._prompts if settings.ignore_eos is None else settings.ignore_eos,
        )
        prompt, output = settings.prompt_tokens, settings.output_tokens
        if self._prompts:
            description = f"{len(self._prompts)} prompts from {settings.prompts}"
            return Workload(
                description, workloads.given_text(self._prompts, output, style, settings.seed)
            )
        if not self._trace:
            description = f"synthetic prompts of {prompt} tokens, answers of {output}"
            requests = workloads.synthetic_text(prompt, output, style, settings.seed)
            notes = _cut_note(style, prompt.high + 3 * prompt.spread + output.high)
            return Workload(description, requests, notes=notes)

        scales = settings.time_scale, settings.length_scale
        endless = workloads.replay(itertools.cycle(self._trace), style, *scales)
        longest = max(row.prompt_tokens + row.output_tokens for row in self._trace)
        return Workload(
            f"{settings.trace}, with times ×{scales[0]:g} and lengths ×{scales[1]:g}",
            (request for _, request in endless),
            workloads.replay(self._trace, style, *scales),
            _cut_note(style, round(longest * settings.length_scale)),
        )


def _cut_note(style: TextStyle, longest: int) -> tuple[str, ...]:
    if longest <= style.room:
        return ()
    return (f"Requests of over {style.room} tokens are shortened to fit the context.",)


def a_model(*kinds: Kind) -> str:
    words = " or ".join(kinds)
    return f"{'an' if words.startswith('e') else 'a'} {words} model"


def _read_texts(path: Path) -> list[Prompt]:
    pairs = read_pairs(path)
    return list(map(Prompt, pairs.texts)) if pairs else read_prompts(path)


def _forms(model: Model, task: str) -> list[Kind]:
    """The kinds of request that can do a task, the likeliest first."""
    if model.kind == "text" and task != "generate":  # Only warmserve tells an encoder apart.
        return ["encoder", "vision"]
    if model.kind == "vision" and model.takes("text"):
        return ["vision", "encoder"]
    return [model.kind]


def _in_each(count: int) -> str:
    return f", {count} in each request" if count > 1 else ""
