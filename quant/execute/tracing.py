"""Captures a chain of modules with Dynamo, and lowers its whole graph to one program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from quant import torch_private
from quant.backends.native.lowering import Lowering, Unlowerable
from quant.backends.native.program import Program
from quant.errors import ModelError
from quant.execute.dynamo import naming_graph_breaks, own_copy
from quant.execute.graphs import run_chain
from quant.execute.programs import Traced

_EXAMPLE_ROWS = 3  # Dynamo would take 0 or 1 for a constant.


def trace(
    modules: Sequence[nn.Module], inputs: Sequence[Tensor], row_inputs: int, ops: Any
) -> Traced:
    """Runs nothing: only the inputs' shapes matter."""
    examples = [
        x.new_empty((_EXAMPLE_ROWS, *x.shape[1:]) if index < row_inputs else x.shape)
        for index, x in enumerate(inputs)
    ]
    for example in examples[:row_inputs]:
        torch_private.mark_dynamic(example, 0)
    known: dict[int, int | str] = {id(example): index for index, example in enumerate(examples)}
    known |= {id(buffer): name for name, buffer in nn.ModuleList(modules).named_buffers()}
    lowered: list[tuple[Program, list[int | str]]] = []

    def lower(module: GraphModule, values: Sequence[Any]) -> Callable[..., Any]:
        *nodes, returned = module.graph.nodes
        given = dict(zip(module.graph.find_nodes(op="placeholder"), values, strict=True))
        lowering = Lowering(ops)
        for node in nodes:
            if node not in given:
                lowering.add(node)
        program = lowering.finish(returned.args[0])
        lowered.append((program, [known[id(given[node])] for node in lowering.inputs]))
        # In place of each output its index, which Dynamo arranges as the chain returns it.
        return lambda *_: tuple(range(len(program.outputs)))

    options: dict[str, Any] = {"guard_filter_fn": lambda entries: [False] * len(entries)}
    capture = torch.compile(
        own_copy(run_chain), backend=lower, fullgraph=True, dynamic=False, options=options
    )
    try:
        with naming_graph_breaks():
            returns = capture(modules, examples)
    except torch_private.BackendFailed as error:
        if isinstance(cause := error.inner_exception, Unlowerable):
            raise ModelError(f"No instruction of a program computes {cause}.") from error
        raise
    return Traced(*lowered[0], returns if isinstance(returns, int) else list(returns))
