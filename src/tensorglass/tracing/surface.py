"""Surface ops: NumPy's way of saying things, each defined by how it expands to primitives.

They are named `ops.add` and so on, after the Python functions that make them. The expansion is also
the type rule: an op gives whatever type its primitives give.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Shape, Size
from tensorglass.ir.types import TensorType, Type
from tensorglass.primitives.attributes import REQUIRED, Attribute
from tensorglass.tracing import graph

PREFIX = "ops."
Number = bool | int | float
Expand = TypeVar("Expand", bound=Callable[..., Node])


@dataclass(frozen=True)
class Surface:
    expand: Callable[..., Node]
    """From typed operands, and the attributes by name."""
    arity: int | None = 1
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    peers: tuple[int, int | None] = (0, None)
    """The range of the operands that share a dtype, which a literal among them takes."""
    keeps_scalars: bool = False
    """Whether scalars of a type give a scalar of that type."""
    needs_floats: bool = False
    takes_tuples: bool = False

    def peers_in(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[slice(*self.peers)]


SURFACE: dict[str, Surface] = {}


def surface(name: str, **fields: Any) -> Callable[[Expand], Expand]:
    def define(expand: Expand) -> Expand:
        SURFACE[PREFIX + name] = Surface(expand, **fields)
        return expand

    return define


def expand(op: str, operands: Sequence[Node], attributes: Mapping[str, Any]) -> Node:
    """The primitives for a surface op. Raises an `Error` that names the op and the types of its operands."""
    record = SURFACE[op]
    try:
        _check_use(record, operands, attributes)
        defaults = {name: attribute.default for name, attribute in record.attributes.items()}
        return record.expand(*operands, **{**defaults, **attributes})
    except Error as error:
        types = " and ".join(str(operand.type) for operand in operands) or "nothing"
        raise Error(f"{op} cannot take {types}: {error.message}") from None


def _check_use(record: Surface, operands: Sequence[Node], attributes: Mapping[str, Any]) -> None:
    if not operands or record.arity not in (None, len(operands)):
        raise Error(f"it needs {counted(record.arity or 1, 'operand')}")
    if not (record.takes_tuples or all(isinstance(operand.type, TensorType) for operand in operands)):
        raise Error("it needs tensors")
    for name, value in attributes.items():
        if name not in record.attributes:
            raise Error(f"it has no attribute {name}")
        if not record.attributes[name].form.admits(value):
            raise Error(f"{name} must be {record.attributes[name].form.value}")
    for name, attribute in record.attributes.items():
        if attribute.default is REQUIRED and name not in attributes:
            raise Error(f"it needs the attribute {name}")
    peers = [operand for operand in record.peers_in(operands) if isinstance(operand.type, TensorType)]
    if len({peer.dtype for peer in peers}) > 1:
        raise Error("their dtypes differ; astype converts")
    if record.needs_floats and peers[0].dtype.kind not in Kind.INEXACT:
        raise Error("it needs floats; astype converts")


# Literals


def default_dtype(number: Number) -> DType:
    return dtypes.pred if isinstance(number, bool) else dtypes.s32 if isinstance(number, int) else dtypes.f32


def literal(number: Number, type: Type) -> Node:
    """A number as a constant of the type that it met. Only a float type may round it."""
    if not isinstance(type, TensorType) or type.shape or type.dtype.kind not in Kind.DATA:
        raise Error(f"the literal {number} is a scalar, so it cannot be {type}")
    least, greatest = type.dtype.range
    if type.dtype.kind in Kind.BITS and not (least <= number <= greatest and number == int(number)):
        raise Error(f"the literal {number} is not a value of {type.dtype}")
    if type.dtype.kind in Kind.BITS:
        return graph.constant(int(number), type.dtype)
    rounds_again = isinstance(number, int) and dtypes.real_part(type.dtype) is not dtypes.f64
    with np.errstate(over="ignore"):
        return graph.constant(np.float64(dtypes.odd_double(int(number)) if rounds_again else number), type.dtype)


# What expansions are made of


def common_shape(*shapes: Shape) -> Shape:
    """By NumPy's rule. A symbolic size is never taken to be 1, so the program tests that it is equal."""
    extents = []
    for back in range(max(map(len, shapes)), 0, -1):
        found = list(dict.fromkeys(shape[-back] for shape in shapes if len(shape) >= back and shape[-back] != 1))
        if any(sizes.at_most(a + 1, b) for a in found for b in found):
            raise Error(f"the sizes {' and '.join(map(str, found))} do not broadcast")
        extents.append(min(found, key=lambda extent: not isinstance(extent, int), default=1))
    return tuple(extents)


def stretch(x: Node, shape: Sequence[Size]) -> Node:
    if len(x.shape) > len(shape):
        raise Error(f"it cannot be broadcast to {list(shape)}, which has fewer axes")
    return x if x.shape == tuple(shape) else graph.broadcast(x, shape, range(len(shape) - len(x.shape), len(shape)))


def each(op: str, /, *operands: Node | Number, **attributes: Any) -> Node:
    """An elementwise primitive with broadcasting. A number takes the dtype of the last node."""
    model = [operand for operand in operands if isinstance(operand, Node)][-1]
    nodes = [x if isinstance(x, Node) else graph.constant(x, model.dtype) for x in operands]
    shape = common_shape(*(node.shape for node in nodes))
    return graph.apply(op, *(stretch(node, shape) for node in nodes), **attributes)


def compare(a: Node, direction: str, b: Node | Number) -> Node:
    return each("compare", a, b, direction=direction)


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else graph.apply("convert", x, type=TensorType(dtype, x.shape))


def widened(x: Node) -> Node:
    """For an op of several steps, which should round only once."""
    return convert(x, dtypes.f32) if x.dtype.is_narrow_float else x


def axes_of(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Counted from the front. None stands for all."""
    for axis in axes or ():
        if not -rank <= axis < rank:
            raise Error(f"there is no axis {axis} among {rank}")
    found = tuple(range(rank)) if axes is None else tuple(axis % rank for axis in axes)
    if len(set(found)) < len(found):
        raise Error(f"{list(axes or ())} names an axis twice")
    return found
