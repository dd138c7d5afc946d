"""The sampling parameters of a text request, checked the same way for every protocol."""

import secrets
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from serve.engines.messages import Sampling, TextCard
from serve.frontend.validation import Fields, InvalidField

DEFAULT_MAX_TOKENS = 256
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_listed),
]


class SamplingFields(Fields):
    """What all protocols call by the same name."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)  # Clients say "every token" with 0 or with -1.
    top_p: float = Field(1.0, gt=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False


class SamplingParameters(SamplingFields):
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None

    def resolve(self, prompt_tokens: int, card: TextCard) -> Sampling:
        """Fills in the defaults, and checks that the prompt and its answer fit the context."""
        room = card.max_context - prompt_tokens
        if self.max_tokens is not None and self.max_tokens > room:
            raise InvalidField(
                "max_tokens",
                f"{self.max_tokens} and the prompt's {prompt_tokens} tokens exceed the context "
                f"of {card.max_context}. Ask for at most {room}",
            )
        return Sampling(
            max_tokens=self.max_tokens or min(DEFAULT_MAX_TOKENS, room),
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            temperature=self.temperature,
            top_k=self.top_k if 0 < self.top_k < card.vocab_size else 0,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            ignore_eos=self.ignore_eos,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )
