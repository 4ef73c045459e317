"""What the expansion of a foreign op works with, apart from its operands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorglass.importers.assumptions import Assumptions, Undecided
from tensorglass.importers.known import Known
from tensorglass.importers.traced import Traced, stack
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.merges import Merge, Merging
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Names, Node, post_order
from tensorglass.ir.origins import as_part, as_value
from tensorglass.ir.sizes import Atom, Polynomial, Size, Symbol, estimate
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import TensorType, TupleType, Type
from tensorglass.tracing import graph
from tensorglass.tracing.reductions import size_as_number

OMITTED = Node("omitted", type=TupleType(()))
"""Stands for an optional operand that is left out."""
IMPORT = "import"
"""The name of the pass that expands foreign ops."""
_MOST_SYMBOLS = 64


class Unsteady(Error):
    """A loop or a branch cannot be native, since its shapes are not the same each time."""


@dataclass
class GraphBreak(Exception):
    """The expansion cannot go on until it is told the value of a node, which depends on data."""

    node: Node

    @property
    def is_of_sizes(self) -> bool:
        """Then the answer is symbols. Any other is numbers."""
        size = self.node.tensor.size
        return self.node.dtype.kind in Kind.INTEGER and isinstance(size, int) and size <= _MOST_SYMBOLS


class Context:
    def __init__(self, module: Module, assume: Assumptions, earlier: Context | None = None) -> None:
        self.module, self.assume = module, assume
        self.known: Known = Known(assume, earlier.known if earlier else None)
        self.origins: dict[Node, Node] = dict(earlier.origins) if earlier else {}
        """For each primitive of a finished expansion, the foreign node."""
        self.value_of: dict[Node, tuple[Node, ...]] = dict(earlier.value_of) if earlier else {}
        """For a primitive, the foreign nodes whose value it is. The first computes it, and any others pass it on."""
        self.merges: list[Merge] = list(earlier.merges) if earlier else []
        """The foreign nodes that have no primitive of their own for their value."""
        self.expansions: dict[Node, list[Node]] = {}
        """The reverse, for the latest expansion of each. The body of a loop is expanded several times."""
        self.unrounded: set[Node] = set(earlier.unrounded) if earlier else set()
        """Each `convert` to f16 that the next foreign op looks through, so that the value stays in f32."""
        given = (symbol for node in module.entry.parameters for symbol in symbols_in(node.type))
        self.symbols: list[Atom] = list(earlier.symbols if earlier else dict.fromkeys(given))
        self.answers: list[Array] = []
        """To the next questions."""
        self.types: dict[Node, Type] | None = None
        """Those of the foreign nodes. If they are wanted, nothing will be run, and so nothing is asked."""
        self.is_hidden = False
        """Whether the nodes being expanded are the inside of an op, rather than the model's own."""
        self.is_sealed = False

    # Values

    def wrap(self, node: Node) -> Any:
        """A `Traced`, a tuple of values, or None for an operand that is left out."""
        if node is OMITTED:
            return None
        if isinstance(node.type, TupleType):
            return tuple(map(self.wrap, node.operands if node.op == "tuple" else graph.unpack(node)))
        return Traced(node, self)

    def unwrap(self, value: Any) -> Node:
        if isinstance(value, Traced):
            return value.node
        return OMITTED if value is None else graph.apply("tuple", *map(self.unwrap, value))

    def claim(self, made: Node, origin: Node) -> None:
        self.expansions[origin] = list(post_order([made], self.origins))
        self.origins.update(dict.fromkeys(self.expansions[origin], origin))

    def note_value(self, made: Node, foreign: Node) -> None:
        if foreign not in (known := self.value_of.get(made, ())):
            self.value_of[made] = (*known, foreign)

    def stamp(self, primitive: Node, copy: Node) -> Node:
        """The copy of a primitive that goes into a module, with the name, place and origin of its foreign node."""
        maker = self.origins.get(primitive)
        owner, *forwarders = self.value_of.get(primitive) or [None]
        if owner is None:
            if maker is None:
                return copy
            name = f"{maker.name}.{primitive.op}" if maker.name else ""
            return replace(copy, name=name, location=maker.location, origin=as_part(maker.origin, IMPORT))
        copy = replace(copy, name=owner.name, location=owner.location, origin=as_value(owner.origin, IMPORT))
        for node in filter(None, forwarders):
            self.merges.append(Merge(node, copy, Merging.FORWARDED, IMPORT, "it only passes that on"))
        if maker and maker is not owner:
            self.merges.append(Merge(maker, copy, Merging.ABSORBED, IMPORT, "that is one of its results"))
        return copy

    def constant(self, value: Any, dtype: DType | None = None) -> Traced:
        with np.errstate(over="ignore"):
            return Traced(graph.constant(value, dtype), self)

    def number(self, value: Size | float, dtype: DType = dtypes.s64) -> Traced:
        """A scalar, which may be a symbolic size."""
        if isinstance(value, Polynomial):
            return Traced(size_as_number(value), self).to(dtype)
        if dtype.kind in Kind.INTEGER and not dtype.range[0] <= value <= dtype.range[1]:
            raise Error(f"{value} is not a value of {dtype}")
        return self.constant(value, dtype)

    def vector(self, values: Sequence[Size]) -> Traced:
        if all(isinstance(value, int) for value in values):
            return self.constant(values, dtypes.s64)
        return stack([self.number(value) for value in values], 0)

    def full(self, shape: Iterable[Size], value: Size | float, dtype: DType) -> Traced:
        return self.number(value, dtype).stretch(shape)

    def iota(self, shape: Iterable[Size], axis: int = 0, dtype: DType = dtypes.s64) -> Traced:
        """Each element is its own index along the axis."""
        return Traced(graph.apply("iota", type=TensorType(dtype, tuple(shape)), iota_dimension=axis), self)

    def require(self, value: Traced, holds: Traced, complaint: str) -> Traced:
        """The same value, but a program that uses it stops with an error unless all of `holds` is true."""
        holds = holds.reduce("and")
        if (known := holds.known()) is not None and known:
            return value
        return value.primitive("require", holds, complaint=complaint)

    # Values that depend on data

    def ask(self, node: Node) -> Array:
        if (value := self.known.value(node)) is not None:
            return value
        question = GraphBreak(node)
        if self.types is not None:
            if not question.is_of_sizes:
                raise Undecided("it depends on the values of an input")
            self.answers = [np.array([self.new_size() for _ in range(estimate(node.tensor.size))], object)]
        elif self.is_sealed or not self.answers:
            raise question
        return self.known.told.setdefault(node, self.answers.pop(0))

    def new_size(self) -> Size:
        self.symbols.append(symbol := Symbol(Names().take(["size", *map(str, self.symbols)]).fresh("size")))
        return symbol.size

    @contextmanager
    def sealed(self) -> Iterator[None]:
        """For the inside of a loop or a branch, where no region can end."""
        outer, self.is_sealed = self.is_sealed, True
        try:
            yield
        except GraphBreak:
            raise Unsteady("a size inside a loop or a branch depends on data") from None
        finally:
            self.is_sealed = outer
