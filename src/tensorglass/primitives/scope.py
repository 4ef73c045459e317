"""What an op's lowering rules work with: builders of loop nests, and reads of the operands' elements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import Buffer, load
from tensorglass.ir.nests import Axis, Fold, Nest, Role, Sweep, Write
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Index, Size, Symbol
from tensorglass.ir.types import TensorType
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.op import OPS
from tensorglass.primitives.scalar import Scalar, constant, scalar_op


class Draft:
    """A kernel under construction: its loop nests and its temporary buffers so far."""

    def __init__(self) -> None:
        self.nests: list[Nest] = []
        self.temporaries: list[Buffer] = []
        self.row: Axis | None = None
        """An outer axis that all the nests share."""
        self.swept: Sweep | None = None
        self._counts: Counter[str] = Counter()

    def name(self, prefix: str) -> str:
        """A fresh name for a loop variable."""
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def temporary(self, dtype: DType, shape: Sequence[Size], name: str = "temporary") -> Buffer:
        self.temporaries.append(Buffer(name, TensorType(dtype, tuple(shape))))
        return self.temporaries[-1]

    def run_by_rows(self, rows: Size) -> Size:
        """Have all the nests run a row at a time, with temporaries for one row. Returns the row's variable."""
        self.row = Axis(Symbol("row", rows), Role.FREE)
        return self.row.symbol.size

    @contextmanager
    def sweep(self, count: Size, condition: Callable[[Size], Scalar | None]) -> Iterator[Size]:
        """Repeat the nests that are added in this block, in each iteration that meets the condition."""
        variable = Symbol("sweep", count)
        first = len(self.nests)
        is_run = condition(0 if count == 1 else variable.size)
        yield 0 if count == 1 else variable.size
        if count != 1 or is_run:
            self.swept = Sweep(variable, range(first, len(self.nests)), is_run.node if is_run else None)


class NestBuilder:
    """A loop nest under construction. As a context manager, it joins the draft when the block ends."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._axes = [draft.row] if draft.row else []
        self._writes: list[Write] = []
        self._fold: Fold | None = None

    def __enter__(self) -> NestBuilder:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writes and all(axis.extent != 0 for axis in self._axes):
            self.draft.nests.append(Nest(tuple(self._axes), tuple(self._writes), self._fold))

    def axis(self, extent: Size, role: Role = Role.FREE) -> Size:
        """Add an axis inside those made so far, and return its variable. An axis of extent 1 is just the number 0."""
        if extent == 1:
            return 0
        name = self.draft.name("k" if role is Role.REDUCED else "i")
        variable = Symbol(name, extent)
        self._axes.append(Axis(variable, role))
        return variable.size

    def axes(self, shape: Sequence[Size], role: Role = Role.FREE) -> Index:
        return tuple(self.axis(extent, role) for extent in shape)

    def write(self, buffer: Buffer, index: Sequence[Size], value: Scalar, guard: Scalar | None = None) -> None:
        """Store a value at an index, at each point of the nest where the guard holds."""
        self.write_at(buffer, flatten(index, buffer.type.shape), value, guard)

    def write_at(self, buffer: Buffer, position: Size, value: Scalar, guard: Scalar | None = None) -> None:
        """Store a value at a row-major position."""
        self._writes.append(Write(buffer, position, value.node, guard.node if guard else None))

    def fold(
        self,
        shape: Sequence[Size],
        initial: Sequence[Scalar],
        update: Callable[[Index, Sequence[Scalar]], Sequence[Scalar]],
        identity: Scalar | None = None,
    ) -> Sequence[Scalar]:
        """Run `update` on the accumulators at each index of `shape`, in order. A nest has at most one fold."""
        if 0 in shape:
            return initial
        if all(extent == 1 for extent in shape):
            return update((0,) * len(shape), initial)
        assert self._fold is None
        totals = [scalar_op("total", value.dtype) for value in initial]
        updated = update(self.axes(shape, Role.REDUCED), totals)
        self._fold = Fold(_nodes(totals), _nodes(initial), _nodes(updated), identity.node if identity else None)
        return totals

    def reduce(self, shape: Sequence[Size], op: str, initial: Scalar, term: Callable[[Index], Scalar]) -> Scalar:
        """Combine the terms with an op that allows any order. Narrow floats are combined in f32."""
        dtype = dtypes.f32 if initial.dtype.is_narrow_float else initial.dtype
        identity = OPS[op].identity
        assert identity

        def update(index: Index, totals: Sequence[Scalar]) -> list[Scalar]:
            return [totals[0].apply(op, term(index).to(dtype))]

        (total,) = self.fold(shape, [initial.to(dtype)], update, constant(identity(dtype), dtype))
        return total.to(initial.dtype)


class Scope(OpContext, ABC):
    """A node while it is lowered to loops. Reading an operand computes or loads it, as fusion has decided."""

    nest: NestBuilder
    """The nest that the element is wanted in."""

    @abstractmethod
    def read(self, operand: int, index: Sequence[Size], where: Scalar | None = None) -> Scalar:
        """An element of an operand. The index has to be in bounds only `where` a condition holds."""

    @abstractmethod
    def apply(self, function: Function, *arguments: Scalar) -> Sequence[Scalar]:
        """The results of a function of scalars."""

    def earlier_nest(self) -> NestBuilder:
        """Another nest, which runs before the one that the element is wanted in."""
        return NestBuilder(self.nest.draft)


def _nodes(scalars: Sequence[Scalar]) -> tuple[Node, ...]:
    return tuple(each.node for each in scalars)


def fetch(buffer: Buffer, index: Sequence[Size], where: Scalar | None = None) -> Scalar:
    """Load an element of a buffer. The index has to be in bounds only `where` a condition holds."""
    return Scalar(load(buffer, flatten(index, buffer.type.shape), where.node if where else None))
