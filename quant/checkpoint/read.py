"""A checkpoint's parts, once its files have proved whole."""

import json
from functools import partial
from pathlib import Path
from typing import NoReturn

from safetensors import SafetensorError, safe_open
from torch import Tensor

from quant.checkpoint.parts import Description, decode, dimensions
from quant.disk.cache import content_digests
from quant.errors import ModelError
from quant.formats.layer import Layer
from quant.models.parts import Recipe
from quant.options import Scheme
from quant.sources.manifest import NAME, damaged
from quant.sources.source import Source

_MALFORMED = (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError)


class _StoredRecipe(dict):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __missing__(self, name: str) -> NoReturn:
        raise damaged(self._folder / NAME, f"none of its shards holds {name}")


def checkpoint_recipe(source: Source, scheme: Scheme, cache_dir: Path) -> Recipe:
    manifest = source.checkpoint
    assert manifest, f"{source.name} is no checkpoint"
    for key, size in dimensions(source).items():
        if manifest.dimensions.get(key) != size:
            raise ModelError(
                f"{source.name} was quantized with {key}={manifest.dimensions.get(key)}, but its "
                f"config now gives {size}. Restore the config, or change the original's and "
                "quantize anew."
            )
    recipe = _StoredRecipe(source.folder)
    for shard in source.weight_files():
        try:
            if content_digests([shard], cache_dir) != [manifest.shards[shard.name]]:
                raise damaged(shard, f"its SHA-256 is not the one in {NAME}")
            with safe_open(shard, "pt") as file:
                for part, description in json.loads(file.metadata()["parts"]).items():
                    recipe[part] = partial(_read_part, shard, part, description, scheme)
        except _MALFORMED as error:
            raise damaged(shard, f"it cannot be read ({error})") from error
    return recipe


def _read_part(shard: Path, name: str, description: Description, scheme: Scheme) -> Layer | Tensor:
    try:
        with safe_open(shard, "pt") as file:
            # Copies, or a back end that keeps them would keep the file mapped.
            return decode(description, lambda key: file.get_tensor(f"{name}.{key}").clone(), scheme)
    except _MALFORMED as error:
        raise damaged(shard, f"{name} is malformed ({error})") from error
