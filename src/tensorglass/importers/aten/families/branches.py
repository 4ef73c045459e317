"""`torch.cond`. Where the shapes differ between its branches, the graph breaks at the condition."""

from contextlib import suppress
from functools import partial
from typing import Any

from tensorglass.importers import walk
from tensorglass.importers.context import Context
from tensorglass.ir.nodes import Node
from tensorglass.tracing.library import control_flow
from tensorglass.tracing.library.control_flow import VaryingShapes

COND = "higher_order.cond"


def expand(context: Context, node: Node, operands: list[Any]) -> control_flow.State:
    """Both branches under a `conditional`, or only the one that is taken if the condition is known or must be."""

    def run(name: str) -> control_flow.State:
        branch = walk.function_of(context, node.attributes.get(name))
        result = walk.call(context, branch, operands[1:])
        return result if isinstance(result, tuple) else (result,)

    condition = operands[0].reshape(())
    if condition.known() is None:
        with suppress(VaryingShapes):
            return control_flow.branch(condition, partial(run, "true_fn"), partial(run, "false_fn"))
    return run("true_fn" if condition.numbers()[0] else "false_fn")
