"""From the nodes of Dynamo's graph to a program's instructions.

Besides the native operators, a program takes only what it computes exactly as torch does: views,
copies, sums and products. A view costs no instruction, since Dynamo's example of each value
already tells where its elements lie.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from quant.backends.native.program import (
    DTYPES,
    MAX_RANK,
    Buffer,
    Extent,
    Instruction,
    Operand,
    Program,
    assemble,
)
from quant.torch_private import example_of, linear_form, share_storage

# Methods of tensors that give a view or, where they must, a copy of the same elements in order.
_RESHAPES = {"reshape", "flatten", "contiguous"}
_VIEWS = {
    *(operator.getitem, "view", "unflatten", "permute", "transpose", "expand", "narrow", "select"),
    *("squeeze", "unsqueeze", "split", "chunk", "unbind", "detach", "float", "to", *_RESHAPES),
}
_ARITHMETIC = {operator.add: "add", operator.mul: "mul"}


class Unlowerable(Exception):
    """A node does something that no instruction does."""


def is_native(node: Node, ops: Any) -> bool:
    return getattr(node.target, "namespace", None) == ops.name


class Lowering:
    """Takes consecutive nodes. The values that they read from other nodes become `inputs`."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops
        self.nodes: list[Node] = []
        self.computed: set[Node] = set()  # The others of `nodes` are views and sizes.
        self._instructions: list[Instruction] = []
        self._inputs: dict[Node, Buffer] = {}
        # Each value's buffer, and the example that fills that buffer.
        self._homes: dict[Node, tuple[Buffer, Tensor]] = {}

    @property
    def inputs(self) -> list[Node]:
        used = {buffer for each in self._instructions for buffer in each.buffers}
        return [node for node, buffer in self._inputs.items() if buffer in used]

    def add(self, node: Node) -> None:
        """Raises Unlowerable, and then leaves the program as it was."""
        example = example_of(node)
        if self._is_view(node):
            self._homes[node] = self._home(node.all_input_nodes[0])
        elif not isinstance(example, int | torch.SymInt | torch.Size):
            if not isinstance(example, Tensor) or not example.is_contiguous():
                raise Unlowerable(node.target)
            buffer = _buffer_for(example)
            self._instructions += self._lower(node, _operand(example, buffer, example))
            self._homes[node] = buffer, example
            self.computed.add(node)
        self.nodes.append(node)

    def finish(self, outputs: Sequence[Node]) -> Program:
        results = []
        for node in outputs:
            example, result = example_of(node), self._operand(node)
            if example.dtype != torch.float32:
                raise Unlowerable(node.target)
            if node not in self.computed:
                dense = example.new_empty(example.shape)
                view, result = result, _operand(dense, _buffer_for(dense), dense)
                self._instructions.append(Instruction("copy", result, [view]))
            results.append(result)
        inputs = [self._inputs[node] for node in self.inputs]
        return assemble(self._instructions, inputs, results, self._ops.operators())

    def _lower(self, node: Node, output: Operand) -> list[Instruction]:
        example = example_of(node)
        if is_native(node, self._ops):
            *arguments, _shape = node.args
            numbers = [each for each in arguments if isinstance(each, int | float)]
            tensors = [each for each in arguments if not isinstance(each, int | float)]
            inputs = [None if each is None else self._operand(each) for each in tensors]
            name = node.target.name().partition("::")[2]  # type: ignore[union-attr]
            return [Instruction(name, output, inputs, numbers)]
        if example.dtype != torch.float32 or node.kwargs:
            raise Unlowerable(node.target)
        match node.target, node.args:
            case target, (Node() as a, int() | float() as number) if target in _ARITHMETIC:
                inputs = [self._floats(a, example.shape), None]
                return [Instruction(_ARITHMETIC[target], output, inputs, [number])]
            case target, (Node() as a, Node() as b) if target in _ARITHMETIC:
                inputs = [self._floats(each, example.shape) for each in (a, b)]
                return [Instruction(_ARITHMETIC[target], output, inputs)]
            case target, (Node() as source, *_) if target in _RESHAPES:
                view = self._floats(source)
                in_order = example.view(example_of(source).shape)
                return [Instruction("copy", _operand(in_order, output.buffer, example), [view])]
            case torch.cat, (list() | tuple() as pieces, int() as dim):
                return self._concatenate(pieces, dim, example, output)
            case operator.getitem, (Node() as table, Node() as ids) if _gathers(table, ids):
                return [Instruction("gather", output, [self._operand(table), self._operand(ids)])]
        raise Unlowerable(node.target)

    def _concatenate(
        self, pieces: Sequence[Any], dim: int, whole: Tensor, output: Operand
    ) -> list[Instruction]:
        copies, start = [], 0
        for piece in pieces:
            view = self._floats(piece)
            if len(view.sizes) != whole.dim():
                raise Unlowerable(piece)
            place = whole.narrow(dim, start, example_of(piece).shape[dim])
            copies.append(Instruction("copy", _operand(place, output.buffer, whole), [view]))
            start += place.shape[dim]
        return copies

    def _is_view(self, node: Node) -> bool:
        if node.target not in _VIEWS or not node.all_input_nodes:
            return False
        result, source = (_first(example_of(each)) for each in (node, node.all_input_nodes[0]))
        both = isinstance(result, Tensor) and isinstance(source, Tensor)
        return both and result.dtype == source.dtype and share_storage(result, source)

    def _home(self, node: Any) -> tuple[Buffer, Tensor]:
        if node not in self._homes:
            example = example_of(node) if isinstance(node, Node) else None
            if not isinstance(example, Tensor) or not example.is_contiguous() or not example.is_cpu:
                raise Unlowerable(node)
            self._inputs[node] = _buffer_for(example)
            self._homes[node] = self._inputs[node], example
        return self._homes[node]

    def _operand(self, node: Any) -> Operand:
        home = self._home(node)
        return _operand(example_of(node), *home)

    def _floats(self, node: Any, broadcast_to: Sequence[int] | None = None) -> Operand:
        operand = self._operand(node)
        if operand.dtype != torch.float32:
            raise Unlowerable(node.target)
        if broadcast_to is None:
            return operand
        wide = example_of(node).expand(broadcast_to)
        return replace(operand, sizes=_extents(wide.shape), strides=_extents(wide.stride()))


def _gathers(table: Node, ids: Node) -> bool:
    rows, indices = example_of(table), example_of(ids)
    both = isinstance(rows, Tensor) and isinstance(indices, Tensor)
    dense = both and rows.is_contiguous() and indices.is_contiguous()
    return dense and rows.dim() == 2 and indices.dtype == torch.int32


def _first(example: Any) -> Any:
    """The pieces of a split all lie in one buffer, so the first speaks for all."""
    return example[0] if isinstance(example, tuple | list) and example else example


def _buffer_for(example: Tensor) -> Buffer:
    return Buffer(*_extents([example.numel() * example.itemsize]))


def _operand(example: Tensor, buffer: Buffer, whole: Tensor) -> Operand:
    if example.dtype not in DTYPES or example.dim() > MAX_RANK:
        raise Unlowerable(f"{example.dtype} of {example.dim()} dimensions")
    [offset] = _extents([(example.storage_offset() - whole.storage_offset()) * example.itemsize])
    sizes, strides = _extents(example.shape), _extents(example.stride())
    return Operand(buffer, example.dtype, offset, sizes, strides)


def _extents(sizes: Sequence[int | torch.SymInt]) -> tuple[Extent, ...]:
    try:
        return tuple(Extent(*linear_form(size)) for size in sizes)
    except ValueError as error:
        raise Unlowerable(error) from error
