"""Unification of types, and of the symbolic sizes in them.

There are two kinds of unknown. A `Variable` stands for a type, and is bound in place, as in union-find.
An *open size* is a symbol such as `n'3`, made for the size `n` of a function at one of its calls, and is
bound by solving a linear equation. Binding either wakes the constraints that wait for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Symbol, leaves, substitute
from tensorglass.ir.specialisation import specialise_type, symbols_in
from tensorglass.ir.types import TensorType, Type, TypeVariable, same_form


class Variable(Type):
    """A unification variable: a type that is unknown until it is bound to a `target`."""

    __slots__ = ("default", "source", "target", "waiting")

    def __init__(self, target: Type | None = None, source: Node | None = None) -> None:
        self.target = target
        self.source = source
        """The node that the target was learnt from, for the notes of an error."""
        self.default: DType | None = None
        """Set if this is the type of a literal, and so a scalar: its dtype, should nothing else decide it."""
        self.waiting: list[Any] = []
        """The constraints to wake when it is bound."""


class _Failed(Type):
    """The type of a node with an error. It unifies with anything, so that one mistake gives one message."""


FAILED = _Failed()
Unknown = Variable | Atom
"""An unbound variable or an open size."""


class UnificationError(Exception):
    """Two types that cannot be made equal, each with the node that it came from.

    `is_infinite` means that the occurs check failed: the first is a variable that the second contains.
    """

    def __init__(self, *sides: tuple[Type, Node | None], is_infinite: bool = False) -> None:
        self.sides = sides
        self.is_infinite = is_infinite


def follow(type: Type) -> tuple[Type, Node | None]:
    """The representative of a type, and the node that it was learnt from.

    This is the `find` of union-find, with path compression. Variables nested in the result stay as they are.
    """
    path = []
    source = None
    while isinstance(type, Variable) and type.target is not None:
        path.append(type)
        source = type.source or source
        type = type.target
    for variable in path[:-1]:
        variable.target = type
        variable.source = source
    return type, source


def representative(type: Type) -> Type:
    """What a type is known to be at its top level: an unbound variable, or no variable at all."""
    return follow(type)[0]


class Unifier:
    """The bindings of sizes, and the queue of the constraints that bindings have woken."""

    def __init__(self) -> None:
        self.ready: deque[Any] = deque()
        """The constraints to try next."""
        self._numbers = count()
        self._open_sizes: dict[Atom, list[Any]] = {}
        """Each open size, with the constraints to wake when it is bound."""
        self._bound_sizes: dict[Atom, Size] = {}
        self._postponed: list[tuple[Size, Size]] = []
        """Equations of sizes that cannot be solved yet. They are retried whenever a size is bound."""

    # Reading the bindings

    def resolve_size(self, size: Size) -> Size:
        """A size with every bound symbol replaced by its value."""
        while not self._bound_sizes.keys().isdisjoint(leaves(size)):
            size = substitute(size, self._bound_sizes)
        return size

    def resolve(self, type: Type, unbound: Callable[[Variable], Type] = lambda variable: variable) -> Type:
        """A type with every binding substituted, at any depth. `unbound` says what to put for other variables."""
        type, _ = follow(type)
        if isinstance(type, Variable):
            return unbound(type)
        if type.parts:
            return type.with_parts([self.resolve(part, unbound) for part in type.parts])
        if self._bound_sizes and (bound := self._bound_sizes.keys() & symbols_in(type)):
            return specialise_type(type, {symbol: self.resolve_size(symbol.size) for symbol in bound})
        return type

    def is_open(self, symbol: Atom) -> bool:
        """Whether a symbol is an unknown still to be bound, rather than a size that the program names."""
        return symbol in self._open_sizes

    def unknowns(self, type: Type) -> Iterator[Unknown]:
        """The unbound variables and the open sizes in a type, with repeats."""
        type, _ = follow(type)
        if isinstance(type, Variable):
            yield type
        elif isinstance(type, TensorType) and self._open_sizes:
            for extent in type.shape:
                yield from self.open_sizes_in(extent)
        for part in type.parts:
            yield from self.unknowns(part)

    def has_unknowns(self, type: Type) -> bool:
        """Whether a type has an unbound variable or an open size."""
        return next(self.unknowns(type), None) is not None

    def open_sizes_in(self, size: Size) -> list[Atom]:
        """The open sizes that a size depends on, in a fixed order."""
        if isinstance(size, int):
            return []
        symbols = leaves(self.resolve_size(size))
        return sorted(filter(self.is_open, symbols), key=str)

    def readable(self, *types: Type) -> list[Type]:
        """Types as a message shows them: a variable as a letter, and the type of a literal as its default."""
        letters: dict[Variable, Type] = {}

        def named(variable: Variable) -> Type:
            if variable.default:
                return TensorType(variable.default)
            return letters.setdefault(variable, letter(len(letters)))

        as_written = {symbol: Symbol(written_name(symbol)).size for symbol in self._open_sizes}
        return [specialise_type(self.resolve(type, named), as_written) for type in types]

    # Adding bindings

    def fresh_size(self, symbol: Atom) -> Size:
        """A new open size, named after a symbol."""
        fresh = Symbol(f"{written_name(symbol)}'{next(self._numbers)}")
        self._open_sizes[fresh] = []
        return fresh.size

    def wait(self, unknown: Unknown, constraint: Any) -> None:
        """Have a constraint put in `ready` when an unknown is bound."""
        if isinstance(unknown, Variable):
            unknown.waiting.append(constraint)
        else:
            self._open_sizes[unknown].append(constraint)

    def unify(self, first: Type, second: Type, sources: tuple[Node | None, Node | None] = (None, None)) -> None:
        """Bind unknowns so that two types are equal, or raise `UnificationError`.

        `sources` are those of the types that enclose these, for a type that has none of its own.
        """
        a, a_source = follow(first)
        b, b_source = follow(second)
        a_source = a_source or sources[0]
        b_source = b_source or sources[1]
        if a is b:
            return
        # Of two variables, bind the one that wakes fewer constraints.
        if isinstance(a, Variable) and not (isinstance(b, Variable) and len(b.waiting) < len(a.waiting)):
            self._bind(a, b, b_source)
        elif isinstance(b, Variable):
            self._bind(b, a, a_source)
        elif a is FAILED or b is FAILED:
            self.fail(a, b)
        elif isinstance(a, TensorType) and isinstance(b, TensorType):
            alike = (a.dtype, a.rank) == (b.dtype, b.rank)
            if not (alike and all(map(self._unify_sizes, a.shape, b.shape))):
                raise UnificationError((a, a_source), (b, b_source))
        elif same_form(a, b):
            for a_part, b_part in zip(a.parts, b.parts, strict=True):
                self.unify(a_part, b_part, (a_source, b_source))
        else:
            raise UnificationError((a, a_source), (b, b_source))

    def fail(self, *types: Type) -> None:
        """Bind every unbound variable in some types to FAILED."""
        unknowns = [unknown for type in types for unknown in self.unknowns(type)]
        for unknown in unknowns:
            if isinstance(unknown, Variable) and unknown.target is None:
                self._bind(unknown, FAILED, None)

    def _bind(self, variable: Variable, type: Type, source: Node | None) -> None:
        # The occurs check: a variable that was bound to a type with itself inside would be infinite.
        if type.parts and any(unknown is variable for unknown in self.unknowns(type)):
            raise UnificationError((variable, None), (type, source), is_infinite=True)
        variable.target = type
        variable.source = source
        # A literal's default passes to the variable that now represents it, and a float's wins.
        if isinstance(type, Variable) and variable.default and type.default is not dtypes.f32:
            if type.default is None:
                self.ready += type.waiting  # some ops can go on once they know that it is a scalar
                type.waiting = []
            type.default = variable.default
        self.ready += variable.waiting

    def _unify_sizes(self, a: Size, b: Size) -> bool:
        """Solve `a == b` for an open size, if it is linear in one: `2*n + 1 == 7` binds n to 3.

        The result is False only if the sizes certainly differ. What is left in doubt, the checker
        turns into a condition that each call tests.
        """
        difference = self.resolve_size(a - b)
        coefficients = {symbol: sizes.stride(difference, symbol) for symbol in self.open_sizes_in(difference)}
        if not coefficients:
            return not (sizes.at_most(1, difference) or sizes.at_most(difference, -1))
        for symbol, coefficient in coefficients.items():
            if not isinstance(coefficient, int) or (abs(coefficient) != 1 and len(coefficients) > 1):
                continue
            rest = difference - coefficient * symbol.size
            numerator = -rest if coefficient > 0 else rest
            value = numerator // abs(coefficient)
            if sizes.at_most(value, -1):
                return False
            self.bind_size(symbol, value)
            return self._unify_sizes(a, b)  # the division may not have been exact
        self._postponed.append((a, b))
        return True

    def bind_size(self, symbol: Atom, value: Size) -> None:
        """Give an open size its value, and retry what waited for it."""
        self._bound_sizes[symbol] = value
        self.ready += self._open_sizes.pop(symbol)
        postponed = self._postponed
        self._postponed = []
        for a, b in postponed:
            self._unify_sizes(a, b)


def letter(number: int) -> TypeVariable:
    """The type variable at a position in the sequence a, b, ..., z, a1, b1, ..."""
    lap, position = divmod(number, 26)
    return TypeVariable(chr(ord("a") + position) + str(lap or ""))


def written_name(symbol: Atom) -> str:
    """The name in the program that an open size was made from: `n` for `n'3`."""
    return str(symbol).partition("'")[0]
