"""The `native` back end of torch.compile: programs for what they can run, Inductor for the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from quant import torch_private
from quant.backends.native.lowering import Lowering, Unlowerable, is_native

# These change Dynamo's examples after the fact, or can see past a tensor into its neighbours.
_ALTER_OR_READ_LAYOUTS = {
    *("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_"),
    *("resize_", "resize_as_", "set_", "as_strided_"),
    *("as_strided", "as_strided_copy", "as_strided_scatter"),
}


def compile_graph(
    ops: Any, module: GraphModule, examples: Sequence[Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    """For a graph of static shapes. `options` are Inductor's."""
    graph = module.graph
    if not any(_name_of(node) in _ALTER_OR_READ_LAYOUTS for node in graph.nodes):
        for run in _runs(graph, ops):
            _replace_with_program(graph, run, ops)
        module.recompile()
    return torch_private.inductor(module, examples, options)


def _name_of(node: Node) -> str:
    """Of a method, a function or an ATen operator."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _runs(graph: Graph, ops: Any) -> Iterator[Lowering]:
    """The stretches that start and end with a native operator, and have only what lowers between.

    What lies around them is left for Inductor to fuse with its neighbours.
    """
    nodes = list(graph.nodes)
    start = 0
    while start < len(nodes):
        end = start + 1
        if is_native(nodes[start], ops):
            lowered = _lower_from(nodes[start:], ops).nodes
            natives = [index for index, node in enumerate(lowered) if is_native(node, ops)]
            if len(natives) > 1:  # One operator alone is as quick without a program.
                end = start + natives[-1] + 1
                yield _lower_from(nodes[start:end], ops)
        start = end


def _lower_from(nodes: Sequence[Node], ops: Any) -> Lowering:
    """As many of `nodes` as lower."""
    lowering = Lowering(ops)
    for node in nodes:
        try:
            lowering.add(node)
        except Unlowerable:
            break
    return lowering


def _replace_with_program(graph: Graph, run: Lowering, ops: Any) -> None:
    """Views stay in the graph, where they go on aliasing what they did."""
    inside, needed = set(run.nodes), set[Node]()
    for node in reversed(run.nodes):
        views = node.users.keys() - run.computed
        if views - inside or views & needed:
            needed.add(node)
    outputs = [node for node in run.nodes if node in needed and node in run.computed]
    program = run.finish(outputs)
    with graph.inserting_before(run.nodes[0]):
        size = program.result_size.fixed
        result = graph.call_function(ops.run_inline.default, (program.code, run.inputs, 0, size))
        for node, (offset, sizes) in zip(outputs, program.outputs, strict=True):
            shape = [size.fixed for size in sizes]
            span = (result, 0, offset.fixed, math.prod(shape))
            view = graph.call_method("view", (graph.call_function(torch.narrow, span), shape))
            view.meta = node.meta
            node.replace_all_uses_with(view)
    for node in reversed(run.nodes):
        if not node.users:
            graph.erase_node(node)
