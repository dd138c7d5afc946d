"""A user's linear layer, running on a back end."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from quant.errors import BackendError, InputError, ModelError
from quant.formats.layer import Layer
from quant.formats.schemes import quantize_layer
from quant.modules.lazy import lazy_weight
from quant.modules.mixin import Mixin
from quant.ops import Backend, Linear
from quant.options import Scheme

_PROBE = 256.0  # Lifts the weights clear of the bias's rounding error.


class QuantizedLinear(Mixin):
    """Takes any float dtype, and answers in it. No gradient passes through."""

    kernel: Linear
    # Empty. It has the dtype and device that the weight would have, also in `parameters()`.
    anchor: Tensor
    kernel_dtype: torch.dtype
    layout: str
    transposed: bool  # The weight was [in_features, out_features], as in transformers' Conv1D.

    @classmethod
    def convert(cls, module: Any, stock: type, scheme: Scheme, backend: Backend) -> None:
        weight, bias = module.weight.detach(), module.bias
        transposed = stock is not nn.Linear
        matrix = (weight.T if transposed else weight).cpu().contiguous()
        layer = Layer(matrix, None if bias is None else bias.to("cpu", torch.float32, copy=True))
        kernel = backend.linear(quantize_layer(layer, scheme))

        if parametrize.is_parametrized(module):
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            module.bias = None if bias is None else nn.Parameter(bias)
        if hasattr(module, "weight"):
            del module.weight
        cls.mix_into(module, stock)
        module.kernel, module.kernel_dtype, module.transposed = kernel, backend.dtype, transposed
        module.anchor = nn.Parameter(weight.new_empty(0, device=backend.device), False)
        module.layout = f"{scheme} on {backend.name} ({backend.instruction_set})"

    def forward(self, input: Tensor) -> Tensor:
        kernel = self.kernel
        if not input.is_floating_point() or input.shape[-1] != kernel.in_features:
            raise InputError(
                f"The layer takes floats [..., {kernel.in_features}], "
                f"not {input.dtype} {list(input.shape)}."
            )
        if input.numel() == 0:
            return input.new_zeros(*input.shape[:-1], kernel.out_features)
        return kernel(input.detach().to(self.kernel_dtype)).to(input.dtype)

    @property
    def weight(self) -> Tensor:
        """The rounded weights, worked out anew at each use. Writing to them changes nothing."""
        shape = (self.kernel.out_features, self.kernel.in_features)
        return lazy_weight(self.anchor, shape[::-1] if self.transposed else shape, self._dequantize)

    def _dequantize(self) -> Tensor:
        # A one-hot row rotates to values of one size, which are rounded exactly. The last row
        # is zero, and gives the bias.
        size = self.kernel.in_features
        probes = torch.eye(size + 1, size, dtype=self.kernel_dtype, device=self.anchor.device)
        answers = self.kernel(probes * _PROBE)
        columns = ((answers[:-1] - answers[-1]) / _PROBE).to(self.anchor.dtype)
        return columns if self.transposed else columns.T.contiguous()

    def extra_repr(self) -> str:
        return f"{self.kernel.in_features} -> {self.kernel.out_features}, {self.layout}"

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.layout.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Weights that were packed for other kernels may fit in size, and mean something else."""
        if (saved := bytes(state.tolist()).decode(errors="replace")) != self.layout:
            raise ModelError(
                f"This state_dict holds {saved}, but the module runs {self.layout}. "
                "Load the float weights, and quantize them here."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to()`, `half()` and the like leave the packed weights as they are."""
        if (device := fn(self.anchor).device) != self.anchor.device:
            raise BackendError(
                f"A layer packed for {self.anchor.device} cannot move to {device}. "
                "Move the float module first, then quantize it."
            )
        for child in self.children():
            if recurse and child is not self.kernel:
                child._apply(fn)
        return super()._apply(fn, recurse=False)
