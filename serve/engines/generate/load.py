"""Sizes and assembles a text engine."""

import logging

import torch

from quant.inputs.tokenizer import TokenizerFiles
from quant.models.decoder_config import DecoderConfig
from quant.models.kv_layout import KvLayout
from quant.runners.decoder import BLOCK_SIZE, DecoderRunner
from quant.sources.generation import GenerationDefaults
from quant.sources.source import Source
from quant.system import memory_limit
from serve.engines.cards import Card, Generate, TextInput
from serve.engines.generate.constraints import Constraints
from serve.engines.generate.engine import GenerateEngine
from serve.engines.generate.executor import Executor
from serve.engines.generate.kv_cache import KvCacheManager, KvCacheSpec
from serve.engines.generate.memory import Footprint, MemoryPlan, plan_memory
from serve.engines.generate.scheduler import Limits, Scheduler
from serve.engines.lifecycle import Lifecycle
from serve.settings import ModelSettings

log = logging.getLogger(__name__)

DEFAULT_MAX_SEQUENCES = 64


def most_text_buckets(settings: ModelSettings) -> int:
    """A bound on the count of buckets: two for each doubling, in the decoder and in its head."""
    return 4 * settings.max_step_tokens.bit_length()


def load_generate_engine(
    source: Source, settings: ModelSettings, lifecycle: Lifecycle
) -> GenerateEngine:
    """Whatever can be refused is refused before the weights are read."""
    runtime, on_gpu = lifecycle.runtime, lifecycle.on_gpu
    config = DecoderConfig.read(source)
    tokenizer = TokenizerFiles.read(source.folder, settings.chat_template)
    generation = _generation_defaults(source, settings)
    # Each running stream takes one token of every step.
    max_sequences = min(settings.max_batch or DEFAULT_MAX_SEQUENCES, settings.max_step_tokens)
    layout, plan = _plan(source, config, settings, lifecycle, max_sequences)
    _explain_longrope(source, config, plan.max_context)
    constraints = Constraints(tokenizer, config.vocab_size)
    runner = DecoderRunner(
        source,
        runtime,
        num_blocks=plan.num_blocks,
        max_context=plan.max_context,
        max_sequences=max_sequences,
        max_tokens=settings.max_step_tokens,
        kv_layout=layout,
    )
    limits = Limits(
        max_sequences=max_sequences,
        max_tokens=settings.max_step_tokens,
        buckets=tuple(runner.token_buckets) if runner.needs_padding and not on_gpu else (),
    )
    kv_cache = KvCacheManager(_kv_spec(layout, settings), plan.num_blocks, settings.prefix_cache)
    named_end = frozenset(() if tokenizer.end_token is None else [tokenizer.end_token])
    text = TextInput(tokenizer, config.vocab_size, plan.max_context)
    return GenerateEngine(
        Card((text,), (Generate(generation),), max_sequences),
        lifecycle.info(runner.weight_bytes, plan.kv_cache_bytes, plan.summary),
        config.end_tokens | named_end,
        Scheduler(kv_cache, limits),
        Executor(runner, constraints),
        lifecycle,
        settings.warm,
    )


def _plan(
    source: Source,
    config: DecoderConfig,
    settings: ModelSettings,
    lifecycle: Lifecycle,
    max_sequences: int,
) -> tuple[KvLayout, MemoryPlan]:
    runtime, on_gpu = lifecycle.runtime, lifecycle.on_gpu
    skip = source.checkpoint.skip if source.checkpoint else settings.skip
    weight_bytes = config.weight_bytes(
        runtime.scheme, skip, torch.finfo(runtime.backend.dtype).bits
    )
    limit = torch.cuda.mem_get_info(runtime.device)[0] if on_gpu else memory_limit()

    def plan_for(layout: KvLayout) -> MemoryPlan:
        model = Footprint(
            weight_bytes=weight_bytes,
            kv_bytes_per_token=layout.group_size * config.kv_bytes_per_token,
            kv_spec=_kv_spec(layout, settings),
            max_positions=config.max_positions,
            max_sequences=max_sequences,
            default_context=config.default_context,
        )
        return plan_memory(
            model,
            limit,
            on_gpu=on_gpu,
            kv_cache=settings.kv_cache,
            max_context=settings.max_context,
        )

    wanted = config.kv_layout(settings.max_context or config.default_context)
    plan = plan_for(wanted)
    layout = config.kv_layout(plan.max_context)  # A capped context may lie within a window.
    return layout, plan if layout == wanted else plan_for(layout)


def _kv_spec(layout: KvLayout, settings: ModelSettings) -> KvCacheSpec:
    return KvCacheSpec(BLOCK_SIZE, layout.windows, settings.max_step_tokens)


def _generation_defaults(source: Source, settings: ModelSettings) -> GenerationDefaults:
    if not settings.generation_config:
        return GenerationDefaults()
    defaults = GenerationDefaults.read(source)
    if defaults.unsupported:
        log.warning(
            "%s asks to generate with %s, which is not supported. HTTP requests are refused until "
            "the setting generation_config is off; gRPC takes no defaults from the model.",
            source.name,
            ", ".join(defaults.unsupported),
        )
    return defaults


def _explain_longrope(source: Source, config: DecoderConfig, max_context: int) -> None:
    """transformers chooses the factors by each sequence's length, so its cached keys can go stale.
    Here they hold for all sequences."""
    short = config.default_context
    if max_context > short:
        log.warning(
            "%s uses LongRoPE's long factors for every request, as max_context is above %d. "
            "Shorter sequences then differ from transformers'.",
            *(source.name, short),
        )
    elif short < config.max_positions:
        log.info(
            "%s uses LongRoPE's short factors. A --max-context above %d, up to %d, takes the long.",
            *(source.name, short, config.max_positions),
        )
