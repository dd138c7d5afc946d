"""embed: a vector for each input."""

import numpy as np

from serve.engines.cards import Embed
from serve.engines.messages import Array, unit_vectors
from serve.tasks.context import Context
from serve.tasks.inputs import Inputs
from serve.tasks.validation import InvalidField

_VALUE_BYTES = 32  # In its row, in the result, and as text in the reply.


async def embed(
    call: Context, inputs: Inputs, normalize: bool, dimensions: int | None = None
) -> Array:
    """float32 [inputs, dimensions]. A model that normalizes does so whatever `normalize` says,
    and again when `dimensions` has cut its vectors."""
    task = call.card[Embed]
    check_dimensions(task, dimensions)
    size = inputs.num_rows * task.width * _VALUE_BYTES
    call.reserve(size=size, what="its vectors")
    rows = await call.encode(await inputs.rows(call))

    def gather() -> Array:
        return shaped(task, np.array([row[task.position] for row in rows]), normalize, dimensions)

    return await call.offload(gather, size, only_copies=True)


def check_dimensions(task: Embed, dimensions: int | None) -> None:
    if dimensions is not None and not 1 <= dimensions <= task.width:
        raise InvalidField("dimensions", f"is {dimensions}, and must be from 1 to {task.width}")


def shaped(task: Embed, vectors: Array, normalize: bool, dimensions: int | None) -> Array:
    """The model's vectors, as `embed` returns them."""
    # A model's own `truncate_dim` leaves its vectors shorter than 1, as in sentence-transformers.
    rescale = normalize or (task.normalized and dimensions is not None)
    vectors = vectors[:, :dimensions]
    return unit_vectors(vectors) if rescale else np.ascontiguousarray(vectors)
