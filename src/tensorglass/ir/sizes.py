"""Sizes and indices: an integer, or a polynomial over symbols, floor division, min and max.

Every operation returns a canonical form, and a constant is always a plain `int`, so `==` is a
useful test of equality. A loop variable is a symbol that knows its extent. That is what lets
`(8*i + j) // 8` become `i`, and so what turns a chain of views into plain strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorglass.ir.caching import cached_property

Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]


class Atom:
    """A factor that polynomial arithmetic cannot look into."""

    @property
    def interval(self) -> Interval:
        """Numbers that the value lies between."""
        return 0, math.inf

    @property
    def greatest(self) -> Size:
        """An upper bound that is free of loop variables."""
        return self.size

    @cached_property
    def size(self) -> Polynomial:
        return Polynomial({(self,): 1})

    def __reduce__(self) -> tuple[object, ...]:
        """Without what is cached, which refers back to the atom."""
        return type(self), tuple(getattr(self, name) for name in getattr(self, "__match_args__", ()))


@dataclass(frozen=True)
class Symbol(Atom):
    """A size that is given when the program is called or, with an extent, a loop variable."""

    name: str
    extent: Size | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def interval(self) -> Interval:
        return 0, math.inf if self.extent is None else max(0, interval(self.extent)[1] - 1)

    @property
    def greatest(self) -> Size:
        return self.size if self.extent is None else greatest(self.extent) - 1


@dataclass(frozen=True)
class Dynamic(Atom):
    """One of HLO's dynamic dimensions, of which at most a bound is known."""

    bound: int | None = None

    def __str__(self) -> str:
        return "?" if self.bound is None else f"<={self.bound}"

    @property
    def interval(self) -> Interval:
        return 0, math.inf if self.bound is None else self.bound


@dataclass(frozen=True)
class Apply(Atom):
    """One of `FUNCTIONS`, on arguments for which it does not simplify."""

    function: str
    arguments: tuple[Size, ...]

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if self.function.isidentifier():
            return f"{self.function}({', '.join(map(str, self.arguments))})"
        left, right = (str(x) if _is_simple(x) else f"({x})" for x in self.arguments)
        return f"{left} {self.function} {right}"

    @cached_property
    def interval(self) -> Interval:
        lows, highs = zip(*map(interval, self.arguments), strict=True)
        match self.function:
            case "min":
                return min(lows), min(highs)
            case "max":
                return max(lows), max(highs)
            case "%":
                return 0, max(0, highs[1] - 1)
            case "//":
                least = _floor(lows[0], max(1, lows[1] if lows[0] < 0 else highs[1]))
                return least, _floor(highs[0], max(1, lows[1] if highs[0] >= 0 else highs[1]))
        return 0, 64

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def greatest(self) -> Size:
        if self.function == "%":
            return greatest(self.arguments[1]) - 1
        if all(leaf.greatest == leaf.size for leaf in self.size.leaves):
            return self.size
        if self.function == "//":
            return floor_divide(greatest(self.arguments[0]), self.arguments[1])
        return FUNCTIONS[self.function](*map(greatest, self.arguments))


class Polynomial:
    """A sum of products of atoms with integer coefficients. It is never just a constant."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Polynomial, (dict(self.terms),)  # the cached hash is of this process only

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return total((self, other))

    __radd__ = __add__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(left + right, key=str)) if right else left, a * b)
            for left, a in self.terms.items()
            for right, b in terms(other).items()
        )

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return modulo(other, self)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        def rank(term: tuple[Monomial, int]) -> tuple[object, ...]:
            monomial, coefficient = term
            return coefficient < 0, -len(monomial), -abs(coefficient), tuple(map(str, monomial))

        text = "".join(
            f" {'-' if coefficient < 0 else '+'} {_term_text(monomial, coefficient)}"
            for monomial, coefficient in sorted(self.terms.items(), key=rank)
        )
        return text[3:] if text[1] == "+" else "-" + text[3:]

    @cached_property
    def interval(self) -> Interval:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms.items():
            ends: Sequence[float] = (coefficient,)
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in ends for b in atom.interval]
                ends = min(corners), max(corners)
            low, high = low + ends[0], high + ends[-1]
        return low, high

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        found: set[Atom] = set()
        for atom in atoms(self):
            found.update(*map(leaves, atom.arguments) if isinstance(atom, Apply) else [[atom]])
        return frozenset(found)


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]
Index: TypeAlias = tuple[Size, ...]


def _is_simple(size: Size) -> bool:
    """Whether its text needs no parentheses beside an operator."""
    if isinstance(size, int):
        return size >= 0
    return (atom := as_atom(size)) is not None and not _is_infix(atom)


def _is_infix(atom: Atom) -> bool:
    return isinstance(atom, Apply) and not atom.function.isidentifier()


def _term_text(monomial: Monomial, coefficient: int) -> str:
    if coefficient == 1 and len(monomial) == 1:
        return str(monomial[0])
    factors = [f"({atom})" if _is_infix(atom) else str(atom) for atom in monomial]
    return "*".join(factors if abs(coefficient) == 1 and factors else [str(abs(coefficient)), *factors])


def _floor(a: float, b: float) -> float:
    if math.isinf(a):
        return a
    return -(a < 0) if math.isinf(b) else a // b


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    sums = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
    return Polynomial(sums) if any(sums) else sums.get((), 0)


# Looking inside


def terms(size: Size) -> Mapping[Monomial, int]:
    if isinstance(size, int):
        return {(): size} if size else {}
    return size.terms


def atoms(size: Size) -> Iterator[Atom]:
    """The factors of its terms, without looking inside them."""
    return (atom for monomial in terms(size) for atom in monomial)


def leaves(size: Size) -> frozenset[Atom]:
    """The symbols and other unknowns that it depends on."""
    return frozenset() if isinstance(size, int) else size.leaves


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is just one."""
    match list(terms(size).items()):
        case [((atom,), 1)]:
            return atom
    return None


def split_terms(size: Size, chosen: Callable[[Monomial, int], bool]) -> tuple[Size, Size]:
    """The sum of the chosen terms, and the sum of the others."""
    first = _collect(term for term in terms(size).items() if chosen(*term))
    return first, size - first


def stride(size: Size, variable: Atom) -> Size | None:
    """How much it grows when `variable` grows by one, or None if that depends on where it starts."""
    if variable not in leaves(size):
        return 0
    slope, rest = _divide_exactly(size, variable.size)
    return None if variable in leaves(slope) | leaves(rest) else slope


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    """Replace symbols, and simplify again."""
    if isinstance(size, int) or not any(leaf in values for leaf in size.leaves):
        return size

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Apply):
            return FUNCTIONS[atom.function](*(substitute(x, values) for x in atom.arguments))
        return values.get(atom, atom.size)

    return recombine(total(c * product(map(replace, monomial)) for monomial, c in size.terms.items()))


Sizes = Mapping[Atom, int]
"""The value of each symbolic size in one call."""


def value_of(size: Size, known: Sizes) -> int:
    """The number that a size comes to. `known` must have all its symbols."""
    value = substitute(size, known)
    assert isinstance(value, int), f"{size} is not settled by {known}"
    return value


def estimate(size: Size) -> int:
    """A guess for heuristics, which takes each symbolic size to be moderately large."""
    guess = substitute(size, dict.fromkeys(leaves(size), 256))
    assert isinstance(guess, int)
    return guess


# Bounds


def interval(size: Size) -> Interval:
    return (size, size) if isinstance(size, int) else size.interval


def greatest(size: Size) -> Size:
    """An upper bound, with each loop variable taken to whichever end of its range gives more."""
    if isinstance(size, int):
        return size

    def bound(monomial: Monomial, coefficient: int) -> Size:
        loops = [atom for atom in monomial if atom.greatest != atom.size]
        if not loops or any(atom.interval[0] < 0 for atom in monomial):
            return _collect([(monomial, coefficient)])
        if coefficient > 0:
            return coefficient * product(atom.greatest for atom in monomial)
        return coefficient * math.prod(int(atom.interval[0]) for atom in monomial)

    return total(bound(*term) for term in size.terms.items())


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved."""
    difference = a - b
    return interval(difference)[1] <= 0 or interval(greatest(difference))[1] <= 0


def within(size: Size, extent: Size) -> bool:
    """Whether `0 <= size < extent` can be proved."""
    return at_most(0, size) and at_most(size + 1, extent)


# Arithmetic


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms(size).items())


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def _divide_exactly(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a rest, from those terms that the divisor's leading term divides."""
    leading, factor = max(terms(divisor).items(), key=lambda term: (len(term[0]), str(term[0])))
    parts: list[tuple[Monomial, int]] = []
    for monomial, coefficient in terms(dividend).items():
        if not monomial and not leading:
            parts.append(((), coefficient // factor))
        elif coefficient % factor == 0 and all(monomial.count(x) >= leading.count(x) for x in leading):
            others = list(monomial)
            for atom in leading:
                others.remove(atom)
            parts.append((tuple(others), coefficient // factor))
    quotient = _collect(parts)
    return quotient, dividend - quotient * divisor


def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Floor division and its remainder. Both are 0 for a divisor of 0, which only empty tensors have."""
    if isinstance(divisor, int) and divisor <= 0:
        return 0, 0
    quotient, rest = _divide_exactly(dividend, divisor)
    if rest == 0 or within(rest, divisor):
        return quotient, rest
    if not isinstance(divisor, int):
        if len(divisor.terms) > 1:
            quotient, rest = 0, dividend
        return quotient + Apply("//", (rest, divisor)).size, Apply("%", (rest, divisor)).size
    low, high = (_floor(end, divisor) for end in interval(rest))
    if low == high:
        return quotient + int(low), rest - int(low) * divisor
    more, remainder = _divide_by_factor(rest, divisor) or _divide_nested(rest, divisor)
    return quotient + more, remainder


def _divide_by_factor(dividend: Size, divisor: int) -> tuple[Size, Size] | None:
    """With `0 <= y < g`, dividing `g*x + y` by `g*h` only needs to divide `x` by `h`."""
    factors = {math.gcd(c, divisor) for monomial, c in terms(dividend).items() if monomial}
    for factor in sorted(factors - {1}, reverse=True):
        coarse, fine = _divide_exactly(dividend, factor)
        if within(fine, factor):
            quotient, remainder = _divide(coarse, divisor // factor)
            return quotient, remainder * factor + fine
    return None


def _divide_nested(dividend: Size, divisor: int) -> tuple[Size, Size]:
    remainder = Apply("%", (dividend, divisor)).size
    match as_atom(dividend):
        case Apply("//", (inner, int(first))):
            return floor_divide(inner, first * divisor), remainder
        case Apply("%", (inner, int(period))) if period % divisor == 0:
            return modulo(floor_divide(inner, divisor), period // divisor), modulo(inner, divisor)
    return Apply("//", (dividend, divisor)).size, remainder


def floor_divide(dividend: Size, divisor: Size) -> Size:
    return _divide(dividend, divisor)[0]


def ceiling_divide(dividend: Size, divisor: Size) -> Size:
    return floor_divide(dividend + divisor - 1, divisor)


def modulo(dividend: Size, divisor: Size) -> Size:
    return _divide(dividend, divisor)[1]


def recombine(size: Size) -> Size:
    """Put `k*(x // k) + x % k` back together as `x`, wherever that leaves fewer divisions."""

    def divisions(candidate: Size) -> int:
        return sum(map(_is_infix, atoms(candidate)))

    for atom in atoms(size):
        if isinstance(atom, Apply) and atom.function == "%":
            dividend, divisor = atom.arguments
            weight, rest = _divide_exactly(size, atom.size)
            candidate = rest + weight * (dividend - divisor * floor_divide(dividend, divisor))
            if divisions(candidate) < divisions(size):
                return recombine(candidate)
    return size


def _candidates(function: str, size: Size) -> Sequence[Size]:
    """`max(a, b) + 1` is the greater of `a + 1` and `b + 1`, so that nested extremes stay flat."""
    constant = terms(size).get((), 0)
    atom = as_atom(size - constant)
    return [x + constant for x in atom.arguments] if isinstance(atom, Apply) and atom.function == function else [size]


def _extreme(function: str, sizes: Iterable[Size], beats: Callable[[Size, Size], bool]) -> Size:
    kept: list[Size] = []
    for size in sizes:
        for candidate in _candidates(function, size):
            if not any(beats(other, candidate) for other in kept):
                kept = [other for other in kept if not beats(candidate, other)] + [candidate]
    return kept[0] if len(kept) == 1 else Apply(function, tuple(sorted(kept, key=str))).size


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes, at_most)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes, lambda a, b: at_most(b, a))


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def bit_length(size: Size) -> Size:
    """The number of binary digits of a size, and 0 for one that is not positive."""
    return max(size, 0).bit_length() if isinstance(size, int) else Apply("bit_length", (size,)).size


FUNCTIONS: Mapping[str, Callable[..., Size]] = {
    "//": floor_divide,
    "%": modulo,
    "min": minimum,
    "max": maximum,
    "bit_length": bit_length,
}
