"""Checking a caller's arguments against the types of parameters, and converting them to a program's values."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorglass.infer.shapes import Input
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import DataType, TensorType, TupleType, Type, without_layouts
from tensorglass.ir.values import Data, Resident, as_contiguous, fold
from tensorglass.tracing.surface import default_dtype

_PYTHON_SCALARS = {bool: Kind.PRED, int: Kind.NUMBER, float: Kind.INEXACT, complex: Kind.COMPLEX}
"""The kinds of dtype that each Python scalar may take on, since it has no dtype of its own."""
_MOST_LISTED = 8
_Item = tuple[str, Type, Any]
"""A part of an argument: its name in errors, the type that it must have, and its value."""


class Converter:
    """A converter of the arguments of one call. It checks dtypes and ranks, and leaves extents to `SizeSolver`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.found: dict[tuple[Input, tuple[int, ...]], None] = {}
        """Each tensor so far, with the shape that it was given, as an ordered set."""
        self._fields: dict[tuple[str, DataType], tuple[Type, ...]] = {}

    def value(self, name: str, parameter: Node, value: Any) -> Any:
        """The argument for one parameter, with each array contiguous and in the machine's byte order."""
        self._name = name
        self._location = parameter.location
        if isinstance(parameter.type, TensorType):
            return self._array(name, parameter.type, value)
        # Algebraic data may be deep, and may share its parts, so the walk is iterative and memoised.
        return fold((name, parameter.type, value), self._children, self._assembled, lambda item: (item[1], id(item[2])))

    def _children(self, item: _Item) -> Sequence[_Item]:
        name, type, value = item
        if isinstance(type, TupleType):
            if not isinstance(value, tuple | list) or len(value) != len(type.elements):
                raise self._mismatch(name, type, f"not a tuple of {len(type.elements)}")
            return _numbered(name, type.elements, value)
        if not isinstance(type, DataType):
            return ()
        fields = self._fields_of(name, type, value)
        return _numbered(f"{self._name}.{value.constructor}", fields, value.fields)

    def _fields_of(self, name: str, type: DataType, value: Any) -> tuple[Type, ...]:
        definition = self.module.types[type.name]
        if not isinstance(value, Data) or value.constructor not in definition.constructors:
            raise self._mismatch(name, type, f"not a Data of {' or '.join(definition.constructors)}")
        key = value.constructor, type
        if key not in self._fields:
            self._fields[key] = definition.fields(*key)
        if len(value.fields) != len(self._fields[key]):
            raise self._mismatch(name, type, f"a {value.constructor} with {counted(len(value.fields), 'field')}")
        return self._fields[key]

    def _assembled(self, item: _Item, parts: list[Any]) -> Any:
        name, type, value = item
        if isinstance(type, TensorType):
            return self._array(name, type, value)
        return Data(value.constructor, *parts) if isinstance(type, DataType) else tuple(parts)

    def _array(self, name: str, type: TensorType, value: Any) -> Any:
        wanted = type.dtype
        takes_dtype = wanted.kind in _PYTHON_SCALARS.get(value.__class__, ())
        numpy_dtype = wanted.numpy if takes_dtype else None
        try:
            array = value if isinstance(value, Resident) else np.asarray(value, numpy_dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise self._mismatch(name, type, f"something else: {error}") from None
        dtype = dtypes.FROM_NUMPY.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        if dtype is None:
            raise self._mismatch(name, type, f"of type {value.__class__.__name__}, not numbers")
        if dtype is not wanted or len(array.shape) != type.rank:
            raise self._mismatch(name, type, TensorType(dtype, array.shape))
        self.found[Input(name, type, self._location), array.shape] = None
        return array if isinstance(array, Resident) else as_contiguous(array)

    def _mismatch(self, name: str, type: Type, what: object) -> Error:
        return Error(f"the input %{name} must be {without_layouts(type)}, but is {what}", self._location)


def _numbered(prefix: str, types: Sequence[Type], values: Sequence[Any]) -> list[_Item]:
    pairs = zip(types, values, strict=True)
    return [(f"{prefix}.{number}", type, value) for number, (type, value) in enumerate(pairs)]


def type_of(name: str, value: Any, location: Location | None) -> Type:
    """The type of an argument, for a parameter that was left without one."""
    if isinstance(value, tuple):
        return TupleType(tuple(type_of(f"{name}.{n}", part, location) for n, part in enumerate(value)))
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return TensorType(default_dtype(value))
    if isinstance(value, Resident) or hasattr(value, "__array__"):
        array = value if isinstance(value, Resident) else np.asarray(value)
        if array.dtype in dtypes.FROM_NUMPY:
            return TensorType(dtypes.FROM_NUMPY[array.dtype], array.shape)
    raise Error(f"%{name} has no type, so it takes only arrays, numbers and tuples of them", location)


def call_error(entry: Function, cause: str) -> Error:
    """An error about a call, with a note that lists the inputs."""
    takes = abridged(f"%{entry.names[node]}: {without_layouts(node.type)}" for node in entry.parameters)
    return Error(cause, entry.location, [f"the inputs are {takes}"] if takes else [])


def abridged(items: Iterable[str]) -> str:
    """The first few items, and how many more there are."""
    items = list(items)
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
