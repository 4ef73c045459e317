"""Finding symbolic sizes from the shapes of inputs, and explaining those that do not fit."""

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
    """For algebraic data, one input stands for all the tensors of a type that it may hold."""
    if isinstance(type, TupleType):
        for number, element in enumerate(type.elements):
            yield from inputs_in(f"{name}.{number}", element, location, module)
    else:
        yield from (Input(name, x, location) for x in module.types_within(type) if isinstance(x, TensorType))


def verify_conditions(conditions: Iterable[Condition], known: Sizes, explain: Explain = lambda used: []) -> None:
    for condition in conditions:
        if value_of(condition.low, known) > value_of(condition.high, known):
            notes = explain([condition.low, condition.high])
            raise Error(f"{condition.node.op} needs {condition.need}", condition.node.location, notes)


class SizeSolver:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.sources: dict[Atom, tuple[int, int]] = {}
        """For each symbol, the input and the axis that settle it once those before it are known."""
        while self._find_sources():
            pass
        for input in inputs:
            self.need_settled(input.type.shape, input.location)

    def _find_sources(self) -> bool:
        known = len(self.sources)
        for number, input in enumerate(self.inputs):
            for axis, size in enumerate(input.type.shape):
                match list(leaves(size) - self.sources.keys()):
                    case [symbol] if isinstance(sizes.stride(size, symbol), int):
                        self.sources[symbol] = number, axis
        return len(self.sources) > known

    def need_settled(self, used: Iterable[Size], location: Location | None) -> None:
        for symbol in (symbol for size in used for symbol in leaves(size) if symbol not in self.sources):
            raise Error(f"the size {symbol} cannot be told from the shapes of the inputs", location)

    def solve(self, shapes: Shapes, conditions: Iterable[Condition] = ()) -> Sizes:
        known: dict[Atom, int] = {}
        for symbol, (number, axis) in self.sources.items():
            size = substitute(self.inputs[number].type.shape[axis], known)
            at_zero, at_one = (value_of(size, {symbol: value}) for value in (0, 1))
            known[symbol] = max(0, (shapes[number][axis] - at_zero) // (at_one - at_zero))
        for (name, type, location), shape in zip(self.inputs, shapes, strict=True):
            if shape != tuple(value_of(size, known) for size in type.shape):
                cause = f"the input %{name} must be {without_layouts(type)}, but has the shape {list(shape)}"
                raise Error(cause, location, self.explained(type.shape, known, shapes))
        verify_conditions(conditions, known, lambda used: self.explained(used, known, shapes))
        return known

    def explained(self, used: Iterable[Size], known: Sizes, shapes: Shapes) -> list[str]:
        symbols = {symbol for size in used for symbol in leaves(size)}
        return [
            f"{symbol} is {known[symbol]}, since %{self.inputs[at].name} has the shape {list(shapes[at])}"
            for symbol, (at, _) in self.sources.items()
            if symbol in symbols
        ]
