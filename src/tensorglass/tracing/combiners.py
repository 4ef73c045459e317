"""The small functions of scalars that reductions, scatters and sorts take as their `to_apply`."""

from collections.abc import Sequence
from functools import cache

from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.dtypes import DType
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.types import TensorType
from tensorglass.primitives import OPS
from tensorglass.tracing import graph


def enclose(name: str, parameters: Sequence[Node], result: Node) -> Enclosed:
    """A function that travels with the node that uses it, until `adopt_enclosed` puts it in a module."""
    return Enclosed(name, Function(name, (), (), result).with_body(parameters, result))


def scalar_parameters(**named: DType) -> list[Node]:
    """A scalar parameter for each name, in order."""
    return [parameter(number, TensorType(dtype), name) for number, (name, dtype) in enumerate(named.items())]


@cache
def combiner(op: str | None, dtype: DType) -> Enclosed:
    """The function that applies a primitive to two scalars. Without an op, it returns the second."""
    a, b = scalar_parameters(a=dtype, b=dtype)
    if op is None:
        return enclose(f"second.{dtype}", [a, b], b)
    return enclose(f"{op}.{dtype}", [a, b], graph.apply(op, a, b))


@cache
def ascending(dtype: DType) -> Enclosed:
    """The comparator for a sort from the least."""
    a, b = scalar_parameters(a=dtype, b=dtype)
    return enclose(f"less.{dtype}", [a, b], graph.apply("compare", a, b, direction="LT"))


def initial_value(op: str, dtype: DType) -> Node:
    """The constant that a reduction by this op starts from."""
    if op == "add":
        return graph.constant(0, dtype)  # an empty sum is +0, although the identity is -0
    identity = OPS[op].identity
    assert identity
    return graph.constant(identity(dtype), dtype)
