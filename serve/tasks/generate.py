"""generate: a prompt's continuation, as text that grows token by token."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from quant.inputs.tokenizer import Detokenizer, Tokenizer
from quant.sources.generation import GenerationDefaults
from serve.engines.cards import Generate, TextInput
from serve.engines.messages import FinishReason, Logprob, TextRequest, TextUpdate
from serve.errors import FailedPrecondition
from serve.tasks.context import Context
from serve.tasks.sampling import SamplingParameters
from serve.tasks.stops import StopScanner

_LOGPROB_BYTES = 128


def model_defaults(call: Context) -> GenerationDefaults:
    """Those of the model's generation_config.json, for a protocol that follows them."""
    defaults = call.card[Generate].defaults
    if defaults.unsupported:
        raise FailedPrecondition(
            f"The generation config of {call.model_name} asks for "
            f"{', '.join(defaults.unsupported)}, which is not supported. Serve the model with "
            "--no-generation-config to ignore its defaults"
        )
    return defaults


@dataclass(slots=True)
class Delta:
    """What is new in a text. The last one has a finish reason."""

    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob] | None
    finish_reason: FinishReason | None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs

    @property
    def size(self) -> int:
        """The bytes of its log-probabilities, which are what can make a reply slow to write."""
        tables = self.logprobs, self.prompt_logprobs
        return _LOGPROB_BYTES * sum(len(each) * (len(each[0].top) + 1) for each in tables if each)


class _Reader:
    """Turns one text's tokens into characters, up to its stop string."""

    def __init__(self, tokenizer: Tokenizer, parameters: SamplingParameters) -> None:
        self._tokenizer = tokenizer
        self._parameters = parameters
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopScanner(parameters.stop, parameters.include_stop_str_in_output)
        self._count = 0

    def read(self, update: TextUpdate) -> Delta:
        """Goes token by token, so that the text is the same however updates were merged."""
        stops, tokens, finish_reason = self._stops, update.tokens, update.finish_reason
        text = ""
        for count, token in enumerate(tokens, 1):
            text += self._add(token, is_end=finish_reason == "stop" and count == len(tokens))
            if stops.stopped:
                logprobs = update.logprobs[:count]
                return Delta(text, tokens[:count], logprobs, update.prompt_logprobs, "stop")
        if finish_reason:
            text += stops.add(self._detokenizer.finish()) + stops.finish()
            finish_reason = "stop" if stops.stopped else finish_reason
        return Delta(text, tokens, update.logprobs, update.prompt_logprobs, finish_reason)

    def _add(self, token: int, is_end: bool) -> str:
        parameters = self._parameters
        is_special = token in self._tokenizer.special_ids
        # An end token counts, but is no part of the text.
        hidden = (is_special and parameters.skip_special_tokens) or (
            is_end and not parameters.include_stop_str_in_output
        )
        if is_special or hidden:
            piece = self._tokenizer.token_bytes(token).decode(errors="replace")
        else:
            piece = self._detokenizer.add(token)
        self._count += 1
        if self._count <= parameters.min_tokens:
            return "" if hidden else piece
        return self._stops.add(piece, hidden)


class Generation:
    """One text. Making it validates the request, and nothing runs until it is read."""

    def __init__(self, call: Context, prompt: list[int], parameters: SamplingParameters) -> None:
        self.prompt = prompt
        self.generated_tokens = 0
        self.cached_tokens = 0
        self._call = call
        self._parameters = parameters
        sampling = parameters.resolve(len(prompt), call.card[TextInput])
        # Log-probabilities weigh far more than the request did.
        for tokens, alternatives in [
            (len(prompt), sampling.prompt_logprobs),
            (sampling.max_tokens, sampling.logprobs),
        ]:
            if alternatives is not None:
                size = tokens * (alternatives + 1) * _LOGPROB_BYTES
                call.reserve(size=size, what=f"log-probabilities for {tokens} tokens of each text")
        self._request = TextRequest(call.id, prompt, sampling)

    async def deltas(self) -> AsyncGenerator[Delta]:
        """The text as it grows. Closing this cancels it, and so does a stop string."""
        call = self._call
        reader = _Reader(await call.tokenizer(), self._parameters)
        updates = call.generate(self._request)
        previous = call.started
        waiting_since: float | None = call.started
        try:
            async with aclosing(updates):
                async for update in updates:
                    now = time.monotonic()
                    self._note_wait(now, waiting_since)
                    delta = reader.read(update)
                    self._measure(update, len(delta.tokens), now - previous)
                    previous, waiting_since = now, None
                    if delta.finish_reason:
                        break
                    yield delta
                    # Time spent on a slow reader is not time spent waiting for the model.
                    waiting_since = time.monotonic()
        finally:
            self._note_wait(time.monotonic(), waiting_since)
        yield delta

    async def whole(self) -> Delta:
        """All the deltas in one."""
        whole = Delta("", [], [], None, None)
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                whole.extend(delta)
        return whole

    def _measure(self, update: TextUpdate, tokens: int, seconds: float) -> None:
        series, timing = self._call.series, self._call.timing
        if self.generated_tokens:
            for _ in range(tokens):
                series.inter_token.observe(seconds / tokens)
        elif tokens:
            series.first_token.observe(seconds)
            for _ in range(tokens - 1):  # They came together with the first.
                series.inter_token.observe(0)
            series.prompt_tokens.inc(len(self.prompt))
            self.cached_tokens = update.cached_tokens
        series.generated_tokens.inc(tokens)
        self.generated_tokens += tokens
        timing.queue = update.queue_seconds
        timing.compute = update.compute_seconds
        timing.batch_size = update.batch_size

    def _note_wait(self, now: float, since: float | None) -> None:
        if since is not None:
            timing = self._call.timing
            timing.longest_wait = max(timing.longest_wait or 0.0, now - since)


def generations(
    call: Context, prompt: list[int], parameters: SamplingParameters, n: int
) -> list[Generation]:
    """A prompt's n choices."""
    return [Generation(call, prompt, parameters.of_choice(index)) for index in range(n)]
