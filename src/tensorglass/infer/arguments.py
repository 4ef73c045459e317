"""From what a caller passes to the values of a program."""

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
_MOST_LISTED = 8
_Item = tuple[str, Type, Any]


class Converter:
    """Converts the arguments of one call, and notes the shapes that it meets."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.found: dict[tuple[Input, tuple[int, ...]], None] = {}
        self._fields: dict[tuple[str, DataType], tuple[Type, ...]] = {}

    def value(self, name: str, parameter: Node, value: Any) -> Any:
        self._name, self._location = name, parameter.location
        if isinstance(parameter.type, TensorType):
            return self._array(name, parameter.type, value)
        return fold((name, parameter.type, value), self._parts, self._whole, lambda item: (item[1], id(item[2])))

    def _parts(self, item: _Item) -> Sequence[_Item]:
        name, type, value = item
        if isinstance(type, TupleType):
            if not isinstance(value, tuple | list) or len(value) != len(type.elements):
                raise self._wrong(name, type, f"not a tuple of {len(type.elements)}")
            return [(f"{name}.{n}", *pair) for n, pair in enumerate(zip(type.elements, value, strict=True))]
        if not isinstance(type, DataType):
            return ()
        fields = self._fields_of(name, type, value)
        start = f"{self._name}.{value.constructor}"
        return [(f"{start}.{n}", *pair) for n, pair in enumerate(zip(fields, value.fields, strict=True))]

    def _fields_of(self, name: str, type: DataType, value: Any) -> tuple[Type, ...]:
        definition = self.module.types[type.name]
        if not isinstance(value, Data) or value.constructor not in definition.constructors:
            raise self._wrong(name, type, f"not a Data of {' or '.join(definition.constructors)}")
        if (key := (value.constructor, type)) not in self._fields:
            self._fields[key] = definition.fields(*key)
        if len(value.fields) != len(self._fields[key]):
            raise self._wrong(name, type, f"a {value.constructor} with {counted(len(value.fields), 'field')}")
        return self._fields[key]

    def _whole(self, item: _Item, parts: list[Any]) -> Any:
        name, type, value = item
        if isinstance(type, TensorType):
            return self._array(name, type, value)
        return Data(value.constructor, *parts) if isinstance(type, DataType) else tuple(parts)

    def _array(self, name: str, type: TensorType, value: Any) -> Any:
        wanted = type.dtype
        takes_dtype = wanted.kind in _PYTHON_SCALARS.get(value.__class__, ())
        try:
            array = value if isinstance(value, Resident) else np.asarray(value, wanted.numpy if takes_dtype else None)
        except (ValueError, TypeError, OverflowError) as error:
            raise self._wrong(name, type, f"something else: {error}") from None
        dtype = dtypes.FROM_NUMPY.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        if dtype is None:
            raise self._wrong(name, type, f"of type {value.__class__.__name__}, not numbers")
        if dtype is not wanted or len(array.shape) != type.rank:
            raise self._wrong(name, type, TensorType(dtype, array.shape))
        self.found[Input(name, type, self._location), array.shape] = None
        return array if isinstance(array, Resident) else as_contiguous(array)

    def _wrong(self, name: str, type: Type, what: object) -> Error:
        return Error(f"the input %{name} must be {without_layouts(type)}, but is {what}", self._location)


def type_of(name: str, value: Any, location: Location | None) -> Type:
    """For a parameter that was left without a type."""
    if isinstance(value, tuple):
        return TupleType(tuple(type_of(f"{name}.{n}", part, location) for n, part in enumerate(value)))
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return TensorType(default_dtype(value))
    array = value if isinstance(value, Resident) else np.asarray(value if hasattr(value, "__array__") else None)
    if array.dtype not in dtypes.FROM_NUMPY:
        raise Error(f"%{name} has no type, so it takes only arrays, numbers and tuples of them", location)
    return TensorType(dtypes.FROM_NUMPY[array.dtype], array.shape)


def call_error(entry: Function, cause: str) -> Error:
    """An error about a call, with a note that lists the inputs."""
    takes = abridged(f"%{entry.names[node]}: {without_layouts(node.type)}" for node in entry.parameters)
    return Error(cause, entry.location, [f"the inputs are {takes}"] if takes else [])


def abridged(items: Iterable[str]) -> str:
    """The first few items, and how many more there are."""
    items = list(items)
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
