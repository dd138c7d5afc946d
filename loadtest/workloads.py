"""Endless streams of requests, and the times at which an open loop sends them."""

import io
import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from PIL import Image

from loadtest.errors import LoadTestError
from loadtest.inputs.prompts import Prompt
from loadtest.inputs.trace import TraceRow
from loadtest.requests import EncodeRequest, Message, TensorRequest, TensorSpec, TextRequest

R = TypeVar("R")

MAX_TOKENS = 10_000_000

# Words that are one token each in the tokenizers of common models. Made-up prompts are text, not
# token ids, because text is what every protocol takes.
_VOCABULARY = """
    the of and to in is that for it with as was on be at by this had not are but from or have an
    they which one you were all we when there can been has more if will would about up out them
    then some so what time into only other new could these two may first any like now over such
    our even most made after also many must before back through years where much your way well
    down should because each just those people how too little state good very make world still
    own see work long here get both between life being under never day same another know while
"""
_WORDS = _VOCABULARY.split()


@dataclass(frozen=True)
class Lengths:
    """A distribution of token counts: uniform over a range, or log-normal if `spread` is set."""

    low: int
    high: int
    spread: int = 0  # The standard deviation around a mean of `low`.

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `128`, the range `64-256`, or a mean and standard deviation `128~40`."""
        match = re.fullmatch(r"\s*(\d{1,7})\s*(?:([-~])\s*(\d{1,7})\s*)?", text)
        if match:
            first, second = int(match[1]), int(match[3] or match[1])
            if match[2] == "~" and first > 0:
                return cls(first, first, second)
            if 0 < first <= second:
                return cls(first, second)
        raise ValueError("write a length such as 128, a range 64-256, or a mean and spread 128~40")

    def draw(self, rng: random.Random) -> int:
        if not self.spread:
            return rng.randint(self.low, self.high)
        variance = math.log1p((self.spread / self.low) ** 2)
        length = rng.lognormvariate(math.log(self.low) - variance / 2, math.sqrt(variance))
        return min(max(1, round(length)), MAX_TOKENS)

    def __str__(self) -> str:
        if self.spread:
            return f"{self.low}~{self.spread}"
        return f"{self.low}-{self.high}" if self.high > self.low else str(self.low)


@dataclass(frozen=True)
class TextStyle:
    """How text requests are made, whatever gives their lengths."""

    max_context: int | None = None  # Made-up requests are cut to fit.
    chat: bool = False  # Send a plain prompt as a user's message.
    ignore_eos: bool = True

    def request(self, prompt: str | tuple[Message, ...], max_tokens: int) -> TextRequest:
        if self.chat and isinstance(prompt, str):
            prompt = (Message("user", prompt),)
        return TextRequest(prompt, max_tokens, self.ignore_eos)

    @property
    def room(self) -> int:
        """The most tokens of a made-up prompt and its answer."""
        if self.max_context is None:
            return MAX_TOKENS
        # A tokenizer may add a start token, and a chat template adds a few dozen.
        return max(2, self.max_context - (64 if self.chat else 2))

    def made_up(self, prompt_tokens: int, output_tokens: int) -> TextRequest:
        """A request of these lengths, shortened in proportion if there is no room for it.

        The words follow no seed, so that a prefix cache cannot flatter a repeated run.
        """
        prompt_tokens, output_tokens = max(1, prompt_tokens), max(1, output_tokens)
        if (total := prompt_tokens + output_tokens) > self.room:
            output_tokens = max(1, output_tokens * self.room // total)
            prompt_tokens = self.room - output_tokens
        return self.request(words(prompt_tokens), output_tokens)


def words(count: int) -> str:
    return " ".join(random.choices(_WORDS, k=count))


def synthetic_text(
    prompt: Lengths, output: Lengths, style: TextStyle, seed: int = 0
) -> Iterator[TextRequest]:
    rng = random.Random(seed)
    while True:
        yield style.made_up(prompt.draw(rng), output.draw(rng))


def given_text(
    prompts: Sequence[Prompt], output: Lengths, style: TextStyle, seed: int = 0
) -> Iterator[TextRequest]:
    """The prompts over and over. `output` serves those that set no length of their own."""
    rng = random.Random(seed)
    for prompt in itertools.cycle(prompts):
        yield style.request(prompt.content, prompt.max_tokens or output.draw(rng))


def replay(
    trace: Iterable[TraceRow], style: TextStyle, time_scale: float = 1, length_scale: float = 1
) -> Iterator[tuple[float, TextRequest]]:
    """The trace once, with each request's time. A `time_scale` of 0.5 is twice as fast."""
    for row in trace:
        lengths = round(row.prompt_tokens * length_scale), round(row.output_tokens * length_scale)
        yield row.seconds * time_scale, style.made_up(*lengths)


def images(pictures: Sequence[bytes], batch: int = 1) -> Iterator[EncodeRequest]:
    return (EncodeRequest(pictures=each) for each in _batches(itertools.cycle(pictures), batch))


def sentences(lengths: Lengths, seed: int = 0) -> Iterator[str]:
    rng = random.Random(seed)
    while True:
        yield words(lengths.draw(rng))


def texts(
    source: Iterator[str], batch: int, queries: Iterator[str] | None = None
) -> Iterator[EncodeRequest]:
    for each in _batches(source, batch):
        yield EncodeRequest(each, query=next(queries) if queries else "")


def synthetic_labels(count: int) -> tuple[str, ...]:
    return tuple(_WORDS[-count:])


def with_pictures(request: TextRequest, pictures: Iterator[bytes], count: int) -> TextRequest:
    return replace(request, pictures=tuple(itertools.islice(pictures, count)))


def _batches(endless: Iterator[R], size: int) -> Iterator[tuple[R, ...]]:
    while True:
        yield tuple(itertools.islice(endless, size))


def unseen(jpegs: Sequence[bytes]) -> Iterator[bytes]:
    """Synthetic pictures over and over, each time with other pixels, which no prefix cache has.

    Encoding one would hold up the load, so only the start of its quantization table is redrawn.
    """
    for jpeg in itertools.cycle(jpegs):
        table = jpeg.index(b"\xff\xdb") + 5  # After the marker, the length and the table's number.
        steps = bytes(random.choices(range(2, 8), k=16))
        yield jpeg[: table + 1] + steps + jpeg[table + 1 + len(steps) :]


def synthetic_pictures(width: int, height: int, count: int = 8, seed: int = 0) -> list[bytes]:
    """JPEG files of blotches and grain, so that there is detail to decode, as in a photo."""
    rng = np.random.default_rng(seed)
    pictures = []
    for _ in range(count):
        blotches = Image.fromarray(rng.integers(0, 224, (12, 16, 3), dtype=np.uint8))
        smooth = np.asarray(blotches.resize((width, height), Image.Resampling.BICUBIC))
        grain = rng.integers(0, 32, (height, width, 1), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(np.minimum(smooth, 224) + grain).save(file, "JPEG", quality=85)
        pictures.append(file.getvalue())
    return pictures


def random_tensors(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int, ...]], seed: int = 0
) -> Iterator[TensorRequest]:
    """A batch of one, unless `shapes` says otherwise. Integers are 0 or 1: valid ids and masks."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for spec in inputs:
        if spec.dtype not in np.sctypeDict:
            raise LoadTestError(f"Cannot make up {spec.dtype} values for the input {spec.name}.")
        shape = shapes.get(spec.name)
        if shape is None:
            if -1 in spec.shape[1:]:
                raise LoadTestError(
                    f"The input {spec.name} has the free shape {list(spec.shape)}. "
                    f"Fix it with --shape {spec.name}=SIZExSIZE."
                )
            shape = tuple(map(abs, spec.shape))
        floating = np.dtype(spec.dtype).kind == "f"
        values = rng.standard_normal(shape) if floating else rng.integers(0, 2, shape)
        tensors[spec.name] = values.astype(spec.dtype)
    return itertools.repeat(TensorRequest(tensors))


def poisson(
    requests: Iterable[R], rate: float, count: int, seed: int = 0
) -> Iterator[tuple[float, R]]:
    """`count` requests with the seconds at which each is due, `rate` a second on average.

    Given their number, Poisson arrivals are sorted uniform draws. Drawing them so keeps the
    bursts, and makes even a short run offer exactly the rate that was asked for.
    """
    rng = random.Random(seed)
    due, end = 0.0, count / rate
    for remaining, request in zip(range(count, 0, -1), requests, strict=False):
        due += (end - due) * (1 - rng.random() ** (1 / remaining))
        yield due, request
