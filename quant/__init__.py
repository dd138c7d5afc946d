"""Quantization schemes, kernels, models and warm compilation, in one process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quant.modules.convert import quantize

__all__ = ["quantize"]


def __getattr__(name: str) -> Any:
    # Frontends and clients import this package, and must not pay for torch.
    if name == "quantize":
        from quant.modules.convert import quantize

        return quantize
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
