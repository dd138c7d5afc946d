"""A language model through our gRPC, beside llama.cpp and transformers in process."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from loadtest.compare import served
from loadtest.compare.isolation import isolated
from loadtest.compare.llama_cpp import LlamaCpp
from loadtest.compare.scoreboard import Measure, Scoreboard, fastest
from quant import system
from quant.sources.source import Source
from serve.client import Client

STREAMS, SHORT_PROMPT, NEW_TOKENS, LONG_PROMPT, SYSTEM_PROMPT = 16, 16, 128, 512, 500
FLOAT = "transformers float32"


class Transformers:
    def __init__(self, folder: Path) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_num_threads(system.usable_cpus())
        torch.set_grad_enabled(False)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def rate(self, streams: int, prompt: int, new_tokens: int) -> float:
        """Tokens a second: of the prompt, or of new tokens if any are asked for."""
        import torch

        tokens = torch.tensor([served.random_prompt(prompt) for _ in range(streams)])

        def seconds(count: int) -> float:
            options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
            start = time.perf_counter()
            self._model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
            return time.perf_counter() - start

        if new_tokens:
            return streams * new_tokens / (seconds(1 + new_tokens) - seconds(1))
        return streams * prompt / seconds(1)


def compare(board: Scoreboard, model: str, llama: LlamaCpp, gguf: Path, text: Path | None) -> None:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = {kind: llama.quantize(gguf, kind, scratch) for kind in ("Q8_0", "Q4_0", "Q4_K_M")}
        llama.check_build(files["Q8_0"])
        original = stack.enter_context(isolated(Transformers, Source.open(model).folder))
        int8, int4 = (
            stack.enter_context(served.serving(model, f"--scheme={scheme}"))
            for scheme in ("w8a8", "w4a8")
        )

        def peer(kind: str, rate: Callable[..., float], *arguments: int) -> dict[str, Measure]:
            variants: dict[str, Measure] = {
                f"llama.cpp {kind}{', flash attention' * flash}": partial(
                    rate, files[kind], *arguments, flash
                )
                for flash in (False, True)
            }
            return fastest(variants, rate=True)

        def ours(address: str, streams: int) -> Measure:
            return partial(served.decoding_rate, address, streams, SHORT_PROMPT, NEW_TOKENS)

        def first_token(prompt: list[int]) -> float:
            return served.first_token_seconds(int8.address, prompt)

        races: dict[str, dict[str, Measure]] = {
            "One stream": {
                **peer("Q8_0", llama.rate, 0, NEW_TOKENS),
                FLOAT: partial(original.rate, 1, SHORT_PROMPT, NEW_TOKENS // 8),
                "warmserve w8a8": ours(int8.address, 1),
            },
            f"{STREAMS} streams": {
                **peer("Q8_0", llama.batched_rate, STREAMS, SHORT_PROMPT, NEW_TOKENS),
                FLOAT: partial(original.rate, STREAMS, SHORT_PROMPT, NEW_TOKENS // 16),
                "warmserve w8a8": ours(int8.address, STREAMS),
            },
            f"A prompt of {LONG_PROMPT} tokens": {
                **peer("Q8_0", llama.rate, LONG_PROMPT, 0),
                FLOAT: partial(original.rate, 1, LONG_PROMPT, 0),
                "warmserve w8a8": lambda: (
                    LONG_PROMPT / first_token(served.random_prompt(LONG_PROMPT))
                ),
            },
            "One stream, int4": {
                **peer("Q4_0", llama.rate, 0, NEW_TOKENS),
                **peer("Q4_K_M", llama.rate, 0, NEW_TOKENS),
                "warmserve w4a8": ours(int4.address, 1),
            },
        }
        for work, contenders in races.items():
            board.race(work, "tokens/s", contenders)

        repeated = served.random_prompt(SYSTEM_PROMPT)
        board.race(
            f"First token after a system prompt of {SYSTEM_PROMPT}",
            "ms",
            {
                "a new one": lambda: (
                    1e3 * first_token(served.random_prompt(SYSTEM_PROMPT + SHORT_PROMPT))
                ),
                "a repeated one": lambda: (
                    1e3 * first_token(repeated + served.random_prompt(SHORT_PROMPT))
                ),
            },
        )

        weights = {f"llama.cpp {kind}": file.stat().st_size / 1e6 for kind, file in files.items()}
        for name, server in [("warmserve w8a8", int8), ("warmserve w4a8", int4)]:
            with Client(server.address) as client:
                weights[name] = client.status().models[0].replicas[0].weight_bytes / 1e6
        board.note("Weights", "MB", weights)
        if text:
            exact = llama.perplexity(gguf, text, 16, 512)
            losses = {
                f"llama.cpp {kind}": 100 * (llama.perplexity(file, text, 16, 512) / exact - 1)
                for kind, file in files.items()
            }
            board.note("Perplexity over the GGUF, in each window's second half", "%", losses)
    with served.serving(model) as alone:
        served.decoding_rate(alone.address, STREAMS, SHORT_PROMPT, NEW_TOKENS)
        memory = {"warmserve w8a8, with its frontend and Ray": served.memory_megabytes(alone)}
        board.note("Resident memory", "MB", memory)
