"""What the builder's values and lazy tensors have in common, and how Python arguments become attributes."""

import contextlib
import linecache
import operator
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import EllipsisType, FrameType
from typing import Any, Self

import numpy as np

from tensorglass.formats.tg.parser import parse_size
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Polynomial, Size
from tensorglass.tracing.surface import PREFIX

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__
"""The prefixes of the paths whose stack frames are not the user's."""


class Operand(ABC):
    """A value that the functions of `tensorglass.ops` take: a `Tensor`, a builder's `Value` or a rule's `Term`."""

    @property
    @abstractmethod
    def node(self) -> Node:
        """The node that computes it."""

    @abstractmethod
    def _apply(self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Self:
        """Apply a surface op to some operands, of which this is one."""

    def _outranks(self) -> bool:
        """Whether this operand's class takes priority in a mixed op, as a `Value` or a `Term` does over a `Tensor`."""
        return False


def apply(name: str, *operands: Any, **attributes: Any) -> Any:
    """Apply the surface op `ops.NAME`, dispatching on its operands' class. An attribute that is None is left out."""
    ours = [operand for operand in operands if isinstance(operand, Operand)]
    if not ours:
        raise mistake(f"{PREFIX}{name} needs a Tensor or a value of a Builder among its operands")
    given = {key: value for key, value in attributes.items() if value is not None}
    leader = ours[0] if len(ours) == 1 else max(ours, key=lambda operand: operand._outranks())
    return leader._apply(PREFIX + name, operands, given)


def caller() -> Location | None:
    """The line of the user's Python that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno, 0, _source(frame.f_code))


@lru_cache(256)
def _source(code: Any) -> str:
    return "".join(linecache.getlines(code.co_filename))


def mistake(cause: str) -> Error:
    """An error at the line of the user's Python that is running."""
    return Error(cause, caller())


def is_number(value: Any) -> bool:
    """Whether a value is a literal. NumPy's scalars are not, since they have a dtype."""
    if type(value) is int and abs(value) >= 10**30:
        raise mistake("this integer is too large for any dtype; write it as a float")
    return type(value) in (bool, int, float)


def has_axes(value: Any) -> bool:
    """Whether a value is an array or a tensor of rank 1 or more."""
    return hasattr(value, "ndim") and value.ndim > 0


def to_dtype(dtype: Any) -> DType:
    """The dtype for a name such as "f32", or for anything that NumPy takes. `float` and `int` have 32 bits."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and dtype in dtypes.DTYPES:
        return dtypes.DTYPES[dtype]
    try:
        found = np.dtype(np.float32 if dtype is float else np.int32 if dtype is int else dtype)
        return dtypes.FROM_NUMPY[found if found.isnative else found.newbyteorder()]
    except (TypeError, KeyError):
        raise mistake(f"{dtype!r} is not a dtype") from None


def to_array(data: Any, dtype: Any = None) -> Array:
    """A read-only copy of some data. Python's numbers, alone or in lists, are s32 or f32."""
    try:
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            data = np.from_dlpack(data)
        array = np.asarray(data)
        if not hasattr(data, "dtype") and not _holds_arrays(data):
            dtype = dtype or {"i": dtypes.s32, "f": dtypes.f32}.get(array.dtype.kind)
            if dtype and array.dtype.kind in "iu" and to_dtype(dtype).kind in Kind.INTEGER:
                array = np.asarray(data, to_dtype(dtype).numpy)  # so that an integer which does not fit is an error
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        if native not in dtypes.FROM_NUMPY:
            raise TypeError("it holds more than numbers; stack joins tensors, and a tuple holds several")
        array = np.array(array, native if dtype is None else to_dtype(dtype).numpy, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise mistake(f"this {type(data).__name__} is not a tensor: {error}") from None
    array.flags.writeable = False
    return array


def _holds_arrays(data: Any) -> bool:
    """Whether the first element of some nested lists has a dtype of its own."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype")


def to_size(value: Any) -> Size:
    """An integer as a size, or text such as "n + 1" as a symbolic one."""
    if isinstance(value, Polynomial):
        return value
    try:
        return parse_size(value) if isinstance(value, str) else operator.index(value)
    except TypeError:
        raise mistake(f"expected an integer, not {value!r}") from None


def to_sizes(values: Any) -> tuple[Size, ...] | None:
    """One size or several as a tuple. None stays None."""
    if values is None:
        return None
    is_several = isinstance(values, tuple | list | range) or has_axes(values)
    return tuple(map(to_size, values if is_several else [values]))


def to_key_entry(entry: Any) -> Any:
    """One entry of a Python subscript, as the `key` of `ops.index` holds it."""
    if entry is None or isinstance(entry, EllipsisType):
        return "new" if entry is None else "..."
    if isinstance(entry, slice):
        parts = {"start": entry.start, "stop": entry.stop, "step": entry.step}
        return {name: to_size(part) for name, part in parts.items() if part is not None}
    if isinstance(entry, bool | np.bool_ | Operand | list) or has_axes(entry):
        raise mistake("an index may be one tensor of integers, or else integers, slices, None and '...'")
    return to_size(entry)
