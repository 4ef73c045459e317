"""`torch.cond`. Where the shapes differ between its branches, it is compiled for the way that it goes."""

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
    def run(name: str) -> control_flow.State:
        result = walk.call(context, walk.function_of(context, node.attributes.get(name)), operands[1:])
        return result if isinstance(result, tuple) else (result,)

    if (condition := operands[0].reshape(())).known() is None:
        with suppress(VaryingShapes):
            return control_flow.branch(condition, partial(run, "true_fn"), partial(run, "false_fn"))
    return run("true_fn" if condition.numbers()[0] else "false_fn")
