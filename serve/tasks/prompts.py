"""A text, a chat or token ids, into tokens that fit the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quant.inputs.tokenizer import Tokenizer
from serve.engines.cards import TextInput
from serve.tasks.context import Context
from serve.tasks.validation import ContextLengthExceeded, InvalidField, blaming, brief

MAX_MESSAGES = 10_000
_TOKEN_BYTES = 40
# Ordinary text has fewer characters in a token than this.
_CHARACTERS_PER_TOKEN = 8
_PIECE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Chat:
    messages: Sequence[dict[str, str]]
    template_arguments: dict[str, Any]


Prompt = str | Chat | Sequence[int]


async def tokenize(call: Context, field: str, prompt: Prompt) -> list[int]:
    """Token ids that the model can take. Errors call the prompt `field`."""
    limits, tokenizer = call.card[TextInput], await call.tokenizer()
    if isinstance(prompt, str | Chat):
        tokens: Sequence[int] = await call.decode(lambda: _encode(field, prompt, tokenizer, limits))
    else:
        tokens = prompt
    if not tokens:
        raise InvalidField(field, "is empty")
    if len(tokens) >= limits.max_context:
        raise ContextLengthExceeded(
            field,
            f"has {len(tokens)} tokens, and the context of {limits.max_context} must hold them "
            "and at least one more",
        )
    for extreme in min(tokens), max(tokens):
        if not 0 <= extreme < limits.vocab_size:
            raise InvalidField(
                field, f"has the token id {brief(extreme)}, outside 0 to {limits.vocab_size - 1}"
            )
    call.reserve(size=len(tokens) * _TOKEN_BYTES, what="its tokens")
    return list(tokens)


def _encode(field: str, prompt: str | Chat, tokenizer: Tokenizer, limits: TextInput) -> list[int]:
    with blaming(field):
        if isinstance(prompt, Chat):
            text = tokenizer.render_chat(prompt.messages, **prompt.template_arguments)
        else:
            text = prompt
        if (at_least := _fewest_tokens(text, tokenizer, limits.max_context)) >= limits.max_context:
            raise ContextLengthExceeded(
                field,
                f"has {len(text)} characters, which are at least {at_least} tokens, and the "
                f"context is {limits.max_context}",
            )
        # A chat template writes BOS itself.
        return tokenizer.encode(text, isinstance(prompt, str)) if text else []


def _fewest_tokens(text: str, tokenizer: Tokenizer, context: int) -> int:
    """A cheap lower bound. Tokenizing a whole text takes hundreds of bytes for each token."""
    fewest = len(text) // tokenizer.longest_token
    if fewest >= context or len(text) < max(_CHARACTERS_PER_TOKEN * context, _PIECE_CHARACTERS):
        return fewest
    counted = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        counted += len(tokenizer.encode(text[start : start + _PIECE_CHARACTERS], False))
        if counted >= 2 * context:
            break
    return max(fewest, counted // 2)  # Cutting adds a few tokens, and never doubles them.
