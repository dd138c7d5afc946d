"""warmserve.v1.Inference: the typed API."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from functools import partial

import numpy as np

from quant.inputs.tokenizer import Tokenizer
from quant.options import ClassScores
from serve.engines.messages import Array, Logprob, TextCard, VisionCard
from serve.errors import InvalidArgument
from serve.frontend.call import PREDICTION_BYTES, Call, Origin, check_row_count
from serve.frontend.rpc.router import Send, Servicer
from serve.frontend.sampling import SamplingParameters
from serve.frontend.service import Service
from serve.frontend.text import MAX_MESSAGES, Chat, Delta, Generation, Prompt, tokenize
from serve.frontend.validation import InvalidField, check_count
from serve.stubs import warmserve_pb2 as pb

DEFAULT_TOP_K = 5


class Inference(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Inference"]

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Classify(self, request: pb.ClassifyRequest, origin: Origin) -> pb.ClassifyResponse:
        with self._service.admit(request.model, VisionCard, origin, request.request_id) as call:
            card = call.model.card
            assert isinstance(card, VisionCard)
            if not card.labels:
                raise InvalidField("model", f"{call.model.name} has no classifier. Use Embed")
            top_k = min(request.top_k or DEFAULT_TOP_K, len(card.labels))
            check_row_count("images", len(request.images))
            size = len(request.images) * top_k * PREDICTION_BYTES
            call.reserve(size=size, what="its predictions")
            rows = await call.run_images("images", request.images)
            results = (_classification(logits, card, top_k) for logits, _ in rows)
            reply = partial(pb.ClassifyResponse, results=results, info=_info(call))
            return await call.offload(reply, size)

    async def Embed(self, request: pb.EmbedRequest, origin: Origin) -> pb.EmbedResponse:
        with self._service.admit(request.model, VisionCard, origin, request.request_id) as call:
            reply = pb.EmbedResponse()
            for _, embedding in await call.run_images("images", request.images):
                if request.normalize:
                    embedding = embedding / max(np.linalg.norm(embedding), 1e-12)
                reply.embeddings.add(values=embedding.tolist())
            reply.info.CopyFrom(_info(call))
            return reply

    async def Generate(self, request: pb.GenerateRequest, origin: Origin, send: Send) -> None:
        with self._service.admit(request.model, TextCard, origin, request.request_id) as call:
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
        model=call.model.name,
        queue_seconds=call.timing.queue,
        compute_seconds=call.timing.compute,
        batch_size=call.timing.batch_size,
    )


def _scores(logits: Array, kind: ClassScores) -> Array:
    if kind == "none":
        return logits
    if kind == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))  # The plain formula overflows.
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def _classification(logits: Array, card: VisionCard, top_k: int) -> pb.Classification:
    labels, scores = card.labels, _scores(logits, card.class_scores)
    return pb.Classification(
        predictions=[
            pb.Prediction(index=n, label=labels[n], probability=scores[n], logit=logits[n])
            for n in np.argsort(-logits, kind="stable")[:top_k].tolist()
        ]
    )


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
