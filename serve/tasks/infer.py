"""infer: a model's output tensors as they are.

It is all that a user's module does. The outputs of the encode engine's other tasks can be read this
way too.
"""

import math
from collections.abc import Mapping

import numpy as np

from serve.engines.cards import Output
from serve.engines.messages import Array
from serve.tasks.classify import PREDICTION_BYTES
from serve.tasks.context import Context
from serve.tasks.inputs import Inputs


async def infer(call: Context, inputs: Inputs, wanted: Mapping[str, int]) -> dict[str, Array]:
    """Each wanted output, with the batch first.

    `wanted` has their names, each with the number of classes that the reply makes of a row, or 0.
    """
    outputs = {output.name: output for output in call.card.outputs}
    row_bytes = sum(_row_bytes(output, wanted.get(name, 0)) for name, output in outputs.items())
    size = inputs.num_rows * row_bytes
    call.reserve(size=size, what="its outputs")
    rows = await call.encode(await inputs.rows(call))

    def stack() -> dict[str, Array]:
        return {name: np.stack([row[outputs[name].position] for row in rows]) for name in wanted}

    return await call.offload(stack, size, only_copies=True)


def _row_bytes(output: Output, classes: int) -> int:
    """An output's row, its copy in the reply, and any classes that are made of it."""
    values, itemsize = math.prod(output.spec.shape), np.dtype(output.spec.dtype).itemsize
    return 2 * values * itemsize + min(classes, values) * PREDICTION_BYTES
