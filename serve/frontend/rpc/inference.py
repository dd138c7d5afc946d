"""warmserve.v1.Inference: the typed API."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from functools import partial

from quant.inputs.tokenizer import Tokenizer
from serve.engines import cards
from serve.engines.messages import Logprob
from serve.errors import InvalidArgument
from serve.frontend.call import Call, Origin
from serve.frontend.rpc.router import Send, Servicer
from serve.frontend.service import Service
from serve.stubs import warmserve_pb2 as pb
from serve.tasks.classify import Prediction, classify
from serve.tasks.embed import embed
from serve.tasks.generate import Delta, Generation
from serve.tasks.inputs import Images
from serve.tasks.prompts import MAX_MESSAGES, Chat, Prompt, tokenize
from serve.tasks.sampling import SamplingParameters
from serve.tasks.validation import InvalidField, check_count


class Inference(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Inference"]

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Classify(self, request: pb.ClassifyRequest, origin: Origin) -> pb.ClassifyResponse:
        with self._service.admit(request.model, cards.Classify, origin, request.request_id) as call:
            images = Images("images", request.images)
            return await classify(call, images, request.top_k, partial(_classify_reply, call))

    async def Embed(self, request: pb.EmbedRequest, origin: Origin) -> pb.EmbedResponse:
        with self._service.admit(request.model, cards.Embed, origin, request.request_id) as call:
            vectors = await embed(call, Images("images", request.images), request.normalize)
            reply = pb.EmbedResponse(info=_info(call))
            for vector in vectors:
                reply.embeddings.add(values=vector.tolist())
            return reply

    async def Generate(self, request: pb.GenerateRequest, origin: Origin, send: Send) -> None:
        with self._service.admit(request.model, cards.Generate, origin, request.request_id) as call:
            given = {field.name: value for field, value in request.sampling.ListFields()}
            parameters = SamplingParameters.parse(given)
            prompt = await tokenize(call, *await _prompt(call, request))
            generation = Generation(call, prompt, parameters)
            tokenizer = await call.tokenizer()
            async with aclosing(generation.deltas()) as deltas:
                async for delta in deltas:
                    reply = await call.offload(
                        partial(_reply, delta, prompt, tokenizer), delta.size
                    )
                    if delta.finish_reason:
                        reply.finish_reason = delta.finish_reason
                        reply.usage.prompt_tokens = len(prompt)
                        reply.usage.generated_tokens = generation.generated_tokens
                        reply.usage.cached_tokens = generation.cached_tokens
                        reply.info.CopyFrom(_info(call))
                    await send(reply)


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


async def _prompt(call: Call, request: pb.GenerateRequest) -> tuple[str, Prompt]:
    """The field that holds the prompt, and the prompt."""
    given = [name for name in ("prompt", "messages", "prompt_tokens") if getattr(request, name)]
    if not given:
        raise InvalidArgument("The prompt is empty. Give prompt, messages or prompt_tokens")
    if len(given) > 1:
        raise InvalidArgument(f"Give only one of {' and '.join(given)}")
    if not request.messages:
        if request.template_arguments:
            raise InvalidField("template_arguments", "needs messages")
        return given[0], request.prompt or request.prompt_tokens
    check_count("messages", len(request.messages), "items", MAX_MESSAGES)
    messages = [{"role": message.role, "content": message.content} for message in request.messages]
    for n, message in enumerate(messages):
        if not message["role"]:
            raise InvalidField(f"messages[{n}].role", "is empty")
    arguments = await call.read_json("template_arguments", request.template_arguments)
    return "messages", Chat(messages, arguments)


def _reply(delta: Delta, prompt: list[int], tokenizer: Tokenizer) -> pb.GenerateResponse:
    reply = pb.GenerateResponse(text=delta.text, tokens=delta.tokens)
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
