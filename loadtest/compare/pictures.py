"""A question about a picture: our server's first token, beside transformers' in its own process."""

import asyncio
import base64
import io
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import torch
from PIL import Image

from loadtest.compare import served
from loadtest.compare.isolation import in_new_process, isolated
from loadtest.compare.scoreboard import Scoreboard, in_turn
from loadtest.errors import LoadTestError
from loadtest.processes import ServerProcess
from quant import system
from quant.execute.runtime import Runtime
from quant.inputs.images import decode_image
from quant.inputs.tiles import split
from quant.models.tower import TowerConfig
from quant.options import LoadOptions
from quant.runners.decoder import BLOCK_SIZE, Chunk, DecoderRunner
from quant.runners.tower import TowerRunner
from quant.sources.source import Source
from quant.tools.evaluation import kl_divergence
from serve.engines.messages import Array

FLOAT, SERVER = "transformers float32", "warmserve, over HTTP"
AGAIN = "warmserve, a second question"
QUESTIONS = "Describe this picture.", "What is its main colour?"
ANSWER_TOKENS = 48


@dataclass(frozen=True)
class Answer:
    first_token_seconds: float
    tokens: list[int]  # The prompt's too.
    logits: Array  # For each token of the answer.


def compare(board: Scoreboard, model: str, pictures: list[bytes]) -> None:
    source = Source.open(model)
    if source.tower_family is None:
        raise LoadTestError(f"{model} takes no pictures in a chat. Name one such as SmolVLM.")
    # A picture that came before would be found in the server's caches.
    pictures = list(dict.fromkeys(pictures))[: board.rounds]
    if len(pictures) < board.rounds:
        raise LoadTestError(f"{board.rounds} rounds need as many different pictures.")

    work, answers = "First token about a new picture", list[Answer]()
    seconds: dict[str, list[float]] = {FLOAT: [], SERVER: [], AGAIN: []}
    with served.serving(model) as server, isolated(Transformers, source.folder) as original:
        board.announce(work)
        Image.new("RGB", (64, 8)).save(strip := io.BytesIO(), "PNG")  # Of few tiles, to warm up.
        original.answer(strip.getvalue(), 1)
        first_token_seconds(server, strip.getvalue(), QUESTIONS[0])
        for round, picture in enumerate(pictures):
            for name in in_turn([FLOAT, SERVER], round):
                if name == FLOAT:
                    answers.append(original.answer(picture, ANSWER_TOKENS))
                    seconds[FLOAT].append(answers[-1].first_token_seconds)
                else:
                    for own, question in zip([SERVER, AGAIN], QUESTIONS, strict=True):
                        seconds[own].append(first_token_seconds(server, picture, question))
    board.record(work, "s", seconds)

    work = f"Along transformers' answers, {sum(len(each.logits) for each in answers)} tokens"
    board.announce(work)
    ours = in_new_process(logits_along, model, pictures, answers)
    theirs = torch.from_numpy(np.concatenate([each.logits for each in answers]))
    logits = torch.from_numpy(ours)
    agreement = float((logits.argmax(1) == theirs.argmax(1)).float().mean())
    board.note(work, "", {"mean KL from float32": float(kl_divergence(theirs, logits).mean())})
    board.note(work, "%", {"same first choice": 100 * agreement})


def first_token_seconds(server: ServerProcess, picture: bytes, question: str) -> float:
    url = f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}

    async def run() -> float:
        start = time.perf_counter()
        async with aiohttp.request(
            "POST", f"{server.http_url}/v1/chat/completions", json=body
        ) as reply:
            text = await reply.text()
        if not reply.ok:
            raise LoadTestError(f"The server refused a picture: {text}")
        return time.perf_counter() - start

    return asyncio.run(run())


class Transformers:
    def __init__(self, folder: Path) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_num_threads(system.usable_cpus())
        self._processor: Any = transformers.AutoProcessor.from_pretrained(folder)
        build = transformers.AutoModelForImageTextToText.from_pretrained
        self._model: Any = build(folder, dtype=torch.float32).eval()

    def answer(self, picture: bytes, max_tokens: int) -> Answer:
        """Greedy. Its time runs from the picture's file, as the server's does."""
        times = [time.perf_counter()]

        def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        image = {"type": "image", "image": Image.open(io.BytesIO(picture))}
        chat = [{"role": "user", "content": [image, {"type": "text", "text": QUESTIONS[0]}]}]
        inputs = self._processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = self._model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_tokens,
            logits_processor=[note_time],
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens, logits = output.sequences[0].tolist(), torch.cat(output.logits).numpy()
        return Answer(times[1] - times[0], tokens, logits)


def logits_along(model: str, pictures: list[bytes], answers: list[Answer]) -> Array:
    """Ours for each token of the answers. The server would give only the likeliest few."""
    source = Source.open(model)
    config, runtime = TowerConfig.read(source), Runtime(LoadOptions(device="cpu"), source=source)
    assert config is not None
    longest = max(len(each.tokens) for each in answers)
    num_blocks = -(-longest // BLOCK_SIZE)
    tower = TowerRunner(source, runtime, config)
    groups = len(source.family.read_config(source).kv_layout(longest).windows)
    decoder = DecoderRunner(
        source,
        runtime,
        num_blocks=groups * num_blocks,
        max_context=longest,
        max_sequences=1,
        max_tokens=longest,
        takes_features=True,
    )
    preprocessing, logits = config.vision.preprocessing, []
    for picture, answer in zip(pictures, answers, strict=True):
        tokens = answer.tokens[:-1]
        places = [place for place, token in enumerate(tokens) if token == config.format.token]
        tiles = split(preprocessing, decode_image(picture, preprocessing))
        features = [
            (start, rows)
            for start, tile in zip(places[:: config.format.tokens_per_tile], tiles, strict=False)
            for rows in tower.encode(tile)
            if rows is not None
        ]
        used = -(-len(tokens) // BLOCK_SIZE)
        tables = [range(group * used, (group + 1) * used) for group in range(groups)]
        hidden = decoder.forward([Chunk(tokens, 0, tables, len(answer.logits), features)])
        logits += [decoder.logits(rows) for rows in hidden.split(decoder.head_buckets[-1])]
    return torch.cat(logits).numpy()
