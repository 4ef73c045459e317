"""Proving inequalities between indices, from what the loops and conditions around them say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tensorglass.ir import sizes
from tensorglass.ir.dtypes import Kind, pred
from tensorglass.ir.loops import Block, Buffer, Clamped, For, If, Store, mask_of
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Apply, Atom, Size, at_most

_MOST_ATTEMPTS = 400


@dataclass(frozen=True)
class Facts:
    """Sizes that are known not to be negative, from the outermost place inwards."""

    known: tuple[Size, ...] = ()

    def inside(self, statement: For | If) -> Facts:
        if isinstance(statement, If):
            return self.given(statement.condition)
        atom = sizes.as_atom(statement.extent)
        ends = atom.arguments if isinstance(atom, Apply) and atom.function == "min" else [statement.extent]
        return Facts((*self.known, *(end - 1 - statement.variable.size for end in ends)))

    def given(self, condition: Node | None) -> Facts:
        implied = {condition}
        for node in reversed(list(post_order([condition] if condition else []))):
            implied.update(node.operands if node in implied and node.op == "and" and node.dtype is pred else ())
        comparisons = sorted((fact for node in implied if node for fact in _compared(node)), key=str)
        return Facts((*self.known, *comparisons))

    def prove(self, low: Size, high: Size) -> bool:
        """Whether `low <= high` follows."""
        if not all(_is_sound(atom) for atom in _atoms_in(high - low)):
            return False
        as_given = [high - low, *reversed(self.known)]
        return _follows(*as_given) or _follows(*map(_without_remainders, as_given))

    def within(self, index: Size, extent: Size) -> bool:
        return self.prove(0, index) and self.prove(index + 1, extent)


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    index: Size
    facts: Facts


def accesses_in(block: Block, facts: Facts) -> Iterator[Access]:
    for statement in block:
        match statement:
            case Store(buffer, index):
                yield Access(buffer, index, facts)
            case Node("load", _, attributes):
                yield Access(attributes["buffer"], attributes["index"], facts.given(mask_of(statement)))
            case For() | If():
                yield from accesses_in(statement.body, facts.inside(statement))


def _compared(node: Node) -> list[Size]:
    sides = [_as_index(operand) for operand in node.operands] if node.op == "compare" else [None, None]
    if sides[0] is None or sides[1] is None:
        return []
    excess = sides[0] - sides[1]
    by_direction = {"GE": [excess], "GT": [excess - 1], "LE": [-excess], "LT": [-excess - 1], "EQ": [excess, -excess]}
    return by_direction.get(node.attributes["direction"], [])


def _as_index(node: Node) -> Size | None:
    if node.op == "constant" and node.dtype.kind in Kind.INTEGER:
        return int(node.attributes["value"])
    if node.op != "index":
        return None
    index: Size = node.attributes["index"]
    return index if node.dtype.bits == 64 or max(map(abs, sizes.interval(index))) < 2**31 else None


def _atoms_in(size: Size) -> Iterator[Atom]:
    for atom in sizes.atoms(size):
        yield atom
        for argument in atom.arguments if isinstance(atom, Apply) else ():
            yield from _atoms_in(argument)


def _is_sound(atom: Atom) -> bool:
    """The usual bound on a remainder or a clamped value is false when there is nothing below the limit."""
    if isinstance(atom, Clamped):
        return at_most(0, atom.highest)
    return not (isinstance(atom, Apply) and atom.function == "%") or at_most(1, atom.arguments[1])


def _coefficient(size: Size, atom: Atom) -> Size:
    linear = ((monomial, c) for monomial, c in sizes.terms(size).items() if monomial.count(atom) == 1)
    return sizes.total(c * sizes.product(x.size for x in monomial if x != atom) for monomial, c in linear)


def _without_remainders(size: Size) -> Size:
    for atom in set(sizes.atoms(size)):
        match atom:
            case Apply("%", (dividend, int(divisor))):
                size += _coefficient(size, atom) * (dividend - divisor * (dividend // divisor) - atom.size)
    return size


def _of_divisions(among: Sequence[Size]) -> list[Size]:
    facts: list[Size] = []
    for atom in dict.fromkeys(atom for size in among for atom in _atoms_in(size)):
        match atom:
            case Apply("//", (dividend, int(divisor))):
                facts.append(dividend - divisor * atom.size)
    return facts


def _follows(goal: Size, *facts: Size) -> bool:
    return any(islice(_attempts(goal, [*facts, *_of_divisions([goal, *facts])]), _MOST_ATTEMPTS))


def _attempts(goal: Size, facts: Sequence[Size]) -> Iterator[bool]:
    """Take from the goal a positive multiple of a fact, such that a variable cancels, and go on with the rest."""
    yield at_most(0, goal)
    for position, fact in enumerate(facts):
        for atom in dict.fromkeys(sizes.atoms(fact)):
            step, wanted = _coefficient(fact, atom), _coefficient(goal, atom)
            if isinstance(step, int) and step and wanted != 0 and wanted % abs(step) == 0:
                multiple = (wanted if step > 0 else -wanted) // abs(step)
                if at_most(0, multiple):
                    yield from _attempts(goal - multiple * fact, facts[position + 1 :])
                    break
