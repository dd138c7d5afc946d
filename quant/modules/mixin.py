"""Changes what a module does while it stays the same object, of a subclass of its own class.

So shared layers stay shared, and hooks, attributes, methods and `isinstance` keep working.
"""

from functools import cache
from typing import Any

from torch import nn


class Mixin(nn.Module):
    """Stands in for the `forward` of a stock class: below a user's subclass, above the stock."""

    _recipe: tuple[type, type, type]

    @classmethod
    def mix_into(cls, module: nn.Module, stock: type) -> None:
        recipe: tuple[type, type, type] = (type(module), stock, cls)
        module.__class__ = _mixed_class(*recipe)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time.
        return _blank, self._recipe, self.__getstate__()


def reaches_stock_forward(module: nn.Module, stock: type) -> bool:
    """Whether each `forward` that overrides that of `stock` calls on the next one."""
    classes = type(module).__mro__
    overrides = [vars(each).get("forward") for each in (module, *classes[: classes.index(stock)])]
    return all(
        hasattr(forward, "__code__") and "super" in forward.__code__.co_names
        for forward in overrides
        if forward is not None
    )


@cache
def _mixed_class(own: type, stock: type, mixin: type) -> Any:
    name, members = f"Quantized{own.__name__}", {"_recipe": (own, stock, mixin)}
    if own is stock:
        return type(name, (mixin, stock), members)
    return type(name, (own, _mixed_class(stock, stock, mixin)), members)


def _blank(own: type, stock: type, mixin: type) -> nn.Module:
    return object.__new__(_mixed_class(own, stock, mixin))
