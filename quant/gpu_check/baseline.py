"""What the triton back end is timed against: the same networks in bfloat16, left to Inductor."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quant import system
from quant.backends.reference import ACTIVATIONS, ReferenceBackend, ReferenceLinear
from quant.backends.triton.backend import TritonBackend
from quant.formats.layer import Layer
from quant.ops import Linear

# Which is faster depends on the shapes, so the baseline is the better of the two.
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True},
}


class _FloatLinear(ReferenceLinear):
    def forward(
        self, x: Tensor, residual: Tensor | None = None, chosen: Tensor | None = None
    ) -> Tensor:
        if self.norm == "layer":
            x = F.layer_norm(x, x.shape[-1:], self.norm_weight, self.norm_bias, self.eps)
        elif self.norm == "rms":
            x = F.rms_norm(x, x.shape[-1:], self.norm_weight, self.eps)
        y = F.linear(x, self.weight, self.bias)  # In one call, so that cuBLAS adds the bias.
        activate = ACTIVATIONS[self.activation]
        y = activate(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1] if self.gated else activate(y)
        return y if residual is None else y + residual


class Bfloat16Backend(TritonBackend):
    """Plain torch, but for paged attention, which torch lacks. That is the same on both sides."""

    name = "bfloat16"

    def __init__(self, cache_dir: Path, mode: str) -> None:
        super().__init__(cache_dir, torch.bfloat16)
        self._options = MODES[mode] | {"compile_threads": system.usable_cpus()}
        self._plain = ReferenceBackend()

    def linear(self, layer: Layer) -> Linear:
        return _FloatLinear(layer, self.activation_limit).to(self.device, self.dtype)

    def attention(self, qkv: Tensor, heads: int, queries: int, int8: bool = False) -> Tensor:
        return self._plain.attention(qkv, heads, queries)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._plain.layer_norm(x, weight, bias, eps)

    def compile_arguments(self) -> dict[str, Any]:
        return {"backend": "inductor", "options": self._options}
