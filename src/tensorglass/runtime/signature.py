"""What a program takes, and whether the arguments of a call fit."""

import operator
import re
import secrets
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorglass.importers.dialects import is_foreign
from tensorglass.infer.arguments import Converter, abridged, call_error
from tensorglass.infer.shapes import Input, Shapes, SizeSolver, inputs_in
from tensorglass.ir.attributes import map_parts
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.loops import symbols_of
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function
from tensorglass.ir.sizes import Atom, Sizes
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import FunctionType, TupleType, Type
from tensorglass.ir.values import Resident, arrays_in, copied
from tensorglass.primitives.context import Condition

_MOST_REMEMBERED = 256


class Call(NamedTuple):
    """The arguments of one call, once they are known to fit."""

    arguments: Sequence[Any]
    """One for each parameter, with every array in the plain layout that native code reads."""
    sizes: Sizes

    def copy(self) -> "Call":
        return Call(copied(tuple(self.arguments)), self.sizes)


class Signature:
    """The parameters of a module's entry, and the symbolic sizes that their shapes settle."""

    def __init__(self, module: Module, conditions: Sequence[Condition] = ()) -> None:
        """`conditions` are what the checker could not prove of the symbolic sizes."""
        self.module, self.entry, self.conditions = module, module.entry, conditions
        self.parameters = {self.entry.names[node]: node for node in self.entry.parameters}
        self._refuse_functions()
        each = self.parameters.items()
        self.inputs = [x for name, node in each for x in inputs_in(name, node.type, node.location, module)]
        self.symbols = self._settled_symbols()
        self._sizes = lru_cache(64)(self._solve)
        self._usual: dict[Hashable, Sizes] = {}
        """For each kind of arrays that a call has given, and that needed no conversion."""
        self._donated = {at for at, node in enumerate(self.entry.parameters) if node.attributes.get("donated")}

    def _settled_symbols(self) -> list[Atom]:
        solver, reached = SizeSolver(self.inputs), self.module.pruned()
        functions = () if is_foreign(reached) else reached.functions.values()  # whose sizes may depend on data
        for node in (node for function in functions for node in function.nodes):
            solver.need_settled((symbol.size for symbol in symbols_in(node.type, node.attributes)), node.location)
        for condition in self.conditions:
            solver.need_settled([condition.low, condition.high], condition.node.location)
        for kernel in reached.kernels.values():
            solver.need_settled((symbol.size for symbol in symbols_of(kernel)), kernel.location)
        return list(solver.sources)

    def _refuse_functions(self) -> None:
        for node in (*self.entry.parameters, self.entry.result):
            if any(isinstance(part, FunctionType) for part in self.module.types_within(node.type)):
                raise Error(f"a program cannot take or return a function, as in {node.type}", self.entry.location)

    def call(self, positional: Sequence[Any], named: Mapping[str, Any] | None = None) -> Call:
        if named or len(positional) != len(self.parameters):
            given = by_name(self.entry, positional, named or {})
            positional = [given[name] for name in self.parameters]
        try:
            kinds: Any = tuple([(type(x), x.dtype, x.shape, x.flags.num) for x in positional])
        except AttributeError:
            kinds = None
        sizes = self._usual.get(kinds)
        call = self._converted(positional, kinds) if sizes is None else Call(positional, sizes)
        return self._safe_to_overwrite(call) if self._donated else call

    def _converted(self, given: Sequence[Any], kinds: Hashable) -> Call:
        converter = Converter(self.module)
        arguments = [converter.value(*pair, x) for pair, x in zip(self.parameters.items(), given, strict=True)]
        call = Call(arguments, self._sizes(tuple(converter.found)))
        if kinds is not None and all(map(operator.is_, arguments, given)):
            self._usual = {} if len(self._usual) > _MOST_REMEMBERED else self._usual
            self._usual[kinds] = call.sizes
        return call

    def _safe_to_overwrite(self, call: Call) -> Call:
        """A donated array is copied if it is read-only, or if it is also given for another input."""
        arrays = list(arrays_in(tuple(call.arguments)))

        def own(array: Array | Resident) -> Array | Resident:
            if isinstance(array, Resident):
                return array.copy() if sum(map(array.overlaps, arrays)) > 1 else array
            is_shared = sum(np.may_share_memory(array, other) for other in arrays if isinstance(other, np.ndarray)) > 1
            return array.copy() if is_shared or not array.flags.writeable else array

        return Call(
            [map_parts(x, own) if at in self._donated else x for at, x in enumerate(call.arguments)], call.sizes
        )

    def _solve(self, found: tuple[tuple[Input, tuple[int, ...]], ...]) -> Sizes:
        shapes: Shapes = [shape for _, shape in found]
        solver = SizeSolver([input for input, _ in found])
        solver.need_settled((symbol.size for symbol in self.symbols), self.entry.location)  # data may be empty
        return solver.solve(shapes, self.conditions)

    def explained(self, error: Error, call: Call, from_data: Sizes) -> Error:
        """With notes on which input gave its value to each size that it mentions."""
        words, shapes = re.findall(r"\w+", error.message), [x.shape for x in arrays_in(tuple(call.arguments))]
        notes = SizeSolver(self.inputs).explained([x.size for x in call.sizes if str(x) in words], call.sizes, shapes)
        notes += [
            f"{x} is {n}, from a value in the data"
            for x, n in from_data.items()
            if str(x) in words and x not in call.sizes
        ]
        return Error(error.message, error.location, [*error.notes, *notes], error.others)


def by_name(entry: Function, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, under the names of their parameters."""
    names = [entry.names[node] for node in entry.parameters]
    given = dict(zip(names, positional, strict=False))
    for name in named:
        if name not in names or name in given:
            raise call_error(entry, f"%{name} is given twice" if name in given else f"there is no input %{name}")
    given.update(named)
    count = len(positional) + len(named)
    if count < len(names):
        given = defaults_of(entry) | given
    if len(given) != len(names) or count > len(names):
        missing = abridged(f"%{name}" for name in names if name not in given)
        cause = f"@{entry.name} takes {counted(len(names), 'input')}, but is given {count}"
        raise call_error(entry, f"{cause}: there is none for {missing}" if missing else cause)
    return given


def defaults_of(entry: Function) -> dict[str, Any]:
    """A seed has another in each call."""
    seeds = {entry.names[x]: np.array(secrets.randbits(63)) for x in entry.parameters if x.attributes.get("is_seed")}
    return seeds | {entry.names[x]: x.attributes["default"] for x in entry.parameters if "default" in x.attributes}


def assemble(type: Type, tensors: Iterator[Any]) -> Any:
    """Put values for the tensors of a plain type into tuples like its own."""
    if isinstance(type, TupleType):
        return tuple(assemble(element, tensors) for element in type.elements)
    return next(tensors)
