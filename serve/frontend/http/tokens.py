"""vLLM's /tokenize and /detokenize."""

from pydantic import Field, StrictInt

from serve.frontend.call import Call
from serve.frontend.http.openai_chat import ChatFields, read_chat
from serve.frontend.http.replies import Json
from serve.tasks import tokenize as task
from serve.tasks.prompts import Input
from serve.tasks.validation import Fields, InvalidField


class TokenizeBody(ChatFields):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    async def input(self, call: Call) -> Input:
        if self.messages and self.prompt is None:
            return Input("messages", await read_chat(call, self), self.add_special_tokens)
        if self.messages or self.prompt is None:
            raise InvalidField("prompt", "give either this or messages")
        if self.tools:
            raise InvalidField("tools", "needs messages")
        return Input("prompt", self.prompt, self.add_special_tokens)


class DetokenizeBody(Fields):
    model: str = ""
    tokens: list[StrictInt] = Field(fail_fast=True)


async def tokenize(call: Call, body: TokenizeBody) -> Json:
    tokens = await task.tokenize(call, await body.input(call))
    return {
        "count": len(tokens),
        "max_model_len": call.card.max_context,
        "tokens": tokens,
        "token_strs": await task.token_names(call, tokens) if body.return_token_strs else None,
    }


async def detokenize(call: Call, body: DetokenizeBody) -> Json:
    return {"prompt": await task.detokenize(call, body.tokens)}
