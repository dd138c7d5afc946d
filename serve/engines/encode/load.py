"""Chooses the buckets of an encode engine, and assembles it."""

from quant.runners.vision import VisionRunner
from quant.sources.source import Source
from serve.engines.buckets import powers_of_two
from serve.engines.encode.engine import BatchModel, EncodeEngine
from serve.engines.encode.module import ModuleModel
from serve.engines.encode.vision import VisionModel
from serve.engines.lifecycle import Lifecycle
from serve.settings import ModelSettings

DEFAULT_MAX_BATCH = 8


def batch_buckets(settings: ModelSettings) -> list[int]:
    return sorted(set(settings.buckets or powers_of_two(settings.max_batch or DEFAULT_MAX_BATCH)))


def load_encode_engine(
    source: Source | None, settings: ModelSettings, lifecycle: Lifecycle
) -> EncodeEngine:
    """With no source, the model is the module that the settings' factory builds."""
    buckets = batch_buckets(settings)
    max_batch = settings.max_batch or buckets[-1]
    model: BatchModel
    if source is None:
        model = ModuleModel(settings, lifecycle.runtime, buckets, max_batch)
    else:
        runner = VisionRunner(source, lifecycle.runtime, buckets, settings.pooling)
        model = VisionModel(runner, max_batch)
    return EncodeEngine(model, lifecycle, buckets, settings.warm)
