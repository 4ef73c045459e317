"""Solving for symbolic sizes from the shapes of inputs, and explaining shapes that do not fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.sizes import Atom, Size, Sizes, leaves, substitute, value_of
from tensorglass.ir.types import TensorType, TupleType, Type, without_layouts
from tensorglass.primitives.context import Condition

Shapes = Sequence[tuple[int, ...]]
Explain = Callable[[Iterable[Size]], list[str]]


class Input(NamedTuple):
    """One tensor of a parameter. Those in a tuple `x` are named `x.0`, `x.1` and so on."""

    name: str
    type: TensorType
    location: Location | None


def inputs_in(name: str, type: Type, location: Location | None, module: Module) -> Iterator[Input]:
    """The tensors of a parameter. In algebraic data, one input stands for all the tensors of a type."""
    if isinstance(type, TupleType):
        for number, element in enumerate(type.elements):
            yield from inputs_in(f"{name}.{number}", element, location, module)
    else:
        for part in module.types_within(type):
            if isinstance(part, TensorType):
                yield Input(name, part, location)


def verify_conditions(conditions: Iterable[Condition], known: Sizes, explain: Explain = lambda used: []) -> None:
    """Raise an error if the sizes break a condition that the checker had to leave until run time."""
    for condition in conditions:
        if value_of(condition.low, known) > value_of(condition.high, known):
            notes = explain([condition.low, condition.high])
            raise Error(f"{condition.node.op} needs {condition.need}", condition.node.location, notes)


class SizeSolver:
    """A solver for the symbolic sizes in the types of some inputs, by forward substitution.

    An axis settles a symbol if it is linear in it, and its other symbols are settled already. For `f32[n]` and
    `f32[2*m + n]`, the shapes `[3]` and `[11]` give `n = 3` and then `m = 4`. Every other axis is only checked.
    """

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.sources: dict[Atom, tuple[int, int]] = {}
        """For each symbol, the input and the axis that settle it once those before it are known."""
        while self._find_sources():
            pass
        for input in inputs:
            self.need_settled(input.type.shape, input.location)

    def _find_sources(self) -> bool:
        """Settle what one sweep over the axes can, and return whether that was anything."""
        known = len(self.sources)
        for number, input in enumerate(self.inputs):
            for axis, size in enumerate(input.type.shape):
                match list(leaves(size) - self.sources.keys()):
                    case [symbol] if isinstance(sizes.stride(size, symbol), int):
                        self.sources[symbol] = number, axis
        return len(self.sources) > known

    def need_settled(self, used: Iterable[Size], location: Location | None) -> None:
        """Raise an error if any of some sizes depends on a symbol that no input settles."""
        for size in used:
            for symbol in leaves(size):
                if symbol not in self.sources:
                    raise Error(f"the size {symbol} cannot be told from the shapes of the inputs", location)

    def solve(self, shapes: Shapes, conditions: Iterable[Condition] = ()) -> Sizes:
        """The value of each symbol, given a shape for each input. It is an error if any shape does not fit."""
        known: dict[Atom, int] = {}
        for symbol, (number, axis) in self.sources.items():
            size = substitute(self.inputs[number].type.shape[axis], known)
            intercept = value_of(size, {symbol: 0})
            slope = value_of(size, {symbol: 1}) - intercept
            known[symbol] = max(0, (shapes[number][axis] - intercept) // slope)
        for (name, type, location), shape in zip(self.inputs, shapes, strict=True):
            if shape != tuple(value_of(size, known) for size in type.shape):
                cause = f"the input %{name} must be {without_layouts(type)}, but has the shape {list(shape)}"
                raise Error(cause, location, self.explained(type.shape, known, shapes))
        verify_conditions(conditions, known, lambda used: self.explained(used, known, shapes))
        return known

    def explained(self, used: Iterable[Size], known: Sizes, shapes: Shapes) -> list[str]:
        """A note for each symbol in some sizes, which names the input that gave it its value."""
        symbols = {symbol for size in used for symbol in leaves(size)}
        return [
            f"{symbol} is {known[symbol]}, since %{self.inputs[at].name} has the shape {list(shapes[at])}"
            for symbol, (at, _) in self.sources.items()
            if symbol in symbols
        ]
