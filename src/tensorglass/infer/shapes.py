"""Solving for symbolic sizes from the shapes of inputs, and explaining shapes that do not fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorglass.ir import sizes
from tensorglass.ir.caching import cached_property
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.size_evaluator import Evaluator, evaluator
from tensorglass.ir.sizes import Atom, Size, Sizes, leaves, value_of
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


class Conditions:
    """The conditions on sizes that the checker had to leave until run time."""

    def __init__(self, conditions: Iterable[Condition]) -> None:
        first_of_each: dict[tuple[Size, Size], Condition] = {}  # each layer of a model repeats the same few
        for condition in conditions:
            first_of_each.setdefault((condition.low, condition.high), condition)
        self._distinct = list(first_of_each.values())
        self._bounds = evaluator(first_of_each)

    def verify(self, known: Sizes, explain: Explain = lambda used: []) -> None:
        """Raise an error for the first condition that these sizes break."""
        for (low, high), condition in zip(self._bounds(known), self._distinct, strict=True):
            if low > high:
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

    def solve(self, shapes: Shapes, conditions: Conditions | None = None) -> Sizes:
        """The value of each symbol, given a shape for each input. It is an error if any shape does not fit."""
        known: dict[Atom, int] = {}
        for symbol, number, axis, slope, intercept in self._equations:
            offset = intercept if isinstance(intercept, int) else value_of(intercept, known)
            known[symbol] = max(0, (shapes[number][axis] - offset) // slope)
        expected_shapes = self._shapes(known)
        if expected_shapes != tuple(shapes):
            for (name, type, location), shape, expected in zip(self.inputs, shapes, expected_shapes, strict=True):
                if shape != expected:
                    cause = f"the input %{name} must be {without_layouts(type)}, but has the shape {list(shape)}"
                    raise Error(cause, location, self.explained(type.shape, known, shapes))
        if conditions:
            conditions.verify(known, lambda used: self.explained(used, known, shapes))
        return known

    @cached_property
    def _equations(self) -> list[tuple[Atom, int, int, int, Size]]:
        """Each symbol with its input and its axis, whose extent is `slope * symbol + intercept`, and those two."""
        equations = []
        for symbol, (number, axis) in self.sources.items():
            extent = self.inputs[number].type.shape[axis]
            slope = sizes.stride(extent, symbol)
            assert isinstance(slope, int)
            equations.append((symbol, number, axis, slope, extent - slope * symbol.size))
        return equations

    @cached_property
    def _shapes(self) -> Evaluator:
        return evaluator(input.type.shape for input in self.inputs)

    def explained(self, used: Iterable[Size], known: Sizes, shapes: Shapes) -> list[str]:
        """A note for each symbol in some sizes, which names the input that gave it its value."""
        symbols = {symbol for size in used for symbol in leaves(size)}
        return [
            f"{symbol} is {known[symbol]}, since %{self.inputs[at].name} has the shape {list(shapes[at])}"
            for symbol, (at, _) in self.sources.items()
            if symbol in symbols
        ]
