"""Tells whether two modules can share a graph."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def signature(value: Any) -> Any:
    """All that a module's graph can depend on but the values in its tensors.

    It is made of tuples and strings, and is the same in another process unless a part of the
    module has no `repr` of its own.
    """
    match value:
        case Tensor():
            return f"{value.dtype} {list(value.shape)} {value.stride()}"
        case nn.Module():
            return repr(type(value)), signature(vars(value))
        case Mapping():
            return tuple((repr(key), signature(item)) for key, item in value.items())
        case list() | tuple():
            return repr(type(value)), *map(signature, value)
    return repr(value)
