"""A script for OpenVINO's environment: a warm-up, then a timed job for each line that it reads."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

BLOCK_TOKENS = 32
WARM_UP_TOKENS = 512  # It prepares its kernels and buffers for a shape when it first meets it.

# From [streams, prompt] token ids and a GenerationConfig to each stream's new tokens.
Generate = Callable[[np.ndarray, Any], list[list[int]]]


def paged(model: str, job: list[int], step_tokens: int, properties: dict[str, Any]) -> Generate:
    prompt, new_tokens, streams = job
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = step_tokens
    scheduler.num_kv_blocks = streams * ((prompt + new_tokens) // BLOCK_TOKENS + 2)
    scheduler.enable_prefix_caching = False
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def generate(prompts: np.ndarray, config: Any) -> list[list[int]]:
        tensors = [openvino.Tensor(row[None]) for row in prompts]
        return [each.m_generation_ids[0] for each in pipeline.generate(tensors, [config] * streams)]

    return generate


def stateful(model: str, properties: dict[str, Any]) -> Generate:
    pipeline = genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties)
    return lambda prompts, config: pipeline.generate(openvino.Tensor(prompts), config).tokens


def main(model: str, job: list[int], step_tokens: int | None, properties: dict[str, Any]) -> None:
    prompt, new_tokens, streams = job
    generate = (
        paged(model, job, step_tokens, properties) if step_tokens else stateful(model, properties)
    )

    def report(prompt: int, new_tokens: int) -> None:
        prompts = np.random.default_rng().integers(3, 250, (streams, prompt))
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        answers = generate(prompts, config)
        seconds = time.perf_counter() - start
        if [len(answer) for answer in answers] != [new_tokens] * streams:
            sys.exit("It made fewer tokens than were asked for.")
        print("seconds", seconds, flush=True)

    report(min(prompt, WARM_UP_TOKENS), 2)
    for _ in sys.stdin:
        report(prompt, new_tokens)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
