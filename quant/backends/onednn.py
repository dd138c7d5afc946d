"""oneDNN's int8 matmul, between a prologue and an epilogue that Inductor fuses.

Only `w8a8` has a oneDNN kernel. The other schemes, experts and attention run as in `reference`.
"""

import itertools
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quant import system
from quant.backends.reference import ReferenceBackend, ReferenceLinear, opaque
from quant.errors import BackendError
from quant.formats.layer import Layer
from quant.formats.rotation import padded
from quant.formats.schemes import W8A8
from quant.ops import Backend, Linear


@dataclass(frozen=True)
class Operands:
    """The activations that oneDNN multiplies quickly and exactly on one kind of CPU."""

    instruction_set: str
    dtype: torch.dtype
    limit: int

    @property
    def zero_point(self) -> int:
        return 0 if self.dtype == torch.int8 else self.limit + 1


def operands_for(architecture: str, features: frozenset[str]) -> Operands:
    if architecture == "aarch64":
        # Only signed activations reach the Compute Library; on x86 it is the reverse.
        return Operands("neon", torch.int8, 127)
    for exact in ("amx_int8", "avx512_vnni", "avx_vnni"):
        if exact in features:
            return Operands(exact, torch.uint8, 127)
    # Without VNNI two products are added in 16 bits, which 8-bit activations would saturate.
    return Operands("avx2" if "avx2" in features else architecture, torch.uint8, 63)


@dataclass(frozen=True)
class _Packed:
    weight: Tensor
    scales: Tensor
    zero_points: Tensor


# Inductor cannot take oneDNN's opaque tensors as inputs, so graphs carry only a key to them.
_packed: dict[int, _Packed] = {}
_keys = itertools.count()


@opaque(lambda codes, key, rows, _: codes.new_empty(len(codes), rows, dtype=torch.float32))
def _onednn_matmul(codes: Tensor, key: Tensor, rows: int, zero_point: int) -> Tensor:
    packed = _packed[int(key)]
    sums: Tensor = torch.ops.onednn.qlinear_pointwise(
        *(codes, 1.0, zero_point),
        *(packed.weight, packed.scales, packed.zero_points),
        None,  # The bias comes after the scale of each token, which oneDNN does not take.
        *(1.0, 0, torch.float32),
        *("none", [], ""),
    )
    return sums


class OnednnLinear(ReferenceLinear):
    key: Tensor

    def __init__(self, layer: Layer, operands: Operands) -> None:
        super().__init__(layer, operands.limit)
        self.rows, self.operand_dtype, self.zero_point = (
            layer.rows,
            operands.dtype,
            operands.zero_point,
        )
        self._pack(self.weight)
        if not layer.table:
            del self.weight

    def _pack(self, codes: Tensor) -> None:
        key = next(_keys)
        _packed[key] = _Packed(
            torch.ops.onednn.qlinear_prepack(codes, None),
            torch.ones(self.rows),
            torch.zeros(self.rows, dtype=torch.int64),
        )
        weakref.finalize(self, _packed.pop, key)
        self.register_buffer("key", torch.tensor(key), persistent=False)

    # A key means nothing to a copy or to another process, so those get the codes instead.
    def get_extra_state(self) -> Tensor:
        return _packed[int(self.key)].weight.to_dense().T.contiguous()

    def set_extra_state(self, state: Tensor) -> None:
        key = int(self.key)
        _packed[key] = replace(_packed[key], weight=torch.ops.onednn.qlinear_prepack(state, None))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"codes": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        codes = state.pop("codes")
        super().__setstate__(state)
        self._pack(codes)

    def matmul(self, x: Tensor, chosen: Tensor | None) -> Tensor:
        codes = (x + self.zero_point).to(self.operand_dtype).reshape(-1, x.shape[-1])
        return _onednn_matmul(codes, self.key, self.rows, self.zero_point).view(
            *x.shape[:-1], self.rows
        )

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes + self.rows * padded(self.in_features)


class OnednnBackend(ReferenceBackend):
    name = "onednn"
    formats = (W8A8,)

    def __init__(self, operands: Operands | None = None) -> None:
        if not torch.backends.mkldnn.is_available():
            raise BackendError("This build of torch has no oneDNN. Use --backend native.")
        self._operands = operands or operands_for(system.architecture(), system.cpu_features())
        self.instruction_set = self._operands.instruction_set
        super().__init__(self._operands.limit)

    def linear(self, layer: Layer) -> Linear:
        has_kernel = layer.format in self.formats and layer.experts == 1
        return OnednnLinear(layer, self._operands) if has_kernel else super().linear(layer)

    def compile_arguments(self) -> dict[str, Any]:
        return Backend.compile_arguments(self)
