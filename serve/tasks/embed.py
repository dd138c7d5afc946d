"""embed: a vector for each input."""

import numpy as np

from serve.engines.cards import Embed
from serve.engines.messages import Array
from serve.tasks.context import Context
from serve.tasks.inputs import Inputs

_LEAST_NORM = 1e-12  # So that a vector of zeros stays one.


async def embed(call: Context, inputs: Inputs, normalize: bool) -> list[Array]:
    position = call.card[Embed].position
    vectors = [row[position] for row in await call.encode(await inputs.rows(call))]
    if normalize:
        return [vector / max(np.linalg.norm(vector), _LEAST_NORM) for vector in vectors]
    return vectors
