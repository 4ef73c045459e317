"""Compiling the graph of a lazy tensor. Its data become parameters, so graphs of one structure share a program."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.scopes import Body
from tensorglass.ir.types import TensorType
from tensorglass.passes.cse import structure_of
from tensorglass.runtime.programs import Program, compile
from tensorglass.tracing.templates import adopt_enclosed

DATA, TRACED = "data", "traced"
"""The ops of the leaves: an array, and an argument of a function that `jit` is tracing."""


def data_node(array: Array, location: Location | None) -> Node:
    """The leaf that holds an array."""
    type = TensorType(dtypes.FROM_NUMPY[array.dtype], array.shape)
    return Node(DATA, (), {"value": array}, type, location=location)


def function_for(result: Node, first: Sequence[Node] = ()) -> tuple[Function, list[Node]]:
    """The function that computes `result`, and the leaves that it found in the graph.

    Its parameters are the nodes of `first`, and then those leaves.
    """
    nodes = list(post_order([result], set(first)))
    leaves = [node for node in nodes if node.op in (DATA, TRACED)]
    body = Body((), [node for node in nodes if node.op not in (DATA, TRACED)], result, result.location)
    function = body.function("main", [*first, *leaves], is_typed=True)
    return function.mapped(_named_by_number), leaves


def _named_by_number(node: Node) -> Node:
    return replace(node, name=f"x{node.attributes['number']}") if node.op == "parameter" else node


def module_for(function: Function) -> Module:
    """A module with this entry, and with the functions that its nodes enclose, such as combiners."""
    return adopt_enclosed(Module("main", {function.name: function}, function.name))


@dataclass(frozen=True)
class _Graph:
    """A function as a key of the cache of programs, which compares by structure alone."""

    structure: Hashable
    function: Function = field(compare=False)


def program_for(function: Function) -> Program:
    """The compiled program of a function, which is shared with recent ones of the same structure."""
    return _compiled(_Graph(structure_of(function), function))


@lru_cache(128)
def _compiled(graph: _Graph) -> Program:
    return compile(module_for(graph.function))
