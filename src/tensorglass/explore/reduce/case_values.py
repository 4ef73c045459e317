"""The values that the nodes of a program's entry take, so that `reduce` can put an input in the place of any."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorglass.explore.reduce.cases import Reproducer
from tensorglass.explore.samples import random_array
from tensorglass.explore.verification import interpret
from tensorglass.infer.arguments import type_of
from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir.attributes import references_in
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import value_of
from tensorglass.ir.types import TensorType, TupleType, Type, is_plain, without_layouts
from tensorglass.ir.values import copied
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.runtime.signature import Signature


def values_in(case: Reproducer) -> dict[int, Any]:
    """The value of each node of the entry, keyed by position so that another process can send them back.

    A node that cannot be run gets random values, and its users go on from those.
    """
    entry = case.module.entry
    values: dict[Node, Any] = dict(zip(entry.parameters, case.arguments, strict=True))
    sizes = Signature(case.module).call(case.arguments).sizes
    interpreter = Interpreter(case.module, sizes)
    generator = np.random.default_rng(0)

    def random_value(type: Type) -> Any:
        if isinstance(type, TupleType):
            return tuple(map(random_value, type.elements))
        assert isinstance(type, TensorType)
        return random_array(generator, type.dtype, [value_of(extent, sizes) for extent in type.shape])

    for node, specialised in zip(entry.nodes, interpreter.module.entry.nodes, strict=True):
        if node in values or not is_plain(node.type):
            continue
        try:
            if node.op in OPS and OPS[node.op].category not in (Category.STRUCTURE, Category.COMPOSITE):
                operands = [values[operand] for operand in node.operands]
                values[node] = copied(interpreter.evaluate(specialised, *operands))
            else:  # it may need expanding first
                alone = case.only({node}, values)
                values[node] = interpret(alone.module, alone.arguments)
        except Exception:  # which may be the very failure that is being reduced
            with suppress(Error, AssertionError, ValueError):
                values[node] = random_value(node.type)
    return {position: values[node] for position, node in enumerate(entry.nodes) if node in values}


def calls_in(case: Reproducer, values: dict[Node, Any]) -> list[tuple[str, Sequence[Any]]]:
    """Each function that the entry calls, branches to or loops over, with the arguments that it gets first."""
    calls: list[tuple[str, Sequence[Any]]] = []
    for node in case.module.entry.nodes:
        if not all(operand in values for operand in node.operands):
            continue
        operands = [values[operand] for operand in node.operands]
        for name in references_in(node.attributes):
            if function := case.module.functions.get(name):
                arguments = _arguments_for(function, operands)
                if arguments is not None:
                    calls.append((name, arguments))
    return calls


def _arguments_for(callee: Function, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The operands that fit a callee: all of them or, for a branch, all or one of those after the selector."""
    wanted = [without_layouts(type) for type in callee.type.parameters]
    for arguments in operands, operands[1:], *([operand] for operand in operands[1:]):
        if [type_of("", argument, None) for argument in arguments] == wanted:
            return arguments
    return None
