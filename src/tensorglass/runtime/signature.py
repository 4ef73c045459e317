"""A program's signature, and the binding of a call's arguments to it: dtypes, shapes and symbolic sizes."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensorglass.importers.dialects import is_foreign
from tensorglass.infer.arguments import Converter, abridged, call_error
from tensorglass.infer.shapes import Conditions, Input, Shapes, SizeSolver, inputs_in
from tensorglass.ir.attributes import map_parts
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.loops import symbols_of
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function
from tensorglass.ir.sizes import Atom, Sizes
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import FunctionType, TensorType, TupleType, Type
from tensorglass.ir.values import Resident, arrays_in, copied, map_arrays
from tensorglass.primitives.context import Condition
from tensorglass.runtime.cpu.arrays import overlapping
from tensorglass.runtime.cpu.buffers import is_in_buffer

_MOST_REMEMBERED = 512
"""How many shapes of recent calls are kept. A growing heap would set off the garbage collector, which is slow."""


@dataclass(slots=True)  # every call makes one, and a named tuple takes twice as long
class Call:
    """The arguments of one call, once they are known to fit."""

    arguments: Sequence[Any]
    """One for each parameter, with every array in the plain layout that native code reads.

    Only a program with donated inputs may also get views of buffers, which `GrowingInputs` takes care of.
    """
    sizes: Sizes

    def copy(self) -> "Call":
        """The same call with arrays of its own, for a run that may overwrite donated ones."""
        return Call(copied(tuple(self.arguments)), self.sizes)


class Signature:
    """The parameters of a module's entry, and the symbolic sizes that their shapes settle."""

    def __init__(self, module: Module, conditions: Sequence[Condition] = ()) -> None:
        """`conditions` are what the checker could not prove of the symbolic sizes."""
        self.module = module
        self.entry = module.entry
        self.conditions = conditions
        self.parameters = {self.entry.names[node]: node for node in self.entry.parameters}
        self._refuse_functions()
        self.inputs: list[Input] = []
        for name, node in self.parameters.items():
            self.inputs += inputs_in(name, node.type, node.location, module)
        self._solver = SizeSolver(self.inputs)
        self.symbols = self._settled_symbols()
        self._conditions = Conditions(conditions)
        self._sizes_of_parts = lru_cache(64)(self._solve_parts)
        tensors = (node.type for node in self.entry.parameters if isinstance(node.type, TensorType))
        types = [type for type in tensors if type.dtype.kind in Kind.DATA]
        self._takes_tensors = len(types) == len(self.parameters)
        self._dtypes = [type.dtype.numpy for type in types]
        self._ranks = [type.rank for type in types]
        self._solved: dict[tuple[tuple[int, ...], ...], Sizes] = {}
        """If all parameters are tensors, the sizes for the shapes of recent calls."""
        self.donated = [at for at, node in enumerate(self.entry.parameters) if node.attributes.get("donated")]
        self._stays_view = is_in_buffer if self.donated else lambda value: False
        """Whether an argument is passed on as it is, since only the code that runs can tell if it may append to it."""

    def _settled_symbols(self) -> list[Atom]:
        """The symbolic sizes that the shapes of the inputs give. It is an error if the program uses any other."""
        solver = self._solver
        reached = self.module.pruned()
        if not is_foreign(reached):  # the sizes in an imported model may depend on data
            for function in reached.functions.values():
                for node in function.nodes:
                    symbols = symbols_in(node.type, node.attributes)
                    solver.need_settled((symbol.size for symbol in symbols), node.location)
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
        """Check and convert the arguments of a call, and solve for its symbolic sizes.

        Every call of a program comes through here. Plain arrays of recent shapes cost one dictionary lookup.
        """
        if named or len(positional) != len(self.parameters):
            positional = self._by_position(positional, named or {})
        plain_shapes = tuple(
            [
                x.shape
                for x, dtype in zip(positional, self._dtypes)  # noqa: B905, since a keyword is slow
                if type(x) is np.ndarray and x.dtype == dtype and (x.flags.c_contiguous or self._stays_view(x))
            ]
        )
        sizes = self._solved.get(plain_shapes)  # which are too few to be found, if any argument needs converting
        if sizes is not None:
            call = Call(positional, sizes)
        elif not self._takes_tensors:
            call = self._call_with_parts(positional)
        elif list(map(len, plain_shapes)) == self._ranks:
            call = Call(positional, self._solve(plain_shapes))
        else:
            call = self._call_with_conversions(positional)
        return self._safe_to_overwrite(call) if self.donated else call

    def _converted(self, converter: Converter, name: str, value: Any) -> Any:
        """One argument as the code takes it. A view of a buffer stays one only if it is the whole argument."""
        parameter = self.parameters[name]
        if self._stays_view(value) and isinstance(parameter.type, TensorType):
            converter.value(name, parameter, np.ndarray(value.shape, value.dtype))  # the checks, without a copy
            return value
        converted = converter.value(name, parameter, value)
        return map_arrays(converted, lambda x: x.copy() if is_in_buffer(x) else x) if self.donated else converted

    def _by_position(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """An argument for each parameter, in order."""
        others = list(self.parameters)[len(positional) :]
        if named and named.keys() == set(others):
            return [*positional, *map(named.__getitem__, others)]
        given = by_name(self.entry, positional, named)
        return [given[name] for name in self.parameters]

    def _call_with_conversions(self, given: Sequence[Any]) -> Call:
        """The call for tensor parameters of which some are not given as plain arrays. Only those are converted."""
        converter = Converter(self.module)
        arguments = []
        for name, x, dtype, rank in zip(self.parameters, given, self._dtypes, self._ranks, strict=True):
            is_plain = type(x) is np.ndarray and x.dtype == dtype and x.flags.c_contiguous and x.ndim == rank
            arguments.append(x if is_plain else self._converted(converter, name, x))
        shapes = tuple([argument.shape for argument in arguments])
        sizes = self._solved.get(shapes)
        return Call(arguments, self._solve(shapes) if sizes is None else sizes)

    def _solve(self, shapes: tuple[tuple[int, ...], ...]) -> Sizes:
        """Solve for the sizes that the shapes of all the tensor parameters give, and remember them."""
        sizes = self._solver.solve(shapes, self._conditions)
        if len(self._solved) * len(shapes) >= _MOST_REMEMBERED:
            self._solved = {}
        self._solved[shapes] = sizes
        return sizes

    def _call_with_parts(self, given: Sequence[Any]) -> Call:
        """The call for parameters that include tuples or algebraic data, whose tensors must first be found."""
        converter = Converter(self.module)
        arguments = [self._converted(converter, *pair) for pair in zip(self.parameters, given, strict=True)]
        return Call(arguments, self._sizes_of_parts(tuple(converter.found)))

    def _safe_to_overwrite(self, call: Call) -> Call:
        """The call with a copy of each donated array that is read-only, or that aliases another input."""
        positions = [position for position in self.donated if not is_in_buffer(call.arguments[position])]
        if not positions:
            return call
        arrays = call.arguments if self._takes_tensors else list(arrays_in(tuple(call.arguments)))
        aliased = overlapping([array for array in arrays if isinstance(array, np.ndarray)])

        def own(array: Array | Resident) -> Array | Resident:
            if isinstance(array, np.ndarray):
                return array.copy() if id(array) in aliased or not array.flags.writeable else array
            return array.copy() if sum(map(array.overlaps, arrays)) > 1 else array  # one alias is itself

        arguments = list(call.arguments)
        for position in positions:
            argument = arguments[position]
            arguments[position] = own(argument) if self._takes_tensors else map_parts(argument, own)
        return Call(arguments, call.sizes)

    def _solve_parts(self, found: tuple[tuple[Input, tuple[int, ...]], ...]) -> Sizes:
        shapes: Shapes = [shape for _, shape in found]
        inputs = [input for input, _ in found]
        solver = self._solver if inputs == self.inputs else SizeSolver(inputs)
        solver.need_settled((symbol.size for symbol in self.symbols), self.entry.location)  # data may be empty
        return solver.solve(shapes, self._conditions)

    def explained(self, error: Error, call: Call, from_data: Sizes) -> Error:
        """The error with a note for each symbolic size that it mentions, which says where its value came from."""
        words = re.findall(r"\w+", error.message)
        shapes = [array.shape for array in arrays_in(tuple(call.arguments))]
        mentioned = [symbol.size for symbol in call.sizes if str(symbol) in words]
        notes = self._solver.explained(mentioned, call.sizes, shapes)
        for symbol, value in from_data.items():
            if str(symbol) in words and symbol not in call.sizes:
                notes.append(f"{symbol} is {value}, from a value in the data")
        return Error(error.message, error.location, [*error.notes, *notes], error.others)


def by_name(entry: Function, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, under the names of their parameters."""
    names = [entry.names[node] for node in entry.parameters]
    given = dict(zip(names, positional, strict=False))
    for name in named:
        if name in given:
            raise call_error(entry, f"%{name} is given twice")
        if name not in names:
            raise call_error(entry, f"there is no input %{name}")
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
    """The value of each parameter that a call may leave out, by name. A seed gets a new random one each time."""
    defaults = {}
    for node in entry.parameters:
        if "default" in node.attributes:
            defaults[entry.names[node]] = node.attributes["default"]
        elif node.attributes.get("is_seed"):
            defaults[entry.names[node]] = np.array(secrets.randbits(63))
    return defaults


def is_flat_tuple(type: Type) -> bool:
    """Whether a type is a tuple of tensors. `tuple` then does what `assemble` does, in less time."""
    return isinstance(type, TupleType) and all(isinstance(element, TensorType) for element in type.elements)


def assemble(type: Type, tensors: Iterator[Any]) -> Any:
    """Unflatten: a value of a tensor or tuple type, whose tensors are taken in order from `tensors`."""
    if isinstance(type, TupleType):
        return tuple(assemble(element, tensors) for element in type.elements)
    return next(tensors)
