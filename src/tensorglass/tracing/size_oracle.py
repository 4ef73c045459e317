"""Answering questions about symbolic sizes while a graph is built, and NumPy's broadcasting rule in those terms."""

from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Shape, Size


class Undecided(Error):
    """Tracing cannot go on without something that only an actual call can tell."""


class SizeOracle:
    """Answers what can be proved of sizes, and otherwise takes the general case without recording a guard.

    That is sound because the type rules of the primitives state their own conditions, which each call tests.
    In particular a symbolic size is never taken to be 1. The importers override the three `_guess` methods.
    """

    def equal(self, a: Size, b: Size, guess: bool = False) -> bool:
        """Whether `a == b`. `guess` is the answer in the general case."""
        if a == b:
            return True
        if sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a):
            return False
        return self._guess_equal(a, b, guess)

    def at_most(self, a: Size, b: Size, guess: bool | None = None) -> bool:
        """Whether `a <= b`. `guess` is the answer in the general case, if there is one."""
        if sizes.at_most(a, b):
            return True
        if sizes.at_most(b + 1, a):
            return False
        return self._guess_at_most(a, b, guess)

    def fits(self, a: Size, b: Size) -> bool:
        """Whether `a <= b`, for a check that every valid program passes."""
        return self.at_most(a, b, guess=True)

    def exact(self, size: Size) -> int:
        """The value of a size. Each other value needs a compilation of its own, so this is for axes and the like."""
        return size if isinstance(size, int) else self._guess_value(size)

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.at_most(a, b) else b

    def maximum(self, a: Size, b: Size) -> Size:
        return a if self.at_most(b, a) else b

    def common_shape(self, *shapes: Shape) -> Shape:
        """The shape that all of these broadcast to, by NumPy's rule."""
        rank = max(map(len, shapes))
        aligned = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        return tuple(map(self._common_size, zip(*aligned, strict=True)))

    def _common_size(self, extents: Shape) -> Size:
        candidates = [extent for extent in dict.fromkeys(extents) if extent != 1]
        if not candidates:
            return 1
        common, *others = candidates
        for other in others:
            if self.equal(common, other, guess=True):
                common = other if isinstance(other, int) else common
            elif self.equal(common, 1):
                common = other
            elif not self.equal(other, 1):
                raise Error(f"the sizes {' and '.join(map(str, candidates))} do not broadcast")
        return common

    def _guess_equal(self, a: Size, b: Size, guess: bool) -> bool:
        return guess

    def _guess_at_most(self, a: Size, b: Size, guess: bool | None) -> bool:
        if guess is None:
            raise Undecided(f"it depends on whether {a} is at most {b}")
        return guess

    def _guess_value(self, size: Size) -> int:
        raise Undecided(f"it depends on the value of {size}")
