"""Deciding what cannot be proved of symbolic sizes, and remembering the decision so that each call can test it."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Atom, Size

_USUAL = 16
"""Large enough to be no special case, and small enough for any model's table of positions."""


class Undecided(Error):
    """Only a call can tell how to go on."""


class Guard(NamedTuple):
    """That a difference of sizes is zero or, without `is_equality`, at most zero."""

    difference: Size
    is_equality: bool

    def holds(self, known: Mapping[Atom, int]) -> bool:
        value = sizes.estimate(sizes.substitute(self.difference, known))
        return value == 0 if self.is_equality else value <= 0


class Assumptions:
    """With `hints`, the sizes of an actual call decide. Without, the usual case is guessed."""

    def __init__(self, hints: Mapping[Atom, int] | None = None, made: Mapping[Guard, bool] | None = None) -> None:
        self.hints, self.made = hints, dict(made or {})

    def at_most(self, a: Size, b: Size) -> bool:
        if sizes.at_most(a, b) or sizes.at_most(b + 1, a):
            return sizes.at_most(a, b)
        guard = Guard(a - b, False)
        return self.made.setdefault(
            guard, guard.holds(dict.fromkeys(sizes.leaves(a - b), _USUAL) if self.hints is None else self.hints)
        )

    def equal(self, a: Size, b: Size, guess: bool = False) -> bool:
        if a == b or sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a):
            return a == b
        guard = Guard(min(a - b, b - a, key=str), True)
        return self.made.setdefault(guard, guess if self.hints is None else guard.holds(self.hints))

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.at_most(a, b) else b

    def maximum(self, a: Size, b: Size) -> Size:
        return a if self.at_most(b, a) else b

    def exact(self, size: Size) -> int:
        """Each other value will need a compilation of its own, so this is for axes and the like."""
        if isinstance(size, int):
            return size
        if self.hints is None:
            raise Undecided(f"it depends on the value of {size}")
        value = sizes.estimate(sizes.substitute(size, self.hints))
        self.equal(size, value)
        return value

    def common_shape(self, *shapes: sizes.Shape) -> sizes.Shape:
        """By NumPy's rule, under which a symbolic size may turn out to be 1."""
        extents = []
        for back in range(max(map(len, shapes)), 0, -1):
            common: Size = 1
            for extent in (shape[-back] for shape in shapes if len(shape) >= back):
                common = self._common(common, extent)
            extents.append(common)
        return tuple(extents)

    def _common(self, a: Size, b: Size) -> Size:
        if 1 in (a, b):
            return b if a == 1 else a
        if self.equal(a, b, guess=True):
            return b if isinstance(b, int) else a
        for one, other in (a, b), (b, a):
            if self.equal(one, 1):
                return other
        raise Error(f"the sizes {a} and {b} do not broadcast")
