"""The `.weight` of a quantized layer, which has no float weights any more."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_FACTS = ("dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cuda", "is_meta")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, fact).__get__ for fact in _FACTS),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


def lazy_weight(like: Tensor, shape: Sequence[int], compute: Callable[[], Tensor]) -> Tensor:
    """`compute()`, put off until its values are used. Most readers want only a dtype or device."""
    if torch.compiler.is_compiling():
        return compute()  # The compiler drops it if its values are not used.
    weight = like.new_zeros(()).expand(*shape).as_subclass(_LazyWeight)
    weight.compute = compute
    return weight


class _LazyWeight(Tensor):
    compute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)
        return func(*_computed(args), **{k: _computed(v) for k, v in (kwargs or {}).items()})


def _computed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_computed, value))
    return value.compute() if isinstance(value, _LazyWeight) else value
