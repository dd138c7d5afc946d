"""Reading a model's original tensors, one at a time."""

import zipfile
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quant.errors import ModelError
from quant.formats.layer import Norm
from quant.sources.source import Source

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# A task's model holds the base model under one of these.
_PREFIXES = (
    *("model.language_model.", "language_model.model.", "language_model.", "model.text_model."),
    *("model.", "transformer."),
    *("vit.", "deit.", "dinov2.", "dinov2_with_registers.", "timm_model."),
    *("bert.", "roberta.", "mpnet.", "distilbert.transformer.", "distilbert."),
)
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # BERT's.
# A load reads the config several times, and comparing two tables reads both whole.
_DIFFERENCES: dict[object, bool] = {}


class Weights:
    """Tensors by name, without the base model's prefix. A file is mapped only while it is read,
    so what has been quantized leaves memory."""

    def __init__(self, source: Source) -> None:
        self._model = source.name
        self._unpickle = lru_cache(maxsize=1)(_unpickle)
        self._places: dict[str, tuple[Path, str]] = {}
        for file in source.weight_files():
            module = "" if file.parent == source.folder else f"{file.parent.name}/"
            for key in self._names_in(file):
                prefix = next((prefix for prefix in _PREFIXES if key.startswith(prefix)), "")
                name = module + key.removeprefix(prefix)
                for old, new in _OLD_NAMES.items():
                    name = name.replace(old, new)
                self._places[name] = (file, key)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def get(self, name: str, *shape: int) -> Tensor:
        """The tensor in its stored dtype. It must have `shape`, where -1 is any size."""
        if name not in self._places:
            raise ModelError(
                f"{self._model} lacks the tensor {name}, which its config.json calls for. "
                "Check that the two belong together."
            )
        tensor = self._read(*self._places[name])
        if tensor.dtype not in _FLOATS:
            kind = "FP8" if tensor.dtype.is_floating_point else "integers"
            raise ModelError(
                f"{self._model} stores {name} as {kind} ({tensor.dtype}), which is not supported. "
                "Name the original float model: warmserve quantizes it itself."
            )
        if tensor.dim() != len(shape) or any(
            wanted not in (-1, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        ):
            raise ModelError(
                f"{self._model} has {name} of shape {list(tensor.shape)}, but its config.json "
                f"calls for {list(shape)}. Check that the two belong together."
            )
        return tensor

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are stored, and with different values."""
        if first not in self or second not in self:
            return False
        places = self._places[first], self._places[second]
        key = tuple((file, file.stat().st_ctime_ns, name) for file, name in places)
        if key not in _DIFFERENCES:
            _DIFFERENCES[key] = not torch.equal(self.get(first, -1, -1), self.get(second, -1, -1))
        return _DIFFERENCES[key]

    def linear(
        self, names: dict[str, int], width: int, *, bias: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """The weights and biases of several {module: rows} that share an input, merged.
        Without `bias`, the model has none there, whatever its files hold."""
        weights = [self.get(f"{name}.weight", rows, width) for name, rows in names.items()]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        if not bias or not any(f"{name}.bias" in self for name in names):
            return weight, None
        biases = [self.get(f"{name}.bias", rows) for name, rows in names.items()]
        return weight, torch.cat(biases).float()

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        weight, bias = self.affine(name, width).float()
        return Norm("layer", weight, bias, eps)

    def affine(self, name: str, width: int) -> Tensor:
        """A layer norm's weight and bias, as [2, width]."""
        return torch.stack([self.get(f"{name}.{part}", width) for part in ("weight", "bias")])

    def _names_in(self, file: Path) -> list[str]:
        if file.suffix == ".bin":
            return list(self._unpickle(file))
        try:
            with safe_open(file, "pt") as tensors:
                return list(tensors.keys())
        except (SafetensorError, OSError) as error:
            raise ModelError(
                f"{file} cannot be read ({error}). Copy or download it again."
            ) from error

    def _read(self, file: Path, key: str) -> Tensor:
        if file.suffix == ".bin":
            return self._unpickle(file)[key]
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(key)


def _unpickle(file: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return {str(key): tensor.detach() for key, tensor in content.items()}
    except Exception as error:  # Unpickling fails in many ways.
        raise ModelError(
            f"{file} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Save the model again with transformers' save_pretrained()."
        ) from error
