"""`torch.cond`. Where the shapes differ between its branches, it is compiled for the way that it goes."""

from contextlib import suppress
from functools import partial
from typing import Any

from tensorglass.importers import control, walk
from tensorglass.importers.context import Context, Unsteady
from tensorglass.ir.nodes import Node

COND = "higher_order.cond"


def expand(context: Context, node: Node, operands: list[Any]) -> control.State:
    def run(name: str) -> control.State:
        result = walk.call(context, walk.function_of(context, node.attributes.get(name)), operands[1:])
        return result if isinstance(result, tuple) else (result,)

    if (condition := operands[0].reshape(())).known() is None:
        with suppress(Unsteady):
            return control.branch(condition, partial(run, "true_fn"), partial(run, "false_fn"))
    return run("true_fn" if condition.numbers()[0] else "false_fn")
