"""Encoders in process: on sentence-transformers, on transformers, and on ONNX Runtime."""

import io
import logging
import time
import warnings
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from loadtest.compare import onnx_int8
from quant import system
from serve.engines.messages import Array

_TOKENIZER = "tokenizer.json"


class Embedder(ABC):
    def __init__(self, texts: list[str], batch: int) -> None:
        self._texts, self._batch = texts, batch

    @abstractmethod
    def vectors(self) -> Array:
        """float32 [texts, width], from the texts as strings."""

    def rate(self) -> float:
        start = time.perf_counter()
        return len(self.vectors()) / (time.perf_counter() - start)


class SentenceTransformers(Embedder):
    def __init__(self, model: str, texts: list[str], batch: int) -> None:
        super().__init__(texts, batch)
        self._model = _sentence_transformer(model)

    def vectors(self) -> Array:
        return self._model.encode(self._texts, batch_size=self._batch, show_progress_bar=False)


class OnnxRuntime(Embedder):
    """All texts are tokenized at once and sorted by their tokens, so that little is padded."""

    def __init__(self, file: Path, texts: list[str], batch: int) -> None:
        from tokenizers import Tokenizer

        super().__init__(texts, batch)
        self._session = onnx_int8.open_session(file)
        self._tokenizer = Tokenizer.from_file(str(file.with_name(_TOKENIZER)))
        self._pad_id = (self._tokenizer.padding or {}).get("pad_id", 0)
        self._tokenizer.no_padding()

    def vectors(self) -> Array:
        ids = [each.ids for each in self._tokenizer.encode_batch_fast(self._texts)]
        order = np.argsort([len(each) for each in ids], kind="stable")
        batches = np.split(order, range(self._batch, len(ids), self._batch))
        vectors = np.concatenate([self._run([ids[n] for n in batch]) for batch in batches])
        return vectors[np.argsort(order)]

    def _run(self, rows: list[list[int]]) -> Array:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self._pad_id, np.int64)
        ids[mask] = np.concatenate(rows)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        return self._session.run(None, inputs)[0]


def export_int8(name: str, out: Path) -> dict[str, Path]:
    """The encoder with its pooling as one graph, and its tokenizer beside it."""
    import torch

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    # The form of attention that ONNX Runtime's fusion knows.
    model = _sentence_transformer(name, attn_implementation="eager")
    transformer, *modules = model

    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder, self.pooling = transformer.auto_model, torch.nn.Sequential(*modules)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            hidden = self.encoder(input_ids=ids, attention_mask=mask)[0]
            pooled = self.pooling({"token_embeddings": hidden, "attention_mask": mask})
            return pooled["sentence_embedding"]

    tokenizer, names = model.tokenizer, ["input_ids", "attention_mask"]
    example = tokenizer(
        ["One", "And a longer one"],
        padding=True,
        truncation=True,
        max_length=model.max_seq_length,
        return_tensors="pt",
    )
    tokenizer.backend_tokenizer.save(str(out / _TOKENIZER))  # With that call's settings.
    torch.onnx.export(
        Whole().eval(),
        tuple(example[name] for name in names),
        out / "float.onnx",
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
        opset_version=17,
        dynamo=False,
    )
    return onnx_int8.quantize(out / "float.onnx", "bert", transformer.auto_model.config)


def cross_encoder_scores(name: str, pairs: list[tuple[str, str]]) -> Array:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(name, device="cpu", model_kwargs=_float32())
    return model.predict(pairs, show_progress_bar=False)


def first_choices(name: str, pictures: list[bytes], texts: list[str]) -> list[int]:
    """The nearest text to each picture, by a CLIP or a SigLIP."""
    import torch
    import transformers
    from PIL import Image
    from transformers.image_utils import load_image

    model = transformers.AutoModel.from_pretrained(name, **_float32()).eval()
    processor = transformers.AutoProcessor.from_pretrained(name)
    tokens = processor(text=texts, padding="max_length", truncation=True, return_tensors="pt")
    weights = torch.nn.functional.normalize(model.get_text_features(**tokens).pooler_output)
    choices = []
    for file in pictures:
        pixels = processor(images=load_image(Image.open(io.BytesIO(file))), return_tensors="pt")
        choices.append(int((model.get_image_features(**pixels).pooler_output @ weights.T).argmax()))
    return choices


def _sentence_transformer(name: str, **options: Any) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu", model_kwargs=_float32() | options).eval()


def _float32() -> dict[str, Any]:
    """Readies this process, and gives the options of `from_pretrained`."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(system.usable_cpus())
    torch.set_grad_enabled(False)
    return {"dtype": torch.float32}
