"""Embeddings, reranking and zero-shot classification, beside the same models in float32."""

import asyncio
import base64
import heapq
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import numpy as np
import orjson
from scipy.stats import spearmanr

from loadtest.compare import encoder_models, served
from loadtest.compare.encoder_models import OnnxRuntime, SentenceTransformers, export_int8
from loadtest.compare.isolation import in_new_process, isolated
from loadtest.compare.scoreboard import Scoreboard, fastest
from loadtest.errors import LoadTestError
from loadtest.inputs.sentences import Sentences
from serve.client import Client
from serve.engines.messages import Array, unit_vectors
from serve.tasks.labels import DEFAULT_TEMPLATE

IN_FLIGHT = 4
QUERIES, CANDIDATES = 100, 20
FLOAT, SERVER = "sentence-transformers float32", "warmserve"


def embeddings(
    board: Scoreboard, model: str, scheme: str, sentences: Sentences, batch: int
) -> None:
    texts = sentences.texts
    with served.serving(model, f"--scheme={scheme}") as server, ExitStack() as stack:

        def ours(in_flight: int) -> Array:
            return asyncio.run(_embed_over_http(server.http_url, texts, batch, in_flight))

        def our_rate(in_flight: int) -> float:
            start = time.perf_counter()
            return len(ours(in_flight)) / (time.perf_counter() - start)

        our_vectors = ours(IN_FLIGHT)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peers = {
            name: stack.enter_context(isolated(OnnxRuntime, file, texts, batch))
            for name, file in in_new_process(export_int8, model, scratch).items()
        }
        original = stack.enter_context(isolated(SentenceTransformers, model, texts, batch))
        quickest = fastest({name: peer.rate for name, peer in peers.items()}, rate=True)
        [peer_name] = quickest

        work = f"{len(texts)} texts in batches of {batch}"
        rates = board.race(
            work,
            "texts/s",
            {
                **quickest,
                FLOAT: original.rate,
                f"{SERVER} over HTTP, {IN_FLIGHT} in flight": lambda: our_rate(IN_FLIGHT),
                f"{SERVER} over HTTP, one at a time": lambda: our_rate(1),
            },
        )
        del rates[peer_name]
        board.record("The same rounds, over float32", "texts/s", rates)

        vectors = {FLOAT: original.vectors(), peer_name: peers[peer_name].vectors()}
        vectors[SERVER] = our_vectors
    truth = vectors[FLOAT]
    cosines = {name: _cosines(each, truth).min() for name, each in vectors.items() if name != FLOAT}
    board.note("Least cosine with float32", "", {n: float(v) for n, v in cosines.items()})
    if scores := sentences.scores:
        similar = {name: _cosines(each[::2], each[1::2]) for name, each in vectors.items()}
        correlations = {name: _spearman(each, scores) for name, each in similar.items()}
        board.note(f"Spearman with {len(scores)} scores", "", correlations)


def rerank(board: Scoreboard, model: str, scheme: str, sentences: Sentences) -> None:
    """Every other text is a query, and the rest are the documents."""
    queries, documents = sentences.texts[::2], sentences.texts[1::2]
    if len(distinct := list(dict.fromkeys(documents))) < 2:
        raise LoadTestError("An order needs at least four different sentences.")
    sample = queries[:: max(1, len(queries) // QUERIES)][:QUERIES]
    own = [(query, [document]) for query, document in zip(queries, documents, strict=False)]
    searches = [(query, _candidates(query, distinct)) for query in sample]

    with served.serving(model, f"--scheme={scheme}") as server, Client(server.address) as client:
        ours = np.array([score for each in own + searches for score in _scores(client, *each)])
    pairs = [(query, document) for query, found in own + searches for document in found]
    truth = in_new_process(encoder_models.cross_encoder_scores, model, pairs)

    whole = _spearman(ours[: len(own)], truth[: len(own)])
    board.note(f"Spearman with float32, {len(own)} pairs", "", {SERVER: whole})
    ours, truth = (each[len(own) :].reshape(len(searches), -1) for each in (ours, truth))
    orders = list(map(_spearman, ours, truth))
    work = f"{len(searches)} queries of {ours.shape[1]} documents"
    board.note(f"Spearman, {work}", "", {"mean": float(np.mean(orders)), "least": min(orders)})
    same = float(np.mean(ours.argmax(1) == truth.argmax(1)))
    board.note(f"First choice as in float32, {work}", "%", {SERVER: 100 * same})


def zero_shot(
    board: Scoreboard, model: str, scheme: str, pictures: list[bytes], labels: list[str]
) -> None:
    with served.serving(model, f"--scheme={scheme}") as server, Client(server.address) as client:
        replies = [client.classify(picture, labels=labels, top_k=1) for picture in pictures]
    ours = np.array([reply.results[0].predictions[0].index for reply in replies])
    texts = [DEFAULT_TEMPLATE.format(label) for label in labels]
    truth = in_new_process(encoder_models.first_choices, model, pictures, texts)
    work = f"First choice as in float32, {len(pictures)} pictures and {len(labels)} labels"
    board.note(work, "%", {SERVER: 100 * float(np.mean(ours == truth))})


async def _embed_over_http(url: str, texts: list[str], batch: int, in_flight: int) -> Array:
    """In the order given, and as base64, which OpenAI's client also asks for."""
    slots = asyncio.Semaphore(in_flight)

    async def embed(session: aiohttp.ClientSession, part: list[str]) -> bytes:
        body = {"input": part, "encoding_format": "base64"}
        async with slots, session.post(f"{url}/v1/embeddings", json=body) as response:
            reply = await response.read()
        if not response.ok:
            raise LoadTestError(f"Our server refused: {reply.decode(errors='replace')}")
        return b"".join(base64.b64decode(each["embedding"]) for each in orjson.loads(reply)["data"])

    async with aiohttp.ClientSession() as session:
        parts = (texts[start : start + batch] for start in range(0, len(texts), batch))
        replies = await asyncio.gather(*(embed(session, part) for part in parts))
    return np.frombuffer(b"".join(replies), "<f4").reshape(len(texts), -1)


def _candidates(query: str, documents: list[str]) -> list[str]:
    """What a search by words would hand to a reranker."""
    asked = set(query.lower().split())

    def overlap(document: str) -> float:
        words = set(document.lower().split())
        return len(asked & words) / max(1, len(asked | words))

    return heapq.nlargest(CANDIDATES, documents, overlap)


def _scores(client: Client, query: str, documents: list[str]) -> list[float]:
    results = sorted(client.rerank(query, documents).results, key=lambda each: each.index)
    return [each.relevance_score for each in results]


def _cosines(one: Array, other: Array) -> Array:
    return (unit_vectors(one) * unit_vectors(other)).sum(1)


def _spearman(one: Array, other: Array | list[float]) -> float:
    return float(spearmanr(one, other).statistic)
