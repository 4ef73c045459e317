"""A tensor as the expansion of a foreign op handles it: with operators, NumPy's broadcasting, and short methods."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Array, DType
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Polynomial, Shape, Size
from tensorglass.tracing import graph, surface
from tensorglass.tracing.reductions import combiner, start_of

if TYPE_CHECKING:
    from tensorglass.importers.context import Context

Operand: TypeAlias = "Traced | Polynomial | float"
"""A number or a size takes the dtype of the tensor that it meets."""


@dataclass(frozen=True, slots=True, eq=False)
class Traced:
    node: Node
    context: Context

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
        """Counted from the front."""
        return surface.axes_of([axis], self.rank)[0]

    def axes(self, axes: Sequence[int] | None) -> tuple[int, ...]:
        """Counted from the front. None stands for all."""
        return surface.axes_of(axes, self.rank)

    def _of(self, node: Node) -> Traced:
        return Traced(node, self.context)

    # Its value at compile time. All but the first end the region if the value depends on data.

    def known(self) -> Array | None:
        """Its numbers, if they follow from constants alone."""
        value = self.context.known.value(self.node)
        return None if value is None or value.dtype == object else value

    def sizes(self) -> tuple[Size, ...]:
        """Its integers in a row. Those that vary are symbolic, so one compilation serves all."""
        if self.dtype.kind not in dtypes.Kind.INTEGER:
            raise Error(f"sizes must be integers, not {self.dtype}")
        return tuple(self.context.ask(self.node).reshape(-1).tolist())

    def integers(self) -> tuple[int, ...]:
        """Each other value needs a compilation of its own, so this is for axes and the like."""
        return tuple(map(self.context.assume.exact, self.sizes()))

    def numbers(self) -> tuple[Any, ...]:
        """The same, for any dtype."""
        if self.dtype.kind in dtypes.Kind.INTEGER:
            return self.integers()
        return tuple(self.context.ask(self.node).reshape(-1).tolist())

    # Any op

    def primitive(self, op: str, /, *others: Traced, **attributes: Any) -> Traced:
        return self._of(graph.apply(op, self.node, *(other.node for other in others), **attributes))

    def surface(self, name: str, /, *others: Traced, **attributes: Any) -> Traced:
        """One of `tensorglass.ops`. An attribute that is None has its default."""
        given = {key: value for key, value in attributes.items() if value is not None}
        try:
            return self._of(surface.expand(surface.PREFIX + name, [self.node, *(x.node for x in others)], given))
        except Error as error:  # whose own heading would name an op that the user never wrote
            raise Error(error.message.partition(": ")[2]) from None

    # Elementwise

    def like(self, other: Operand) -> Traced:
        return other if isinstance(other, Traced) else self.context.number(other, self.dtype)

    def apply(self, op: str, /, *others: Operand, **attributes: Any) -> Traced:
        """An elementwise primitive."""
        first, *rest = together(self, *map(self.like, others))
        return first.primitive(op, *rest, **attributes)

    def to(self, dtype: DType) -> Traced:
        return self._of(surface.convert(self.node, dtype))

    def widened(self) -> Traced:
        """For work of several steps, which should round only once."""
        return self._of(surface.widened(self.node))

    def __add__(self, other: Operand) -> Traced:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Traced:
        return self.apply("subtract", other)

    def __mul__(self, other: Operand) -> Traced:
        return self.apply("multiply", other)

    def __truediv__(self, other: Operand) -> Traced:
        """Integers round towards zero."""
        return self.apply("divide", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Traced:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Traced:
        return self.like(other) / self

    def __neg__(self) -> Traced:
        return self.apply("negate")

    def __abs__(self) -> Traced:
        return self if self.dtype.kind in dtypes.Kind.PRED | dtypes.Kind.UNSIGNED else self.apply("abs")

    def __and__(self, other: Operand) -> Traced:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Traced:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Traced:
        return self.apply("xor", other)

    def __invert__(self) -> Traced:
        return self.apply("not")

    def __lt__(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="LT")

    def __le__(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="LE")

    def __gt__(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="GT")

    def __ge__(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="GE")

    def equals(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="EQ")

    def differs(self, other: Operand) -> Traced:
        return self.apply("compare", other, direction="NE")

    def maximum(self, other: Operand) -> Traced:
        return self.apply("maximum", other)

    def minimum(self, other: Operand) -> Traced:
        return self.apply("minimum", other)

    # Movement

    def reshape(self, shape: Iterable[Size]) -> Traced:
        return self._of(graph.reshape(self.node, tuple(shape)))

    def transpose(self, axes: Iterable[int]) -> Traced:
        return self._of(graph.transpose(self.node, tuple(axes)))

    def move(self, source: int, target: int) -> Traced:
        """Put one axis in another place."""
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(target), self.axis(source))
        return self.transpose(order)

    def unsqueeze(self, *axes: int) -> Traced:
        return self.surface("expand_dims", axis=axes)

    def squeeze(self, *axes: int) -> Traced:
        dropped = self.axes(axes)
        for axis in (axis for axis in dropped if not self.context.assume.equal(self.shape[axis], 1, guess=True)):
            raise Error(f"axis {axis} has the size {self.shape[axis]}, not 1")
        return self.reshape(extent for axis, extent in enumerate(self.shape) if axis not in dropped)

    def stretch(self, shape: Iterable[Size]) -> Traced:
        """Broadcast it to a shape, by NumPy's rule."""
        shape, equal = tuple(shape), self.context.assume.equal
        if self.rank > len(shape):
            raise Error(f"{self.node.type} cannot be broadcast to {list(shape)}, which has fewer axes")
        pairs = zip(self.shape, shape[len(shape) - self.rank :], strict=True)
        own = [old if old == 1 or equal(old, new, guess=True) or not equal(old, 1) else 1 for old, new in pairs]
        return self._of(surface.stretch(self.reshape(own).node, shape))

    def slice(self, axis: int, start: Size, stop: Size, step: int = 1) -> Traced:
        """A range that lies within the axis, and goes forwards."""
        ranges: list[tuple[Size, Size, int]] = [(0, extent, 1) for extent in self.shape]
        if ranges[axis] == (start, stop, step):
            return self
        ranges[axis] = start, stop, step
        return self.primitive("slice", slice=tuple(ranges))

    def pad(self, widths: Iterable[tuple[Size, Size]], filler: Operand = 0) -> Traced:
        """Before and after each axis. Negative widths cut."""
        padding = tuple((before, after, 0) for before, after in widths)
        return self.primitive("pad", self.like(filler).reshape(()), padding=padding)

    # Reductions

    def reduce(self, op: str, axes: Sequence[int] | None = None, keep: bool = False) -> Traced:
        """By "add", "multiply", "maximum", "minimum", "and" or "or". No elements give the op's identity."""
        axes = tuple(sorted(self.axes(axes)))
        start = self._of(start_of(op, self.dtype))
        folded = self.primitive("reduce", start, dimensions=axes, to_apply=combiner(op, self.dtype)) if axes else self
        return folded.reshape(1 if axis in axes else n for axis, n in enumerate(self.shape)) if keep else folded

    def sum(self, axes: Sequence[int] | None = None, keep: bool = False) -> Traced:
        return self.reduce("add", axes, keep)

    def mean(self, axes: Sequence[int] | None = None, keep: bool = False) -> Traced:
        count = sizes.product(self.shape[axis] for axis in self.axes(axes))
        return (self.widened().sum(axes, keep) / count).to(self.dtype)


def together(*tensors: Traced) -> list[Traced]:
    """Broadcast to one shape."""
    shape = tensors[0].context.assume.common_shape(*(tensor.shape for tensor in tensors))
    return [tensor.stretch(shape) for tensor in tensors]


def select(condition: Traced, chosen: Operand, otherwise: Operand) -> Traced:
    """At least one of the two choices is a tensor."""
    model = chosen if isinstance(chosen, Traced) else otherwise
    assert isinstance(model, Traced)
    return condition.apply("select", model.like(chosen), model.like(otherwise))


def concatenate(parts: Sequence[Traced], axis: int) -> Traced:
    first, *others = parts
    return first.primitive("concatenate", *others, dimensions=(first.axis(axis),)) if others else first


def stack(parts: Sequence[Traced], axis: int) -> Traced:
    return concatenate([part.unsqueeze(axis) for part in parts], axis)
