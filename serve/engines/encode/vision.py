"""A Vision Transformer as a batch model."""

from collections.abc import Sequence

import numpy as np
import torch

from quant.errors import InputError
from quant.runners.vision import VisionRunner
from serve.engines.cards import Card, Classify, Embed, ImageInput, Task, TensorSpec
from serve.engines.encode.stacked import copy_checked
from serve.engines.messages import Array, Row, unit_vectors
from serve.errors import InvalidArgument, ServeError

_LOGITS, _EMBEDDING = range(2)  # The runner's outputs.


class VisionModel:
    """Takes pictures as resized bytes or as ready pixel values, in any mix."""

    def __init__(self, runner: VisionRunner, max_batch: int) -> None:
        self._preprocessing = preprocessing = runner.preprocessing
        tasks: tuple[Task, ...] = (Embed(_EMBEDDING, runner.width),)
        if runner.labels:
            tasks = (Classify(_LOGITS, tuple(runner.labels), runner.class_scores), *tasks)
        self.card = Card((ImageInput(preprocessing),), tasks, max_batch)
        self.inputs = (TensorSpec((3, preprocessing.height, preprocessing.width), "float32"),)
        self.weight_bytes = runner.weight_bytes
        self.needs_padding = runner.needs_padding
        self._runner = runner
        self._picture_shape = (preprocessing.height, preprocessing.width, 3)

    def write(self, row: Row, slots: Sequence[Array]) -> None:
        picture, slot = row[0], slots[0]
        if picture.dtype != np.uint8:
            copy_checked("pixel_values", picture, slot)
        elif picture.shape == self._picture_shape:
            self._preprocessing.normalize(picture, out=slot)
        else:
            raise InputError(
                f"the picture is {list(picture.shape)}, "
                f"but the model takes {list(self._picture_shape)}"
            )

    def forward(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._runner(inputs[0])

    def check(self, outputs: Row) -> Row | ServeError:
        if all(np.isfinite(output).all() for output in outputs):
            return outputs
        return InvalidArgument(
            "the model's answer to this input is not finite; pixel_values must be normalized"
        )


class TowerModel(VisionModel):
    """Beside a text tower. Its one output is like that tower's: the embedding, of length 1."""

    def check(self, outputs: Row) -> Row | ServeError:
        return super().check((unit_vectors(outputs[_EMBEDDING]),))
