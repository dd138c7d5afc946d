"""What sentence-transformers' files say must happen around a model. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NoReturn, Self

from quant.errors import ModelError
from quant.options import ClassScores
from quant.sources.json_files import parse_json, read_json

# By their keys before sentence-transformers 5, in the order in which their results are joined.
_POOLING_KEYS: dict[str, "PoolingMode"] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["none", "tanh", "relu", "gelu", "silu"]

_ACTIVATIONS: dict[str, DenseActivation] = {
    "Identity": "none",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_SCORES: dict[str, ClassScores] = {"Identity": "none", "Sigmoid": "sigmoid"}
_OLD_NAMES = ("bert", "roberta", "distilbert", "xlm-roberta")
_TRANSFORMER_FILES = tuple(f"sentence_{name}_config.json" for name in _OLD_NAMES)
_MODEL_FILE = "config_sentence_transformers.json"
PIPELINE_FILES = ("modules.json", _MODEL_FILE, *_TRANSFORMER_FILES)
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


@dataclass(frozen=True)
class Dense:
    """A linear layer on the pooled vector."""

    name: str  # Of its tensors, among the model's.
    inputs: int
    outputs: int
    activation: DenseActivation = "none"
    bias: bool = True


@dataclass(frozen=True)
class Pipeline:
    """A model with none of these files has an empty one."""

    pooling: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None  # The vector is cut to these, last of all.
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    rerank_scores: ClassScores = "sigmoid"

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any]) -> Self:
        """Raises ModelError for any module or setting that it does not know."""
        fields = _read_model_file(folder, config) | _read_transformer(folder)
        modules = _modules(folder)
        kinds = [kind for kind, _ in modules]
        dense = kinds.count("Dense")
        known = ["Transformer", "Pooling", *["Dense"] * dense, "Normalize"]
        if kinds != known[: len(kinds)]:
            raise ModelError(
                f"{folder / 'modules.json'} has the modules {', '.join(kinds)}, which is not "
                "supported. Use a model with a Transformer, then Pooling, any Dense, and Normalize."
            )
        if modules and modules[0][1]:
            raise ModelError(
                f"{folder} keeps its Transformer in {modules[0][1]}, which is not supported. "
                "Load it in sentence-transformers, and save it again."
            )
        layers = []
        for kind, path in modules[1:]:
            settings = _Settings(folder / path / "config.json", required=kind != "Normalize")
            if kind == "Pooling":
                fields |= _read_pooling(settings)
            elif kind == "Dense":
                layers.append(_read_dense(settings, path))
            settings.finish(_ON_THE_VECTOR)
        return cls(**fields, dense=tuple(layers), normalize="Normalize" in kinds)


def pools(folder: Path) -> bool:
    """An embedding model may have a generator's very config.json."""
    return any(kind.endswith("Pooling") for kind, _ in _modules(folder))


def module_settings(folder: Path) -> list[str]:
    """The files in subfolders that the modules may have, beside their weights."""
    return [f"{path}/config.json" for _, path in _modules(folder) if path]


def dense_folders(folder: Path) -> list[str]:
    return [path for kind, path in _modules(folder) if kind == "Dense"]


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class and folder. Dropout does nothing outside training."""
    file = folder / "modules.json"
    modules = []
    for module in parse_json(file, list) if file.is_file() else []:
        if not isinstance(module, dict):
            raise ModelError(f"{file} holds {module!r}, which is no module. Correct or replace it.")
        name, path = str(module.get("type")), str(module.get("path") or "")
        if path and (PurePosixPath(path).parts != (path,) or path == ".."):
            raise ModelError(f"{file} has the path {path!r}. Give each module a plain folder name.")
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        if kind != "Dropout":
            modules.append((kind, path))
    return modules


class _Settings:
    """A JSON file, each of whose keys must be taken, or be known to change nothing."""

    def __init__(self, path: Path, *, required: bool = False) -> None:
        if (content := read_json(path)) is None and required:
            raise ModelError(f"{path} is missing, and modules.json calls for it. Copy it again.")
        self._path, self._all = path, content or {}
        self._left = {key: value for key, value in self._all.items() if value not in (None, {})}

    def take(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        if key not in self._left:
            return default
        value = self._left.pop(key)
        if not isinstance(value, kind) or (type(value) is int and value < 1):
            self.refuse(key)
        return value

    def choice(self, key: str, choices: Mapping[str, Any], default: Any) -> Any:
        """A class of torch.nn, by its full name."""
        return _torch_class(self.take(key, str), choices, default) or self.refuse(key)

    def finish(self, only: Mapping[str, Any], idle: tuple[str, ...] = ()) -> None:
        for key, value in self._left.items():
            if key not in idle and value != only.get(key):
                self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        raise ModelError(f"{self._path} has {key}={self._all.get(key)!r}, which is not supported.")


def _torch_class(name: object, choices: Mapping[str, Any], default: Any) -> Any:
    if name is None:
        return default
    return choices.get(str(name).rpartition(".")[2]) if str(name).startswith("torch.") else None


def _read_model_file(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    settings = _Settings(folder / _MODEL_FILE)
    if settings.take("model_type", str) not in (None, "SentenceTransformer", "CrossEncoder"):
        settings.refuse("model_type")
    prompts = {name: text or "" for name, text in settings.take("prompts", dict, {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        settings.refuse("prompts")
    default = settings.take("default_prompt_name", str)
    if default is not None and default not in prompts:
        settings.refuse("default_prompt_name")
    fields = {
        "prompts": prompts,
        "default_prompt": prompts.get(default, ""),
        "dimensions": settings.take("truncate_dim", int),
        "rerank_scores": settings.choice("activation_fn", _SCORES, _older_scores(folder, config)),
    }
    settings.finish({}, idle=("__version__", "similarity_fn_name", "keep_in_fp32_modules"))
    return fields


def _older_scores(folder: Path, config: dict[str, Any]) -> ClassScores:
    own = config.get("sentence_transformers")
    name = own.get("activation_fn") if isinstance(own, dict) else None
    name = name or config.get("sbert_ce_default_activation_function")
    if scores := _torch_class(name, _SCORES, "sigmoid"):
        return scores
    raise ModelError(f"{folder / 'config.json'} scores by {name!r}, which is not supported.")


def _read_transformer(folder: Path) -> dict[str, Any]:
    paths = [folder / name for name in _TRANSFORMER_FILES]
    settings = _Settings(next(filter(Path.is_file, paths), paths[0]))
    fields = {
        "max_tokens": settings.take("max_seq_length", int),
        "lower_case": settings.take("do_lower_case", bool, False),
    }
    task = settings.take("transformer_task", str, "feature-extraction")
    if task not in ("feature-extraction", "sequence-classification"):
        settings.refuse("transformer_task")
    embeds = task == "feature-extraction"
    text = {"method": "forward", "method_output_name": "last_hidden_state" if embeds else "logits"}
    only = {
        "modality_config": {"text": text},  # With "message", texts go through a chat template.
        "module_output_name": "token_embeddings" if embeds else "scores",
    }
    settings.finish(only, idle=("unpad_inputs",))
    return fields


def _read_pooling(settings: _Settings) -> dict[str, Any]:
    for key in "embedding_dimension", "word_embedding_dimension":
        settings.take(key, int)
    old = [mode for key, mode in _POOLING_KEYS.items() if settings.take(key, bool)]
    given = settings.take("pooling_mode", (str, list), old or "mean")
    modes = [given] if isinstance(given, str) else given
    if not modes or any(mode not in _POOLING_KEYS.values() for mode in modes):
        settings.refuse("pooling_mode")
    return {"pooling": tuple(modes), "pools_prompt": settings.take("include_prompt", bool, True)}


def _read_dense(settings: _Settings, path: str) -> Dense:
    if settings.take("use_residual", bool):
        settings.refuse("use_residual")
    return Dense(
        f"{path}/linear",
        settings.take("in_features", int) or settings.refuse("in_features"),
        settings.take("out_features", int) or settings.refuse("out_features"),
        settings.choice("activation_function", _ACTIVATIONS, "tanh"),
        settings.take("bias", bool, True),
    )
