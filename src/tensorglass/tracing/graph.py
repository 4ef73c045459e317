"""Building nodes that get their types from the type rules as they are made."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import UNKNOWN, TensorType, TupleType, Type
from tensorglass.primitives.context import OpContext


def apply(op: str, /, *operands: Node, type: Type = UNKNOWN, module: Module | None = None, **attributes: Any) -> Node:
    """A primitive node, typed by its op's rule.

    `type` is for ops whose operands do not settle it, and `module` for those that refer to functions.
    """
    ctx = OpContext(Node(op, operands, attributes, type), module)
    return Node(op, operands, attributes, ctx.op.infer(ctx))


def constant(value: Any, dtype: DType | None = None) -> Node:
    """A constant that holds a read-only copy of the value."""
    array = np.array(value, dtype.numpy if dtype else None, order="C")
    array.flags.writeable = False
    return Node("constant", (), {"value": array}, TensorType(dtypes.FROM_NUMPY[array.dtype], array.shape))


def size(value: Size) -> Node:
    """A size, which may be symbolic, as a scalar of s64."""
    return constant(value, dtypes.s64) if isinstance(value, int) else apply("size", value=value)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    """A `reshape`, or the node itself if it has that shape."""
    return x if x.shape == tuple(shape) else apply("reshape", x, type=TensorType(x.dtype, tuple(shape)))


def transpose(x: Node, axes: Sequence[int]) -> Node:
    """A `transpose`, or the node itself if the axes are in order."""
    return x if list(axes) == sorted(axes) else apply("transpose", x, dimensions=tuple(axes))


def broadcast(x: Node, shape: Sequence[Size], axes: Sequence[int] = ()) -> Node:
    """A `broadcast`. `axes` says which axis of the result each axis of `x` becomes."""
    return apply("broadcast", x, type=TensorType(x.dtype, tuple(shape)), dimensions=tuple(axes))


def pack(values: Sequence[Node]) -> Node:
    """One value as itself, and any other number as a tuple."""
    return values[0] if len(values) == 1 else apply("tuple", *values)


def unpack(value: Node) -> list[Node]:
    """The inverse of `pack`."""
    if not isinstance(value.type, TupleType):
        return [value]
    return [apply("get-tuple-element", value, index=index) for index in range(len(value.type.elements))]
