"""Runs a model's folder as the server would, without compiling it."""

import torch

from quant.execute.runtime import Runtime
from quant.options import LoadOptions
from quant.runners.decoder import BLOCK_SIZE, Chunk, DecoderRunner
from quant.runners.vision import VisionRunner
from quant.sources.source import Source

TOKENS = [72, 101, 108, 108, 111, 33]


def eager_runtime(source, backend="native", **options):
    runtime = Runtime(LoadOptions(backend=backend, on_unwarmed="eager", **options), source=source)
    runtime.mark_ready()
    return runtime


def chunk_of(runner, tokens, start, blocks, num_logits):
    """In each KV group, the sequence has other blocks: the runner needs `blocks` for each."""
    groups = len(runner.kv_layout.windows)
    used = blocks[: -(-(start + len(tokens)) // BLOCK_SIZE)]
    tables = [[block * groups + group for block in used] for group in range(groups)]
    return Chunk(tokens, start, tables, num_logits)


def logits_of(folder, backend="native", **options):
    """For one fixed prompt or picture."""
    source = Source.open(folder)
    runtime = eager_runtime(source, backend, **options)
    if source.kind == "vision":
        pixels = torch.arange(3 * 32 * 32.0).mul(0.37).sin().view(1, 3, 32, 32)
        return VisionRunner(source, runtime, [1])(pixels)[0]
    sizes = {"num_blocks": 1, "max_context": 16, "max_sequences": 1, "max_tokens": 8}
    runner = DecoderRunner(source, runtime, **sizes)
    return runner.logits(runner.forward([Chunk(TOKENS, 0, [[0]], 1)]))
