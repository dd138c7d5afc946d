"""warmserve.v1.Inference: the typed API."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from functools import partial

from quant.inputs.tokenizer import Tokenizer
from serve.engines import cards
from serve.engines.messages import Logprob
from serve.frontend.call import Call, Origin
from serve.frontend.rpc.generate_request import read_constraint, read_input, read_sampling
from serve.frontend.rpc.router import Send, Servicer
from serve.frontend.service import Service
from serve.stubs import warmserve_pb2 as pb
from serve.tasks.classify import Prediction, classify
from serve.tasks.embed import embed
from serve.tasks.generate import Generation
from serve.tasks.inputs import Items
from serve.tasks.prompts import prepare
from serve.tasks.reader import Delta
from serve.tasks.tokenize import detokenize, token_names, tokenize


class Inference(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Inference"]

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Classify(self, request: pb.ClassifyRequest, origin: Origin) -> pb.ClassifyResponse:
        with self._service.admit(request.model, cards.Classify, origin, request.request_id) as call:
            images = Items("images", request.images)
            return await classify(call, images, request.top_k, partial(_classify_reply, call))

    async def Embed(self, request: pb.EmbedRequest, origin: Origin) -> pb.EmbedResponse:
        with self._service.admit(request.model, cards.Embed, origin, request.request_id) as call:
            vectors = await embed(call, Items("images", request.images), request.normalize)
            reply = pb.EmbedResponse(info=_info(call))
            for vector in vectors:
                reply.embeddings.add(values=vector.tolist())
            return reply

    async def Generate(self, request: pb.GenerateRequest, origin: Origin, send: Send) -> None:
        with self._service.admit(request.model, cards.Generate, origin, request.request_id) as call:
            parameters = await call.offload(partial(read_sampling, request), call.size)
            constraint = read_constraint(request)
            prompt = await prepare(call, await read_input(call, request), constraint)
            generation = Generation(call, prompt, parameters)
            tokenizer = await call.tokenizer()
            async with aclosing(generation.deltas()) as deltas:
                async for delta in deltas:
                    reply = await call.offload(
                        partial(_reply, delta, prompt.tokens, tokenizer), delta.size
                    )
                    if delta.finish_reason:
                        reply.finish_reason = delta.finish_reason
                        reply.usage.prompt_tokens = len(prompt.tokens)
                        reply.usage.generated_tokens = generation.generated_tokens
                        reply.usage.cached_tokens = generation.cached_tokens
                        reply.usage.reasoning_tokens = generation.reasoning_tokens
                        reply.info.CopyFrom(_info(call))
                    await send(reply)

    async def Tokenize(self, request: pb.TokenizeRequest, origin: Origin) -> pb.TokenizeResponse:
        asked = request.request
        with self._service.admit(asked.model, cards.Generate, origin, asked.request_id) as call:
            tokens = await tokenize(call, await read_input(call, asked))
            names = await token_names(call, tokens) if request.return_token_strs else []
            context = call.card.max_context
            return pb.TokenizeResponse(tokens=tokens, token_strs=names, max_context=context)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, origin: Origin
    ) -> pb.DetokenizeResponse:
        with self._service.admit(request.model, cards.Generate, origin, request.request_id) as call:
            return pb.DetokenizeResponse(text=await detokenize(call, request.tokens))


def _info(call: Call) -> pb.ReplyInfo:
    return pb.ReplyInfo(
        request_id=call.id,
        model=call.model_name,
        queue_seconds=call.timing.queue,
        compute_seconds=call.timing.compute,
        batch_size=call.timing.batch_size,
    )


def _classify_reply(call: Call, results: Iterator[list[Prediction]]) -> pb.ClassifyResponse:
    reply = pb.ClassifyResponse(info=_info(call))
    for predictions in results:
        add = reply.results.add().predictions.add
        for each in predictions:
            add(index=each.index, label=each.label, probability=each.score, logit=each.logit)
    return reply


def _reply(delta: Delta, prompt: list[int], tokenizer: Tokenizer) -> pb.GenerateResponse:
    reply = pb.GenerateResponse(
        text=delta.text, reasoning_content=delta.reasoning, tokens=delta.tokens
    )
    for part in delta.calls:
        reply.tool_calls.add(index=part.index, id=part.id, name=part.name, arguments=part.text)
    if delta.logprobs:
        reply.logprobs.extend(_logprobs(delta.tokens, delta.logprobs, tokenizer))
    if delta.prompt_logprobs:
        reply.prompt_logprobs.extend(_logprobs(prompt[1:], delta.prompt_logprobs, tokenizer))
    return reply


def _logprobs(
    tokens: Sequence[int], logprobs: Sequence[Logprob], tokenizer: Tokenizer
) -> Iterator[pb.TokenLogprob]:
    for token, logprob in zip(tokens, logprobs, strict=True):
        entry = pb.TokenLogprob(
            token=token, piece=tokenizer.token_bytes(token), logprob=logprob.value
        )
        for other, value in logprob.top:
            entry.top.add(token=other, piece=tokenizer.token_bytes(other), logprob=value)
        yield entry
