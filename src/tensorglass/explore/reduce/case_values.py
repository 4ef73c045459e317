"""The values that the nodes of a program's entry take, so that `reduce` can put an input in the place of any."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorglass.explore.reduce.cases import Case
from tensorglass.explore.samples import random_array
from tensorglass.explore.verification import interpret
from tensorglass.infer.arguments import type_of
from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir.attributes import references_in
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import value_of
from tensorglass.ir.types import TensorType, TupleType, Type, is_plain, without_layouts
from tensorglass.ir.values import copied
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.runtime.signature import Signature


def values_in(case: Case) -> dict[int, Any]:
    """By the position of the node. One that cannot be run gets random values, and its users go on from those."""
    nodes, values = (
        case.module.entry.nodes,
        dict[Node, Any](zip(case.module.entry.parameters, case.arguments, strict=True)),
    )
    sizes = Signature(case.module).call(case.arguments).sizes
    interpreter, generator = Interpreter(case.module, sizes), np.random.default_rng(0)

    def made_up(type: Type) -> Any:
        if isinstance(type, TupleType):
            return tuple(map(made_up, type.elements))
        assert isinstance(type, TensorType)
        return random_array(generator, type.dtype, [value_of(extent, sizes) for extent in type.shape])

    for node, fixed in zip(nodes, interpreter.module.entry.nodes, strict=True):
        if node in values or not is_plain(node.type):
            continue
        try:
            if node.op in OPS and OPS[node.op].category not in (Category.STRUCTURE, Category.COMPOSITE):
                values[node] = copied(interpreter.evaluate(fixed, *(values[x] for x in node.operands)))
            else:  # it may need expanding first
                alone = case.only({node}, values)
                values[node] = interpret(alone.module, alone.arguments)
        except Exception:  # which may be the very failure that is being reduced
            with suppress(Error, AssertionError, ValueError):
                values[node] = made_up(node.type)
    return {number: values[node] for number, node in enumerate(nodes) if node in values}


def calls_in(case: Case, values: dict[Node, Any]) -> list[tuple[str, Sequence[Any]]]:
    """Each function that the entry calls, branches to or loops over, with the arguments that it gets first."""
    found: list[tuple[str, Sequence[Any]]] = []
    for node in (node for node in case.module.entry.nodes if all(x in values for x in node.operands)):
        operands = [values[x] for x in node.operands]
        for name in references_in(node.attributes):
            function = case.module.functions.get(name)
            for arguments in (operands, operands[1:], *([x] for x in operands[1:])) if function else ():
                given = [type_of("", x, None) for x in arguments]
                if function and list(map(without_layouts, function.type.parameters)) == given:
                    found.append((name, arguments))
                    break
    return found
