"""Text to tokens and back, for clients that count. Unlike a prompt, it need not fit the context."""

from collections.abc import Sequence
from functools import partial

from serve.engines.cards import TextInput
from serve.tasks.chat.request import Chat
from serve.tasks.context import Context
from serve.tasks.prompts import Input, reserve_for_template, with_pictures
from serve.tasks.validation import blaming, check_token_ids

# What the tokenizer takes while it works, for each byte of a text or each token.
_WORK_BYTES = 128


async def tokenize(call: Context, input: Input) -> list[int]:
    """The tokens that the model would get for this prompt."""
    await reserve_for_template(call, input)
    input, expanded = await with_pictures(call, input)
    tokenizer, text = await call.tokenizer(), expanded.text if expanded else input.value
    with blaming(input.field):
        if isinstance(text, Chat):
            text = await call.decode(partial((await call.dialect()).render, text))
        if not isinstance(text, str):
            call.reserve(size=_WORK_BYTES * len(text), what="its tokens")
            vocab_size = call.card[TextInput].vocab_size
            await call.decode(partial(check_token_ids, input.field, text, vocab_size))
            return list(text)
        call.reserve(size=_WORK_BYTES * len(text.encode(errors="replace")), what="its tokens")
        special = input.wants_special_tokens(call.card, text)
        return await call.decode(partial(tokenizer.encode, text, special))


async def token_names(call: Context, tokens: Sequence[int]) -> list[str]:
    """As the vocabulary spells them."""
    tokenizer = await call.tokenizer()
    return await call.decode(lambda: list(map(tokenizer.token_name, tokens)))


async def detokenize(call: Context, tokens: Sequence[int]) -> str:
    """With its special tokens."""
    tokenizer = await call.tokenizer()
    call.reserve(size=_WORK_BYTES * len(tokens), what="its text")

    def decode() -> str:
        check_token_ids("tokens", tokens, call.card[TextInput].vocab_size)
        return tokenizer.decode(tokens, skip_special_tokens=False)

    return await call.decode(decode)
