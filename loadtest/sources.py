"""The workload that the settings ask for, made to fit one model."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from loadtest import workloads
from loadtest.errors import LoadTestError
from loadtest.inputs.pictures import read_pictures
from loadtest.inputs.prompts import read_prompts
from loadtest.inputs.trace import read_trace
from loadtest.requests import Kind, Model, Request
from loadtest.settings import Inputs
from loadtest.workloads import TextStyle


@dataclass(frozen=True)
class Workload:
    description: str
    requests: Iterator[Request]  # Endless, and shared by the stages of a series.
    arrivals: Iterator[tuple[float, Request]] | None = None  # A trace's own.
    notes: tuple[str, ...] = ()


class Sources:
    """Reads the user's files at once, so that a bad one is reported before any load is sent."""

    def __init__(self, settings: Inputs) -> None:
        self._settings = settings
        self._pictures = read_pictures(settings.images) if settings.images else None
        self._prompts = read_prompts(settings.prompts) if settings.prompts else None
        self._trace = read_trace(settings.trace) if settings.trace else None

    @property
    def kinds(self) -> set[Kind]:
        """The kinds of model that the settings describe a load for; all, if they describe none."""
        options: dict[Kind, set[str]] = {
            "vision": {"images", "image_size"},
            "text": {"prompts", "trace", "prompt_tokens", "output_tokens", "chat"},
            "tensor": {"shape"},
        }
        given = self._settings.model_fields_set
        return {kind for kind, names in options.items() if names & given} or set(options)

    @property
    def has_chat(self) -> bool:
        given = self._prompts or ()
        return self._settings.chat or any(not isinstance(p.content, str) for p in given)

    @property
    def trace_seconds(self) -> float:
        return self._trace[-1].seconds * self._settings.time_scale if self._trace else 0.0

    def workload(self, model: Model) -> Workload:
        make = {"vision": self._vision, "text": self._text, "tensor": self._tensor}[model.kind]
        return make(model)

    def _vision(self, _: Model) -> Workload:
        settings = self._settings
        if self._pictures:
            description = f"{len(self._pictures)} pictures from {settings.images}"
            return Workload(description, workloads.images(self._pictures))
        width, height = settings.image_size
        pictures = workloads.synthetic_pictures(width, height, seed=settings.seed)
        return Workload(f"synthetic JPEG pictures of {width}×{height}", workloads.images(pictures))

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
