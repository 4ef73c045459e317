"""Evaluating many symbolic sizes at once, by compiling them to straight-line Python.

`value_of` simplifies as it goes, and takes about 10 µs. A decoder needs hundreds of sizes for each new length.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from tensorglass.ir.sizes import FUNCTIONS, Apply, Atom, Monomial, Size, Sizes

Evaluator = Callable[[Sizes], tuple[tuple[int, ...], ...]]
"""A function from the value of each symbol to the values of some rows of sizes."""

_ON_NUMBERS: dict[str, Callable[..., Size]] = {
    **FUNCTIONS,
    "//": lambda dividend, divisor: dividend // divisor if divisor > 0 else 0,
    "%": lambda dividend, divisor: dividend % divisor if divisor > 0 else 0,
    "min": min,
    "max": max,
}
"""What each of `FUNCTIONS` does to plain integers, without the cost of simplifying."""


def evaluator(rows: Iterable[Sequence[Size]]) -> Evaluator:
    """Compile rows of sizes, such as shapes. Each distinct row, size and atom is computed once in a call."""
    writer = _Writer()
    results = [writer.row(tuple(row)) for row in rows]
    statements = [*writer.statements, f"return {_tuple_of(results)}"]
    exec(_bytecode("def evaluate(known):\n    " + "\n    ".join(statements)), writer.objects)
    evaluate: Evaluator = writer.objects.pop("evaluate")
    return evaluate


@lru_cache(64)
def _bytecode(source: str) -> CodeType:
    """Compile Python source. Loading a model asks for the same few again for each weight that it packs."""
    return compile(source, "<sizes>", "exec")


class _Writer:
    """Writes one assignment for each distinct value. No name of a symbol enters the code, since a user chose it."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.objects: dict[str, Any] = {}
        """The globals of the code: the symbols that it looks up, and the functions that it calls."""
        self._variables: dict[object, str] = {}

    def row(self, row: tuple[Size, ...]) -> str:
        if row not in self._variables:
            self._assign(row, _tuple_of(map(self._size, row)))
        return self._variables[row]

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return f"{size:d}"
        if size not in self._variables:
            terms = [self._term(*term) for term in size.terms.items()]
            # Python's compiler recurses on a chain of `+`, and a size may have thousands of terms.
            self._assign(size, f"sum({_tuple_of(terms)})" if len(terms) > 8 else " + ".join(terms))
        return self._variables[size]

    def _term(self, monomial: Monomial, coefficient: int) -> str:
        return " * ".join([f"{coefficient:d}", *map(self._atom, monomial)])

    def _atom(self, atom: Atom) -> str:
        if atom not in self._variables:
            if isinstance(atom, Apply):
                arguments = ", ".join(map(self._size, atom.arguments))
                self._assign(atom, f"{self._global(_ON_NUMBERS[atom.function])}({arguments})")
            else:
                self._assign(atom, f"known[{self._global(atom)}]")
        return self._variables[atom]

    def _global(self, value: object) -> str:
        name = f"g{len(self.objects)}"
        self.objects[name] = value
        return name

    def _assign(self, key: object, expression: str) -> None:
        self._variables[key] = f"v{len(self.statements)}"
        self.statements.append(f"{self._variables[key]} = {expression}")


def _tuple_of(elements: Iterable[str]) -> str:
    return "(" + "".join(f"{element}, " for element in elements) + ")"
