"""The tracer: tensors with operators and NumPy's broadcasting, each operation on which makes typed primitives."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.sizes import Polynomial, Shape, Size
from tensorglass.ir.types import TensorType, TupleType
from tensorglass.primitives.python_operators import COMPARISON_DIRECTIONS, PythonOperators, primitive_for
from tensorglass.tracing import graph
from tensorglass.tracing.combiners import combiner, initial_value
from tensorglass.tracing.size_oracle import SizeOracle, Undecided

Operand: TypeAlias = "Traced | Polynomial | float"
"""A number or a size takes the dtype of the tensor that it meets."""

OMITTED = Node("omitted", type=TupleType(()))
"""Stands for an optional operand that is left out."""


class Tracer:
    """Makes traced tensors, and answers what their operations ask about sizes and values.

    This plain tracer has no state: it never speculates on sizes, and knows only the values of constants.
    The importers' `Context` is the subclass that does more.
    """

    assume: SizeOracle = SizeOracle()
    keeps_composites = False
    """Whether a library function that has a composite op makes that op, rather than its decomposition."""

    # From nodes and back

    def wrap(self, node: Node) -> Any:
        """A node as a value: a `Traced`, a Python tuple of values, or None for an operand that is left out."""
        if node is OMITTED:
            return None
        if isinstance(node.type, TupleType):
            elements = node.operands if node.op == "tuple" else graph.unpack(node)
            return tuple(map(self.wrap, elements))
        return Traced(node, self)

    def unwrap(self, value: Any) -> Node:
        """The inverse of `wrap`."""
        if isinstance(value, Traced):
            return value.node
        if value is None:
            return OMITTED
        return graph.apply("tuple", *map(self.unwrap, value))

    def function(
        self, name: str, parameters: Sequence[Node], result: Node, substitutes: Mapping[Node, Node]
    ) -> Function:
        """A function that computes a traced result. Its nodes are stamped copies, down to those with substitutes."""
        copies = dict(substitutes)
        for node in post_order([result], set(substitutes)):
            operands = tuple(copies[operand] for operand in node.operands)
            op = "tuple" if node.op == "omitted" else node.op
            copies[node] = self.stamp(node, replace(node, op=op, operands=operands))
        return Function(name, (), (), copies[result]).with_body(parameters, copies[result])

    # New tensors

    def constant(self, value: Any, dtype: DType | None = None) -> Traced:
        with np.errstate(over="ignore"):
            return Traced(graph.constant(value, dtype), self)

    def number(self, value: Size | float, dtype: DType = dtypes.s64) -> Traced:
        """A scalar, which may be a symbolic size."""
        if isinstance(value, Polynomial):
            return Traced(graph.size(value), self).to(dtype)
        if dtype.kind in Kind.INTEGER and not dtype.range[0] <= value <= dtype.range[1]:
            raise Error(f"{value} is not a value of {dtype}")
        return self.constant(value, dtype)

    def vector(self, values: Sequence[Size]) -> Traced:
        """Sizes as a vector of s64."""
        if all(isinstance(value, int) for value in values):
            return self.constant(values, dtypes.s64)
        return stack([self.number(value) for value in values], 0)

    def full(self, shape: Iterable[Size], value: Size | float, dtype: DType) -> Traced:
        return self.number(value, dtype).stretch(shape)

    def iota(self, shape: Iterable[Size], axis: int = 0, dtype: DType = dtypes.s64) -> Traced:
        """A tensor in which each element is its own index along the axis."""
        return Traced(graph.apply("iota", type=TensorType(dtype, tuple(shape)), iota_dimension=axis), self)

    def require(self, value: Traced, holds: Traced, complaint: str) -> Traced:
        """The same value, but a program that uses it stops with an error unless all of `holds` is true."""
        all_hold = holds.reduce("and")
        known = all_hold.known()
        if known is not None and known:
            return value
        return value.primitive("require", all_hold, complaint=complaint)

    # What the importers override

    def known_value(self, node: Node) -> Array | None:
        """The value of a node, if it is known at compile time. An array of objects holds symbolic sizes."""
        value = node.attributes["value"] if node.op == "constant" else None
        return value if isinstance(value, np.ndarray) else None

    def demand_value(self, node: Node) -> Array:
        """The value of a node, without which tracing cannot go on."""
        value = self.known_value(node)
        if value is None:
            raise Undecided("it depends on the values of an input")
        return value

    def stamp(self, primitive: Node, copy: Node) -> Node:
        """Give the copy of a primitive that goes into a function its name, location and origin."""
        return copy

    def finished_nodes(self) -> Container[Node]:
        """The nodes that a loop or a branch begun now captures. It computes any other again, inside itself."""
        return ()

    def inside_control_flow(self) -> AbstractContextManager[None]:
        """The context in which the body of a loop or a branch is traced."""
        return nullcontext()

    @property
    def is_only_typing(self) -> bool:
        """Whether the graph is traced for its types alone, and will never run."""
        return False


@dataclass(frozen=True, slots=True, eq=False)
class Traced(PythonOperators):
    """A node with operators and methods, which broadcast as NumPy's do but never change a dtype unasked.

    `/` on integers rounds towards zero. `==` is identity, and `equals` compares elements.
    """

    node: Node
    tracer: Tracer

    def __bool__(self) -> bool:
        raise TypeError("a traced tensor has no truth; test it against None")

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return self.node.tensor.size

    def axis(self, axis: int) -> int:
        """An axis, counted from the front."""
        return normalise_axes([axis], self.rank)[0]

    def axes(self, axes: Sequence[int] | None) -> tuple[int, ...]:
        """Distinct axes, counted from the front. None stands for all."""
        return normalise_axes(axes, self.rank)

    def _with_node(self, node: Node) -> Traced:
        return self if node is self.node else Traced(node, self.tracer)

    # Its value at compile time. In an importer, all but `known` are a graph break if the value depends on data.

    def known(self) -> Array | None:
        """The elements, if they follow from constants alone."""
        value = self.tracer.known_value(self.node)
        return None if value is None or value.dtype == object else value

    def sizes(self) -> tuple[Size, ...]:
        """The elements as sizes. Those that vary are symbolic, so one compilation serves all."""
        if self.dtype.kind not in Kind.INTEGER:
            raise Error(f"sizes must be integers, not {self.dtype}")
        return self._elements()

    def integers(self) -> tuple[int, ...]:
        """The elements as integers. Each other value needs a compilation of its own, so this is for axes."""
        return tuple(map(self.tracer.assume.exact, self.sizes()))

    def numbers(self) -> tuple[Any, ...]:
        """The elements as Python's numbers, for any dtype, at the same cost as `integers`."""
        return self.integers() if self.dtype.kind in Kind.INTEGER else self._elements()

    def _elements(self) -> tuple[Any, ...]:
        return tuple(self.tracer.demand_value(self.node).reshape(-1).tolist())

    # Any primitive

    def primitive(self, op: str, /, *others: Traced, **attributes: Any) -> Traced:
        """A primitive with this as its first operand. Nothing is broadcast."""
        return Traced(graph.apply(op, self.node, *(other.node for other in others), **attributes), self.tracer)

    def unpack(self) -> list[Traced]:
        """The results of a primitive that has several."""
        return [Traced(node, self.tracer) for node in graph.unpack(self.node)]

    # Elementwise

    def like(self, other: Operand) -> Traced:
        """A number or a size as a scalar of this dtype. A tensor stays as it is."""
        return other if isinstance(other, Traced) else self.tracer.number(other, self.dtype)

    def apply(self, op: str, /, *others: Operand, **attributes: Any) -> Traced:
        """An elementwise primitive with this as its first operand, after broadcasting."""
        first, *rest = broadcast_together(self, *map(self.like, others))
        return first.primitive(op, *rest, **attributes)

    def _operate(self, name: str, /, *operands: Operand) -> Traced:
        if name == "abs" and self.dtype.kind in Kind.PRED | Kind.UNSIGNED:
            return self
        if name in ("add", "multiply") and operands[0] is not self:
            operands = operands[::-1]  # the canonical form has the constant on the right
        first, *others = map(self.like, operands)
        if name in COMPARISON_DIRECTIONS:
            return first.apply("compare", *others, direction=COMPARISON_DIRECTIONS[name])
        return first.apply(primitive_for(name, self.dtype), *others)

    def equals(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="EQ")

    def differs(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="NE")

    def maximum(self, other: Operand) -> Traced:
        return self.apply("maximum", other)

    def minimum(self, other: Operand) -> Traced:
        return self.apply("minimum", other)

    def to(self, dtype: DType) -> Traced:
        return self if self.dtype is dtype else self.primitive("convert", type=TensorType(dtype, self.shape))

    def widened(self) -> Traced:
        """A narrow float in f32, for work of several steps that should round only once. Any other stays as it is."""
        return self.to(dtypes.f32) if self.dtype.is_narrow_float else self

    # Movement

    def reshape(self, shape: Iterable[Size]) -> Traced:
        return self._with_node(graph.reshape(self.node, tuple(shape)))

    def transpose(self, axes: Iterable[int]) -> Traced:
        return self._with_node(graph.transpose(self.node, tuple(axes)))

    def move(self, source: int, target: int) -> Traced:
        """Put one axis in another place."""
        source = self.axis(source)
        order = [axis for axis in range(self.rank) if axis != source]
        order.insert(self.axis(target), source)
        return self.transpose(order)

    def flip(self, *axes: int) -> Traced:
        """Reverse the order of the elements along some axes."""
        reversed_axes = tuple(axis for axis in sorted(self.axes(axes)) if self.shape[axis] != 1)
        return self.primitive("reverse", dimensions=reversed_axes) if reversed_axes else self

    def unsqueeze(self, *axes: int) -> Traced:
        """Add axes of size 1, at these positions in the result."""
        shape = list(self.shape)
        for axis in sorted(normalise_axes(axes, self.rank + len(axes))):
            shape.insert(axis, 1)
        return self.reshape(shape)

    def squeeze(self, *axes: int) -> Traced:
        """Drop axes of size 1."""
        dropped = self.axes(axes)
        for axis in dropped:
            if not self.tracer.assume.equal(self.shape[axis], 1, guess=True):
                raise Error(f"axis {axis} has the size {self.shape[axis]}, not 1")
        return self.reshape(extent for axis, extent in enumerate(self.shape) if axis not in dropped)

    def broadcast(self, shape: Iterable[Size], axes: Iterable[int]) -> Traced:
        """Broadcast by HLO's rule: `axes` says which axis of the result each axis becomes."""
        return self._with_node(graph.broadcast(self.node, tuple(shape), tuple(axes)))

    def stretch(self, shape: Iterable[Size]) -> Traced:
        """Broadcast by NumPy's rule, which aligns the last axes."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        new_axes = len(shape) - self.rank
        if new_axes < 0:
            raise Error(f"{self.node.type} cannot be broadcast to {list(shape)}, which has fewer axes")

        # The primitive repeats only an axis whose size is written as 1, so a symbol that is 1 is reshaped to that.
        equal = self.tracer.assume.equal
        own_shape = list(self.shape)
        for axis, (old, new) in enumerate(zip(self.shape, shape[new_axes:], strict=True)):
            if old != 1 and not equal(old, new, guess=True) and equal(old, 1):
                own_shape[axis] = 1
        return self.reshape(own_shape).broadcast(shape, range(new_axes, len(shape)))

    def slice(self, axis: int, start: Size, stop: Size, step: int = 1) -> Traced:
        """Take a range that lies within one axis, and goes forwards."""
        ranges: list[tuple[Size, Size, int]] = [(0, extent, 1) for extent in self.shape]
        if ranges[axis] == (start, stop, step):
            return self
        ranges[axis] = start, stop, step
        return self.primitive("slice", slice=tuple(ranges))

    def pad(self, widths: Iterable[tuple[Size, Size]], filler: Operand = 0) -> Traced:
        """Add elements before and after each axis. Negative widths cut."""
        padding = tuple((before, after, 0) for before, after in widths)
        return self.primitive("pad", self.like(filler).reshape(()), padding=padding)

    # Reductions. With `keep`, the reduced axes stay, with size 1.

    def initial_value(self, op: str) -> Traced:
        """The scalar of this dtype that a reduction by the op starts from."""
        return Traced(initial_value(op, self.dtype), self.tracer)

    def reduce(self, op: str, axes: Sequence[int] | None = None, keep: bool = False) -> Traced:
        """Reduce by "add", "multiply", "maximum", "minimum", "and" or "or". No elements give the op's identity."""
        axes = tuple(sorted(self.axes(axes)))
        if not axes:
            return self
        reduced = self.primitive("reduce", self.initial_value(op), dimensions=axes, to_apply=combiner(op, self.dtype))
        return reduced.unsqueeze(*axes) if keep else reduced

    def sum(self, axes: Sequence[int] | None = None, keep: bool = False) -> Traced:
        return self.reduce("add", axes, keep)

    def mean(self, axes: Sequence[int] | None = None, keep: bool = False) -> Traced:
        count = sizes.product(self.shape[axis] for axis in self.axes(axes))
        return (self.widened().sum(axes, keep) / count).to(self.dtype)


def traced(node: Node) -> Traced:
    """A node under a plain tracer."""
    return Traced(node, Tracer())


def normalise_axes(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes of a tensor of this rank, counted from the front. None stands for all."""
    if axes is None:
        return tuple(range(rank))
    for axis in axes:
        if not -rank <= axis < rank:
            raise Error(f"there is no axis {axis} among {rank}")
    from_front = tuple(axis % rank for axis in axes)
    if len(set(from_front)) < len(from_front):
        raise Error(f"{list(axes)} names an axis twice")
    return from_front


def broadcast_together(*tensors: Traced) -> list[Traced]:
    """The tensors, each stretched to their common shape."""
    shape = tensors[0].tracer.assume.common_shape(*(tensor.shape for tensor in tensors))
    return [tensor.stretch(shape) for tensor in tensors]


def select(condition: Traced, chosen: Operand, otherwise: Operand) -> Traced:
    """`chosen` where the condition holds, and `otherwise` elsewhere. At least one of the two is a tensor."""
    tensor = chosen if isinstance(chosen, Traced) else otherwise
    assert isinstance(tensor, Traced)
    return condition.apply("select", tensor.like(chosen), tensor.like(otherwise))


def concatenate(parts: Sequence[Traced], axis: int) -> Traced:
    """Join along an existing axis."""
    first, *others = parts
    return first.primitive("concatenate", *others, dimensions=(first.axis(axis),)) if others else first


def stack(parts: Sequence[Traced], axis: int) -> Traced:
    """Join along a new axis."""
    return concatenate([part.unsqueeze(axis) for part in parts], axis)
