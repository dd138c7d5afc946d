"""A vision model in process: on our engine, on transformers, and on ONNX Runtime."""

import logging
import warnings
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from loadtest.compare.isolation import resident_megabytes
from loadtest.compare.scoreboard import median_seconds
from quant import system
from quant.options import default_cache_dir
from serve.engines.messages import Array


class Classifier(ABC):
    def __init__(self, pixels: Array) -> None:
        self._pixels = pixels

    @abstractmethod
    def forward(self, pixels: Array) -> Array:
        """float32 [N, 3, H, W] -> logits"""

    def logits(self) -> Array:
        return np.concatenate([self.forward(row[None]) for row in self._pixels])

    def milliseconds(self) -> float:
        return median_seconds(lambda: self.forward(self._pixels[:1]), 1.5) * 1e3

    def rate(self, batch: int) -> float:
        pixels = np.resize(self._pixels, (batch, *self._pixels.shape[1:]))
        return batch / median_seconds(lambda: self.forward(pixels), 2.0)

    def megabytes(self) -> float:
        return resident_megabytes() - self._pixels.nbytes / 1e6


class Engine(Classifier):
    def __init__(self, model: str, pixels: Array) -> None:
        from loadtest.compare.probe import warm_engine  # Or every peer's process would hold torch.

        super().__init__(pixels)
        self._engine = warm_engine(model, default_cache_dir())

    def forward(self, pixels: Array) -> Array:
        rows: list[Any] = self._engine.run([(row,) for row in pixels])
        return np.stack([logits for logits, _ in rows])

    def weight_megabytes(self) -> float:
        return self._engine.info.weight_bytes / 1e6


def float_model(folder: Path, **options: Any) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(system.usable_cpus())
    torch.set_grad_enabled(False)
    build = transformers.AutoModelForImageClassification.from_pretrained
    return build(folder, dtype=torch.float32, **options).eval()


class Transformers(Classifier):
    def __init__(self, folder: Path, pixels: Array) -> None:
        super().__init__(pixels)
        self._model = float_model(folder)

    def forward(self, pixels: Array) -> Array:
        import torch

        return self._model(torch.from_numpy(pixels)).logits.numpy()

    def weight_megabytes(self) -> float:
        return sum(parameter.nbytes for parameter in self._model.parameters()) / 1e6


class OnnxRuntime(Classifier):
    def __init__(self, file: Path, pixels: Array) -> None:
        import onnxruntime

        super().__init__(pixels)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = system.usable_cpus()
        self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def forward(self, pixels: Array) -> Array:
        return self._session.run(None, {"pixel_values": pixels})[0]


def export_int8(folder: Path, example: Array, out: Path) -> dict[str, Path]:
    """ONNX Runtime's dynamic int8, for each channel: as exported, and after its own fusions."""
    import onnx
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    model = float_model(folder, attn_implementation="eager")
    exported, fused = out / "float.onnx", out / "float-fused.onnx"
    torch.onnx.export(
        model,
        (torch.from_numpy(example),),
        exported,
        input_names=["pixel_values"],
        dynamic_axes={"pixel_values": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    heads, width = model.config.num_attention_heads, model.config.hidden_size
    optimize_model(str(exported), "vit", heads, width, opt_level=0).save_model_to_file(str(fused))
    files = {"ONNX Runtime int8": exported, "ONNX Runtime int8, fused": fused}
    for file in files.values():
        quantize_dynamic(
            file,
            file,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            # Without VNNI its matmuls saturate at full range.
            reduce_range=system.architecture() == "x86_64"
            and not any("vnni" in f for f in system.cpu_features()),
            weight_type=QuantType.QInt8,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    return files
